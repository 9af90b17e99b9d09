"""Shares out the part of a step's budget that decoding leaves, among the prompts that are running or waiting."""

from collections.abc import Callable

from .admission import Admission
from .policy import Flow
from .sequence import Sequence
from .spreading import FloodSpreader
from .step import Chunk

MAX_BLOCKED_FLOWS = 4
"""A step admits nothing more once the heads of this many flows have not fitted. Each try searches the whole batch."""


class PrefillPlanner:
    """Takes prompts in the policy's order, and admits waiting ones as their turn comes.

    Before a prompt takes all of the remaining budget, up to half of that budget is offered to prompts in the same flow
    that are at most half as long. So a short prompt does not wait for the whole of a long one, and cannot starve it.
    """

    def __init__(
        self,
        admission: Admission,
        step_tokens: int,
        schedule_prompt: Callable[[Sequence, int], tuple[Chunk | None, int]],
        cost: Callable[[Sequence], int],
    ) -> None:
        """`schedule_prompt` spends a budget on a running sequence, and returns its chunk and what it has spent.

        `cost` is the budget that the rest of a prompt takes, with the encoding of its images.
        """
        self._admission, self._policy = admission, admission.policy
        self._schedule_prompt, self._cost = schedule_prompt, cost
        self._spreader = FloodSpreader(self._policy, step_tokens)
        # These are about the step that is being planned.
        self._chunks: dict[Sequence, Chunk] = {}
        self._unplanned: set[Sequence] = set()  # running prompts that have no chunk yet
        self._blocked: set[Flow[Sequence]] = set()  # flows whose next sequence does not fit, or must wait a step

    def plan(self, prefilling: list[Sequence], budget: int) -> dict[Sequence, Chunk]:
        """The prompts' chunks for one step. `prefilling` has the running sequences that could compute one."""
        self._chunks, self._unplanned, self._blocked = {}, set(prefilling), set()
        while budget > 0 and (sequence := self._next(budget)):
            if sequence.is_loading:
                continue
            allowed, spent = self._spreader.allowance(self._policy.flow_of(sequence), budget), 0
            if self._cost(sequence) > allowed:
                spent = self._plan_shorter(sequence, allowed // 2)
            if allowed > spent:
                spent += self._plan(sequence, allowed - spent)
            budget -= spent
        self._spreader.end_step()
        return self._chunks

    def _next(self, budget: int) -> Sequence | None:
        """The prompt whose turn it is, which by then is running."""
        for flow in self._policy.flows():
            if not self._spreader.allowance(flow, budget):
                self._blocked.add(flow)  # so the free slots are kept for it
                continue
            if running := self._unplanned_in(flow):
                self._unplanned.remove(running[0])
                return running[0]
            if len(self._blocked) >= MAX_BLOCKED_FLOWS:
                if not self._unplanned:
                    break
            elif flow not in self._blocked and (waiting := self._admission.next_in(flow)):
                if self._admission.admit_in_turn(waiting, spared=self._chunks, only_if_owed=bool(self._blocked)):
                    self._unplanned.discard(waiting)  # it may have been preempted since the step began
                    return waiting
                self._blocked.add(flow)
        return None

    def _plan_shorter(self, long: Sequence, budget: int) -> int:
        """Plans the prompts that may pass a long one, those that are running first. Returns the tokens spent."""
        flow, max_tokens, left = self._policy.flow_of(long), self._cost(long) // 2, budget

        def is_short(sequence: Sequence) -> bool:
            return self._cost(sequence) <= max_tokens

        for sequence in sorted(self._unplanned_in(flow), key=self._cost):
            if left > 0 and is_short(sequence):
                left -= self._plan(sequence, left)
        while left > 0 and not self._blocked and (admitted := self._admission.admit_short(flow, is_short)):
            if not admitted.is_loading:
                left -= self._plan(admitted, left)
        return budget - left

    def _plan(self, sequence: Sequence, budget: int) -> int:
        self._unplanned.discard(sequence)
        chunk, spent = self._schedule_prompt(sequence, budget)
        if chunk:
            self._chunks[sequence] = chunk
        self._policy.charge(sequence, spent)
        self._spreader.record(self._policy.flow_of(sequence), spent)
        return spent

    def _unplanned_in(self, flow: Flow[Sequence]) -> list[Sequence]:
        return [each for each in flow.running if each in self._unplanned] if self._unplanned else []
