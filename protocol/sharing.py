"""Avoids sending a worker several copies of what a request's choices have in common.

The choices of one prompt travel in one `Generate`, as its `siblings`. A request's *rules* are its grammars, biases,
allowed tokens and bad words. They can be large and are the same for all its prompts, so only the first `Generate` that
a worker gets has them.
"""

from msgspec.structs import replace

from .generation import Generate, Restrictions, WorkerRequest

KEPT_RULES = 64
"""How many requests' rules a worker remembers. A request's prompts arrive within moments of each other."""

_NO_RESTRICTIONS = Restrictions()


def has_rules(request: Generate) -> bool:
    return request.masked or bool(request.sampling.logit_bias)


def without_rules(request: Generate) -> Generate:
    """The request as it is sent to a worker that already has the rules named by its `rules_id`."""
    restrictions = request.restrictions
    return replace(
        request,
        sampling=replace(request.sampling, logit_bias={}),
        grammar=None,
        looser_grammars=[],
        restrictions=restrictions and Restrictions(thinking=restrictions.thinking),  # a budget depends on the prompt
        omits_rules=True,
    )


class Unpacker:
    """Turns each message that a worker receives into whole requests, one for each choice, which share their parts."""

    def __init__(self) -> None:
        self._with_rules: dict[int, Generate] = {}  # by `rules_id`, the least recently used first

    def requests(self, message: WorkerRequest) -> list[WorkerRequest]:
        """The message's requests, or none if its rules are not known.

        The frontend then finds those attempts missing, as after any lost message, and sends them again in full.
        """
        if not isinstance(message, Generate):
            return [message]
        if (first := message if message.rules_id is None else self._restore_rules(message.rules_id, message)) is None:
            return []
        if not first.siblings:
            return [first]
        first = replace(first, siblings=[])
        shared = replace(first, prompt_logprobs=None, admitted=True)
        others = [
            replace(
                shared,
                attempt=each.attempt,
                sampling=replace(first.sampling, choice=each.choice),
                generated=each.generated,
            )
            for each in message.siblings
        ]
        return [first, *others]

    def _restore_rules(self, rules_id: int, request: Generate) -> Generate | None:
        earlier = self._with_rules.pop(rules_id, None)
        if request.omits_rules:
            if earlier is None:
                return None
            request = _with_rules_of(earlier, request)
        self._with_rules[rules_id] = request
        if len(self._with_rules) > KEPT_RULES:
            del self._with_rules[next(iter(self._with_rules))]
        return request


def _with_rules_of(earlier: Generate, request: Generate) -> Generate:
    own = request.restrictions
    return replace(
        request,
        sampling=replace(request.sampling, logit_bias=earlier.sampling.logit_bias),
        grammar=earlier.grammar,
        looser_grammars=earlier.looser_grammars,
        restrictions=own and replace(earlier.restrictions or _NO_RESTRICTIONS, thinking=own.thinking),
        omits_rules=False,
    )
