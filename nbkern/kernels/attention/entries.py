"""The numbers of batch entries, or of sequences, in the whole call."""

from dataclasses import dataclass

from nbkern.kernels.attention.tasks import Task
from nbkern.tile import int32
from nbkern.tile.experimental import Parameter, Scalar


@dataclass(frozen=True)
class Entries:
    """A kernel parameter. A launch may have only some of them, along axes that were merged."""

    first_entry: Scalar = Parameter(int32)
    strides: tuple[Scalar, ...] = (Parameter(int32),) * 2

    def number_of(self, task: Task) -> Scalar:
        entry = task.entry
        return self.first_entry + entry[0] * self.strides[0] + entry[1] * self.strides[1]
