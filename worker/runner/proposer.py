"""What a runner needs of a source of draft tokens."""

from typing import NamedTuple, Protocol

from torch import Tensor

from ..engine.step import DraftToken, SchedulerOutput
from ..kv_cache.allocation import ReqIndex
from ..ops.arrays import Ints


class Launch(NamedTuple):
    """A step whose forward pass has been started.

    A proposer that drafts from the served model's hidden states, as MTP and EAGLE do, finds them here. The next
    forward pass overwrites them, so it has to start its own work on them, or a copy, at once.
    """

    step: SchedulerOutput
    hidden: Tensor  # [rows, hidden_size], on the device; a native model has a row for each of the step's tokens
    row_ends: Ints  # where each chunk's rows end in `hidden`
    started_s: float  # by `time.perf_counter`


class Proposer(Protocol):
    """Guesses each sequence's next tokens: `NgramProposer` or `DraftModelProposer`. No guess can change an answer."""

    @property
    def fixed_rows(self) -> float:
        """See `ModelRunnerOutput`."""

    @property
    def runs_drafter_next(self) -> bool:
        """See `ModelRunnerOutput`."""

    def on_launch(self, launch: Launch) -> None:
        """Is told of every step as it starts. On a GPU, an earlier one may not have ended."""

    def propose(self, step: SchedulerOutput, sampled: dict[ReqIndex, list[int]]) -> dict[ReqIndex, list[DraftToken]]:
        """The drafts for the step after this one. It is given the samples of every step that succeeds, in order."""
