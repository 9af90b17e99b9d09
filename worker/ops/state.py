"""What a recurrent layer's kernels are told about a step. They know nothing of snapshots or of draft tokens."""

from typing import NamedTuple

from torch import Tensor

NO_SLOT = -1


class StateMetadata(NamedTuple):
    """Which slot each of a step's chunks starts from, and after which rows the state is stored. The tensors are int32.

    A chunk's last row always has a target, and only that one may be the chunk's source. No other chunk of the step
    reads or writes a target. Several chunks may share a source. Rows that pad the step are in no chunk.
    """

    starts: Tensor  # [chunks + 1]: chunk c has the rows from starts[c] to starts[c + 1], which may be none
    sources: Tensor  # [chunks]: the slot with the state before the chunk's first row, or NO_SLOT for zeros
    targets: Tensor  # [rows]: the slot that gets the state after this row, or NO_SLOT
