"""Checks `dropout_p` and `seed`: the host's half of `kernels/attention/dropout.py`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from nbkern.ops.attention.entries import entries_argument
from nbkern.ops.builder import ProgramBuilder
from nbkern.ops.repack import made_plain
from nbkern.plan.dtypes import int64, uint64
from nbkern.plan.program import NOWHERE, Request
from nbkern.plan.traced import atomic
from nbkern.plan.view import View

_WORDS = 2**32


@atomic
def _bound_for(probability: float) -> int:
    return min(int((1 - probability) * _WORDS), _WORDS - 1)


@dataclass(frozen=True)
class Dropout:
    probability: float
    seed: View | int

    @classmethod
    def of(cls, program: ProgramBuilder, request: Request) -> Dropout | None:
        scalars, array = dict(request.scalars), program.named.get("seed")
        if "dropout_p" in program.named:
            raise TypeError("dropout_p is no number; it must be one from 0 to 1.")
        if (probability := scalars.get("dropout_p")) is None:
            return None
        if isinstance(probability, bool) or not 0 <= probability <= 1:
            raise ValueError(f"dropout_p is {probability!r}; it must be a number from 0 to 1.")
        if not probability:
            return None
        if array is not None:
            if array.dtype not in (int64, uint64):
                raise TypeError(f"seed has dtype {array.dtype}; it must be int64 or uint64.")
            if array.shape not in ((), (1,)):
                raise ValueError(f"seed has shape {array.shape}; it must be one number.")
            return cls(probability, made_plain(program, array, "seed"))
        seed = scalars.get("seed")
        if isinstance(seed, bool) or not isinstance(seed, int):
            raise TypeError(f"seed is {seed!r}; with dropout_p it must be an integer of 64 bits, or an array of one.")
        if not -(2**63) <= seed < 2**64:
            raise ValueError(f"seed is {seed!r}; it must be an integer of 64 bits.")
        return cls(probability, seed & 2**64 - 1)

    @property
    def bound(self) -> int:
        """The words, which are odd, are kept below it."""
        return _bound_for(self.probability)

    @property
    def gain(self) -> float:
        """Of the weights that stay, if any do."""
        return 1 / (1 - self.probability) if self.bound > 1 else 1.0

    def argument(self, entries: View) -> dict[str, Any]:
        """The launch argument for a kernel's `Dropout`."""
        pointer, seed = (self.seed.pointer, 0) if isinstance(self.seed, View) else (NOWHERE, self.seed)
        source = {"seed": seed, "seed_pointer": pointer, "reads_seed": isinstance(self.seed, View)}
        return {"entries": entries_argument(entries), "bound": self.bound, **source}
