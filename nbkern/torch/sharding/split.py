"""How one call's work is divided over a mesh: from DTensors to a process's own operands, and back."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from nbkern.torch.refusals import UnsupportedError
from nbkern.torch.sharding.axes import BATCH, Rule

_WHOLE = "="  # in place of a letter: all processes along that axis of the mesh do the same work
_SEED_STEP = 0x1E3779B97F4A7C15  # so that a shard's seed is not the next layer's


class Split:
    def __init__(self, name: str, rule: Rule, given: Mapping[str, Any]) -> None:
        self._rule = rule
        self._tensors: dict[str, Any] = {key: it for key, it in given.items() if isinstance(it, Tensor)}
        self.mesh = _mesh_of(name, rule, self._tensors)
        self._counts = [self.mesh.size(axis) for axis in range(self.mesh.ndim)]
        self._place = self.mesh.get_coordinate()
        if self._place is None:
            raise UnsupportedError(f"The operands of nbkern::{name} are on a mesh that leaves this process out.")
        spelled = {key: rule.operands[key].spelled(it.shape) for key, it in self._tensors.items()}
        self._spelled = {key: it or "" for key, it in spelled.items()}
        # Operands that do not fit each other stay whole, so every process refuses them, and by their full shapes.
        splits = "" if any(it is None for it in spelled.values()) else rule.splits.replace("...", BATCH)
        self._letters: list[str] = []  # for each axis of the mesh
        for axis in range(self.mesh.ndim):
            sharded = "".join([self._sharded_letter(key, axis) for key in self._tensors])
            kept = [it for it in splits if it in sharded and self._can_split(it)]
            self._letters.append(kept[0] if kept else _WHOLE)

    def local(self, name: str, tensor: Any) -> Tensor:
        """This process's part of an operand, with its gradient."""
        axes, letters = self._rule.operands[name], self._spelled[name]
        if axes.is_seed:
            return self._own_seed(tensor)
        wanted = [Shard(letters.index(it)) if it in letters else Replicate() for it in self._letters]
        if not isinstance(tensor, DTensor):
            if not (tensor.requires_grad or axes.is_added or any(it in letters for it in self._letters)):
                return tensor
            tensor = DTensor.from_local(tensor, self.mesh, [Replicate()] * self.mesh.ndim, run_check=False)
        if any(it.is_partial() and it != Partial() for it in tensor.placements):
            # DTensor cannot turn a gradient that is a partial sum into a partial mean or maximum in one step.
            reduced = [Replicate() if it.is_partial() else it for it in tensor.placements]
            tensor = tensor.redistribute(self.mesh, reduced).redistribute(self.mesh, wanted)
        elif list(tensor.placements) != wanted:
            tensor = tensor.redistribute(self.mesh, wanted)
        # Each partial sum gets the whole gradient, and so does what is added to one of them.
        result = self._rule.results[0].replace("...", BATCH)
        once = [axes.is_added and it not in result + _WHOLE for it in self._letters]
        of_gradient = [
            placement if it in letters + _WHOLE or is_once else Partial()
            for it, placement, is_once in zip(self._letters, wanted, once, strict=True)
        ]
        own: Tensor = tensor.to_local(grad_placements=of_gradient)
        is_first = not any(at for at, is_once in zip(self._place, once, strict=True) if is_once)
        return own if is_first else _Zeros.apply(own)

    def joined(self, own: Tensor, letters: str, merged: str = "") -> Tensor:
        """A result, from this process's part. The processes have already added theirs along the `merged` letters."""
        letters = letters.replace("...", BATCH)
        letters = letters[len(letters) - own.ndim :]
        placements = [
            Shard(letters.index(it)) if it in letters else Replicate() if it in merged + _WHOLE else Partial()
            for it in self._letters
        ]
        if own.requires_grad and not torch.compiler.is_compiling():
            own.register_hook(_refuse_second_derivatives)
        if all(self.size(it) % self._shards(it) == 0 for it in self._letters if it in letters):
            return DTensor.from_local(own, self.mesh, placements, run_check=False)
        shape = [self.size(it) if it in self._letters else size for it, size in zip(letters, own.shape, strict=True)]
        strides = tuple([math.prod(shape[at + 1 :]) for at in range(len(shape))])
        return DTensor.from_local(
            own.contiguous(), self.mesh, placements, run_check=False, shape=torch.Size(shape), stride=strides
        )

    def reduced(self, own: Tensor, operation: str, letter: str) -> Tensor:
        """Over the processes that share out this letter."""
        placements = [Partial(operation) if it == letter else Replicate() for it in self._letters]
        return DTensor.from_local(own, self.mesh, placements, run_check=False).full_tensor()

    def divides(self, letter: str) -> bool:
        return self._shards(letter) > 1

    def size(self, letter: str) -> int:
        return self._sizes(letter, False)[0]

    def start(self, letter: str) -> int:
        """Of this process's shard. DTensor cuts as `torch.chunk` does, along each axis of the mesh in turn."""
        start, size = 0, self.size(letter)
        for it, count, at in zip(self._letters, self._counts, self._place, strict=True):
            if it == letter:
                chunk = -(-size // count)
                start, size = start + at * chunk, min(chunk, size - at * chunk)
        return start

    def _sharded_letter(self, name: str, axis: int) -> str:
        tensor = self._tensors[name]
        placement: Any = tensor.placements[axis] if isinstance(tensor, DTensor) else None
        return self._spelled[name][placement.dim :][:1] if type(placement) is Shard else ""

    def _sizes(self, letter: str, is_grouped: bool) -> list[int]:
        return [
            self._tensors[name].shape[letters.index(letter)]
            for name, letters in self._spelled.items()
            if letter in letters and self._rule.operands[name].is_grouped == is_grouped
        ]

    def _shards(self, letter: str) -> int:
        return math.prod([self._counts[axis] for axis, it in enumerate(self._letters) if it == letter])

    def _can_split(self, letter: str) -> bool:
        """Whether the operands' shards would line up, and none would be empty."""
        sizes, groups = self._sizes(letter, False), self._sizes(letter, True)
        counts = [self._counts[at] for at, it in enumerate([*self._letters, letter]) if it == letter]
        if not sizes or any(it != sizes[0] for it in sizes):
            return False
        if any(it != sizes[0] for it in groups):
            is_grouping = letter not in BATCH and all(it and sizes[0] % it == 0 for it in groups)
            return is_grouping and all(it % math.prod(counts) == 0 for it in groups)
        chunks = sizes[:1]
        for count in counts:
            chunks = [it for size in chunks for it in (-(-size // count), size + -size // count * (count - 1))]
        return all(it > 0 for it in chunks)

    def _own_seed(self, seed: Any) -> Tensor:
        """Processes with the same work must drop the same weights, whatever their generators drew; others must not."""
        seed = seed.full_tensor() if isinstance(seed, DTensor) else seed
        seed = seed.view(torch.int64) if seed.dtype == torch.uint64 else seed
        if _WHOLE in self._letters:
            seed = self.reduced(seed, "max", _WHOLE)
        shard = 0
        for it, count, at in zip(self._letters, self._counts, self._place, strict=True):
            shard = shard if it == _WHOLE else shard * count + at
        own: Tensor = seed ^ (shard * _SEED_STEP % 2**63) if seed.dtype == torch.int64 else seed
        return own


def _mesh_of(name: str, rule: Rule, tensors: Mapping[str, Tensor]) -> Any:
    first, mesh = next((key, it.device_mesh) for key, it in tensors.items() if isinstance(it, DTensor))
    for key, tensor in tensors.items():
        if key not in rule.operands:
            raise UnsupportedError(f"nbkern::{name} has no sharding rule for {key}, and {first} is a DTensor.")
        if isinstance(tensor, DTensor):
            if tensor.device_mesh != mesh:
                raise ValueError(f"{key} is on {tensor.device_mesh} and {first} on {mesh}; they must share a mesh.")
        elif tensor.ndim and not rule.operands[key].is_table:
            raise TypeError(
                f"{first} is a DTensor and {key} is not, so it is not known whether {key} is a shard or a copy. "
                "Say which with DTensor.from_local."
            )
    return mesh


def _refuse_second_derivatives(_: Tensor | None) -> None:
    """Some of DTensor's own backward passes are cut off from the graph."""
    if torch.is_grad_enabled():
        raise UnsupportedError("nbkern does not compute second derivatives on DTensors; drop create_graph.")


class _Zeros(torch.autograd.Function):
    """In place of what another process adds. Every process thus runs the same backward pass, with its collectives."""

    @staticmethod
    def forward(ctx: Any, addend: Tensor) -> Tensor:
        return torch.zeros_like(addend)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad
