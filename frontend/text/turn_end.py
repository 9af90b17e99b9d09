"""Finds the token with which a chat template closes the assistant's turn."""

import contextlib
import itertools
from collections.abc import Set

from ..core.errors import InvalidRequest
from .chat_template import ChatMessage, ChatTemplate
from .control import ControlTokens
from .tokenizer import Tokenizer

_ANSWER = "zqanswer"


def missing_turn_end(template: ChatTemplate, tokenizer: Tokenizer, eos_tokens: Set[int]) -> int | None:
    """The control token that the template puts after an answer, or None if it puts one of `eos_tokens` there.

    A fine-tune often keeps its base model's end-of-sequence token. Without this token as a stop, it would go on writing
    turn after turn.
    """
    question, answer = ChatMessage("user", "Hi"), ChatMessage("assistant", _ANSWER)
    control = ControlTokens(tokenizer, template.source).token_texts
    # Some templates, such as GLM's, close a turn only by opening the next.
    for messages in ([question, answer], [question, answer, question]):
        with contextlib.suppress(InvalidRequest):
            after = template.render(messages, {"add_generation_prompt": False}).partition(_ANSWER)[2]
            tokens = itertools.dropwhile(
                lambda token: not tokenizer.decode_token(token).text.strip(), tokenizer.encode(after.lstrip())
            )
            if closing := list(itertools.takewhile(control.__contains__, tokens)):
                return closing[0] if eos_tokens.isdisjoint(closing) else None
    return None
