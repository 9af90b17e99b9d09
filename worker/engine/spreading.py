"""Spreads a flood's prompts evenly over the steps, while a light tenant shares the worker.

A step cannot be interrupted. A light tenant's request waits for the step in flight and then for its own, and a flood
that refills several slots at once would make either many times longer than usual. A flood's requests are queueing
anyway, so they lose little if their prompts go in at a steady rate.
"""

from .admission import SHORT_QUEUE
from .policy import FairPolicy, Flow
from .sequence import Sequence

SPREAD_STEPS = 1024
"""For this many steps after a light tenant's prompt, another is expected."""

PEAK_TO_MEAN = 1.5
"""A flood may fill a step up to this many times the mean prompt tokens of recent steps. The limit therefore rises
for as long as the flood reaches it, and no capacity is withheld for long."""

LEAST_STEP_SHARE = 1 / 32
"""The limit is at least this share of a full step. So few tokens take about as long as reading the weights."""

_MEMORY = 0.9  # the weight that the mean keeps at each step


class FloodSpreader:
    """Limits the prompt tokens of floods in each step. A *flood* is a flow with more than `SHORT_QUEUE` waiting."""

    def __init__(self, policy: FairPolicy[Sequence], step_tokens: int) -> None:
        self._policy = policy
        self._least_tokens = max(LEAST_STEP_SHARE * step_tokens, 1)
        self._mean_tokens = 0.0
        self._planned_tokens = 0  # of all prompts, in the step that is being planned
        self._steps_left: dict[int, int] = {}  # of spreading, by the priority of the light tenant that it is for

    def allowance(self, flow: Flow[Sequence], budget: int) -> int:
        """How much of the step's remaining budget a flow may spend."""
        if not (_is_flood(flow) and any(priority <= flow.priority for priority in self._steps_left)):
            return budget
        limit = int(max(PEAK_TO_MEAN * self._mean_tokens, self._least_tokens))
        return min(max(limit - self._planned_tokens, 0), budget)

    def record(self, flow: Flow[Sequence], tokens: int) -> None:
        """Counts prompt tokens that have been planned, and starts to spread if they are a light tenant's."""
        self._planned_tokens += tokens
        if self._steps_left.get(flow.priority) != SPREAD_STEPS and self._is_light(flow):
            self._steps_left[flow.priority] = SPREAD_STEPS

    def end_step(self) -> None:
        self._mean_tokens = _MEMORY * self._mean_tokens + (1 - _MEMORY) * self._planned_tokens
        self._planned_tokens = 0
        self._steps_left = {priority: left - 1 for priority, left in self._steps_left.items() if left > 1}

    def _is_light(self, flow: Flow[Sequence]) -> bool:
        """Whether a flow has no queue, and runs beside a flood that has a worse priority or had more slots."""
        if flow.waiting or len(self._policy) <= SHORT_QUEUE:
            return False
        floods = filter(_is_flood, self._policy.flows())
        return any((flood.priority, flood.slots()) > (flow.priority, flow.slots(-1)) for flood in floods)


def _is_flood(flow: Flow[Sequence]) -> bool:
    return len(flow.waiting) > SHORT_QUEUE
