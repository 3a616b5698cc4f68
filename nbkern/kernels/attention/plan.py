"""The plans of the attention kernels."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass, replace

from nbkern.plan.arithmetic import round_up
from nbkern.plan.block import WARP, WARPGROUP, BlockPlan, PipelinePlan, RolePlan, ScratchPlan
from nbkern.plan.dtypes import DType, float16, sum_dtype
from nbkern.plan.fusion import FunctionPlan
from nbkern.plan.strided import StridedAccess
from nbkern.plan.tiles import BATCH_AXES, Tile, TmaAccess

UNBOUNDED = 2**30  # a window's bound that no key is beyond; with any position, it still fits 32 bits

# A mask's summary has an entry for each tile of queries and block of keys. A word covers 32 keys: first those with a
# bit for each key that some query uses, then those that are not zero if the mask changes any of the scores.
SUMMARY_WORDS = 4
SUMMARY_ENTRY_BYTES = 2 * SUMMARY_WORDS * 4

STEPS_TO_START = 2  # what a task costs beside its blocks of keys, where work is balanced on the device

# Of a consumer's threads and the producer's, by the number of consumer warpgroups.
_REGISTERS = {2: (224, 56), 3: (160, 32), 4: (112, 32)}
_REGISTERS_TO_WIDEN = {1: (232, 88), 2: (208, 48)}


@dataclass(frozen=True)
class Summarize:
    dtype: DType  # the mask's
    vec: int


@dataclass(frozen=True)
class Scoring:
    """What happens to a score between the two products, beyond a positive scale and the window."""

    mask: DType | None = None
    mask_vec: int = 1  # adjacent elements that one access can load
    softcap: bool = False
    scales_first: bool = False  # the softmax cannot apply the scale: it is not positive, or something comes after it
    function: FunctionPlan | None = None  # the user's `score_mod`
    scales_keys: bool = False  # by a number for each head of keys
    has_dropout: bool = False


@dataclass(frozen=True)
class Cache:
    """How the keys and values are kept."""

    is_paged: bool = False
    narrow: DType | None = None  # their FP8 type, if they have not the queries'
    is_shared: bool = False  # the values are the keys' first columns, as in MLA, and are loaded with them


@dataclass(frozen=True)
class Attention:
    dtype: DType
    scoring: Scoring
    rows: int  # of a tile: queries, times the heads that are packed into it
    keys: int  # of a block
    dim: int  # padded; for the portable kernel, how much it takes at a time
    value_dim: int
    is_split: bool  # it writes unrounded parts, which a later kernel adds up
    _: KW_ONLY
    cache: Cache = Cache()
    sinks: DType | None = None
    is_balanced: bool = False  # the device decides which tasks are cut into such parts

    @property
    def own_columns(self) -> int:
        """Of the result, that a warp makes."""
        return self.value_dim

    @property
    def sum_dtype(self) -> DType:
        return sum_dtype(self.dtype)

    @property
    def repairs(self) -> bool:
        """Whether a row can come out wrong. No sum of float16 values overflows."""
        return self.dtype != float16 or self.scoring.function is not None or self.cache.is_paged

    @property
    def result(self) -> StridedAccess:
        """Its outermost batch axis counts the parts."""
        return StridedAccess(self.sum_dtype if self.is_split else self.dtype, batch_axes=BATCH_AXES + 1)

    @property
    def lse(self) -> StridedAccess:
        return StridedAccess(self.sum_dtype, batch_axes=BATCH_AXES + 1)

    @property
    def result_vec(self) -> int:
        """Adjacent elements that one store writes."""
        return 8 if self.result.dtype.bits == 16 else 2

    @property
    def tiles(self) -> dict[str, Tile]:
        shapes = {"q": (self.rows, self.dim), "k": (self.keys, self.dim), "v": (self.keys, self.value_dim)}
        return {name: Tile(*shape, self.dtype) for name, shape in shapes.items()}

    @property
    def block(self) -> BlockPlan:
        raise NotImplementedError


def stored_width(dim: int) -> int:
    """Of a head in Hopper's shared memory. TMA would take longer over more and narrower panels."""
    return 32 if dim <= 32 else round_up(dim, 64)


@dataclass(frozen=True)
class HopperAttention(Attention):
    """Its dims are those of the products. In shared memory they are padded further, to whole panels."""

    stages: int
    query_stages: int  # with two, the next tile's queries arrive while this one's are in use
    resident: int  # blocks that share an SM
    across: int = 1  # warpgroups that have the same rows. Each makes all their scores, and its own columns
    narrow_stages: int = 0  # in which FP8 waits to be widened

    @property
    def own_columns(self) -> int:
        return self.value_dim // self.across

    @property
    def tiles(self) -> dict[str, Tile]:
        return {name: replace(tile, columns=stored_width(tile.columns)) for name, tile in super().tiles.items()}

    @property
    def warpgroups(self) -> int:
        return self.rows // 64 * self.across

    def access(self, name: str) -> TmaAccess:
        tile = self.tiles[name]
        return TmaAccess(replace(tile, dtype=self.cache.narrow) if self.cache.narrow and name != "q" else tile)

    @property
    def feeders(self) -> int:
        """Warps. Small pages take so many boxes that one could not start those of both the keys and the values."""
        return 2 if self.cache.is_paged and self.resident == 1 else 1

    @property
    def wideners(self) -> int:
        """Warpgroups. A lone consumer is as quick as two of them."""
        return 0 if not self.cache.narrow else 2 if self.warpgroups == 1 else 1

    @property
    def block(self) -> BlockPlan:
        warps, tiles = WARPGROUP * self.warpgroups, self.tiles
        if self.warpgroups == 1 and not self.wideners:
            roles = RolePlan("consumer", warps), RolePlan("producer", self.feeders)
        else:
            holds_mask = self.scoring.mask is not None  # else the consumers can spare more, which wide heads need
            table = _REGISTERS_TO_WIDEN if self.wideners else {2: (232, 40)} if holds_mask else _REGISTERS
            (consumer, producer), further = table[self.warpgroups], WARPGROUP * self.wideners
            roles = RolePlan("consumer", warps, consumer), RolePlan("producer", WARPGROUP + further, producer)
        pipelines = [PipelinePlan("queries", self.query_stages, (("q", tiles["q"]),), warps)]
        for ring, name in [("keys", "k"), ("values", "v")][: 1 if self.cache.is_shared else 2]:
            storing = WARPGROUP if self.wideners else 0
            pipelines.append(PipelinePlan(ring, self.stages, ((name, tiles[name]),), warps, storing_warps=storing))
            if self.wideners:
                narrow = PipelinePlan(
                    f"narrow {ring}", self.narrow_stages, ((name, self.access(name).tile),), WARPGROUP
                )
                is_cleared = name == "v" or self.cache.is_shared  # by its feeder, whose stores other threads then read
                pipelines.append(replace(narrow, storing_warps=int(is_cleared)))
        pipelines.append(PipelinePlan("values to clear", 1, (), 1))
        if self.warpgroups > 1:
            pipelines.append(PipelinePlan("turns", self.warpgroups, (), WARPGROUP))
        return BlockPlan(roles, tuple(pipelines), resident_blocks=self.resident, overlaps_previous=True)


@dataclass(frozen=True)
class AmpereAttention(Attention):
    @property
    def warps(self) -> int:
        return 4

    @property
    def block(self) -> BlockPlan:
        tiles = self.tiles
        queries = PipelinePlan("queries", 1, (("q", tiles["q"]),), self.warps, copies="cp.async")
        kept = tuple((name, replace(tiles[name], dtype=self.cache.narrow or self.dtype)) for name in "kv")
        blocks = PipelinePlan("blocks", 2, kept, self.warps, copies="cp.async")
        return BlockPlan.uniform(WARP * self.warps, 8 // self.warps, (queries, blocks))


@dataclass(frozen=True)
class DecodingAttention(AmpereAttention):
    """A block is one warp. So no warp has only empty rows, and none waits for another."""

    @property
    def warps(self) -> int:
        return 1


@dataclass(frozen=True)
class PortableAttention(Attention):
    WARPS = 4

    @property
    def result_vec(self) -> int:
        return 1

    @property
    def block(self) -> BlockPlan:
        tiles = [ScratchPlan(name, Tile(t.rows, t.columns, self.sum_dtype), 1) for name, t in self.tiles.items()]
        return BlockPlan((RolePlan("worker", self.WARPS),), (), tuple(tiles), resident_blocks=2, overlaps_previous=True)


@dataclass(frozen=True)
class Merge:
    dtype: DType
    result_dtype: DType
    vec: int

    THREADS = 128
    IN_FLIGHT = 4  # parts that a thread asks for at a time
    LARGEST_TEAM = 16  # of the lanes that share a vector's parts


@dataclass(frozen=True)
class MergePieces(Merge):
    keys: int  # of a block


@dataclass(frozen=True)
class Weigh:
    keys: int  # of a block


@dataclass(frozen=True)
class Clear:
    THREADS, MOST_RESULTS = 128, 4

    @property
    def block(self) -> BlockPlan:
        return BlockPlan.uniform(self.THREADS, resident_blocks=1)


@dataclass(frozen=True)
class Turning:
    arrays: tuple[StridedAccess, ...]  # the queries, their result, cos and sin
    interleaved: bool


@dataclass(frozen=True)
class Append:
    arrays: tuple[StridedAccess, ...]  # k, v and their caches
    cache: Cache
    vec: int
    turning: Turning | None

    THREADS = 128
