"""Says which stored weights make up one of a rank's matrices, and which part of each."""

from collections.abc import Sequence
from typing import NamedTuple

from .tensor_parallel import Split


class Projection(NamedTuple):
    """Some outputs of a stored linear layer."""

    name: str  # of the module, such as q_proj
    rows: Split  # all the outputs that are stored under that name, and the run of them that is wanted


class Partition(NamedTuple):
    """The part that one rank holds of a weight [outputs, inputs], or of several that are stacked into one matrix.

    A name may come more than once, to take several parts of a fused tensor, or one part twice.
    """

    outputs: Sequence[Projection]  # in the order of the stack; rows past the end of the last are zeros
    inputs: Split
    bias: bool = False
