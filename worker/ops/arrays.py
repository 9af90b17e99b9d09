"""The host's arrays, in which a step is described before it is uploaded."""

from typing import TypeAlias

import numpy as np
import numpy.typing as npt

Ints: TypeAlias = npt.NDArray[np.int32]
Floats: TypeAlias = npt.NDArray[np.float32]


def ints(numbers: list[int]) -> Ints:
    return np.fromiter(numbers, np.int32, len(numbers))


def count_up_to(ends: Ints, counts: Ints) -> Ints:
    """range(end - count, end) for each pair, joined into one array."""
    numbers: Ints = (ends - counts.cumsum(dtype=np.int32)).repeat(counts)
    numbers += np.arange(len(numbers), dtype=np.int32)
    return numbers
