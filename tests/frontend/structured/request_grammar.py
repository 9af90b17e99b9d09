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
def llguidance_tokenizer(tokenizer):
    return LLTokenizer(tokenizer.backend.to_str(), eos_token=[EOS])


class RequestGrammar:
    """The compiled grammar of a chat request with these fields."""

    def __init__(self, model, **fields):
        plan = planned(model, **fields)
        self.parser_config, self._tokenizer = plan.parser_config, model.tokenizer
        self._start = LLMatcher(llguidance_tokenizer(model.tokenizer), plan.worker_requests[0][0].grammar, log_level=0)
        assert not self._start.is_error(), self._start.get_error()

    def accepts(self, text):
        """Whether the grammar accepts `text` as a whole answer."""
        matcher = self._start.deep_copy()
        return matcher.consume_tokens(self._tokenizer.encode(text)) and matcher.is_accepting()

    def sample(self, seed, start=""):
        """The answer of a model that writes `start`, and then samples uniformly from the tokens that are allowed."""
        matcher, rng, tokens = self._start.deep_copy(), random.Random(seed), self._tokenizer.encode(start)
        assert matcher.consume_tokens(tokens), matcher.get_error()
        while EOS not in tokens:
            assert len(tokens) < 5000, "The answer does not end."
            tokens.append(int(rng.choice(np.frombuffer(matcher.compute_logit_bias(), np.uint8).nonzero()[0])))
            assert matcher.consume_token(tokens[-1]), matcher.get_error()
        return self._tokenizer.backend.decode(tokens[:-1], skip_special_tokens=False)
