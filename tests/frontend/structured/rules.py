"""A request's grammar, run in llguidance as a worker would run it, and schemas to try it with."""

import functools
import random

import numpy as np
from llguidance import LLMatcher, LLTokenizer

from tests.frontend.families import planned
from tests.frontend.scripted import EOS

SHORT = {"type": "string", "maxLength": 6}
PATTERNED = {
    "type": "object",
    "properties": {"code": {"type": "string", "pattern": "^[0-9]{3}$"}},
    "required": ["code"],
}
DAYS = {"type": "object", "properties": {"days": {"type": "integer"}}, "additionalProperties": False}


@functools.cache
def guide(tokenizer):
    return LLTokenizer(tokenizer.backend.to_str(), eos_token=[EOS])


class Rules:
    def __init__(self, model, **fields):
        plan = planned(model, **fields)
        self.parser_config, self._tokenizer = plan.parser_config, model.tokenizer
        self._start = LLMatcher(guide(model.tokenizer), plan.worker_requests[0][0].grammar, log_level=0)
        assert not self._start.is_error(), self._start.get_error()

    def allow(self, text):
        matcher = self._start.deep_copy()
        return matcher.consume_tokens(self._tokenizer.encode(text)) and matcher.is_accepting()

    def wander(self, seed):
        """What a model that picks any token it may would write."""
        matcher, rng, tokens = self._start.deep_copy(), random.Random(seed), []
        while EOS not in tokens:
            tokens.append(int(rng.choice(np.frombuffer(matcher.compute_logit_bias(), np.uint8).nonzero()[0])))
            assert matcher.consume_token(tokens[-1]), matcher.get_error()
        return self._tokenizer.backend.decode(tokens[:-1], skip_special_tokens=False)
