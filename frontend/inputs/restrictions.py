"""Turns a request's allowed tokens, bad words and thinking budget into the `Restrictions` that a worker applies."""

from ...protocol.generation import ThinkingBudget
from ..core.errors import InvalidRequest
from ..structured.parsing.parser import ParserConfig, ReasoningState
from ..text.tokenizer import Tokenizer
from .model import Model

MAX_RESTRICTED_IDS = 2**22
"""The most ids in the restrictions of one request, all its choices together: a worker indexes them for each choice."""


def bad_word_tokens(words: list[str], tokenizer: Tokenizer, vocab_size: int) -> list[list[int]]:
    """The tokens of each word, with a space before it and without. A word that the model cannot write is left out."""
    texts = dict.fromkeys(space + (word.lstrip(" ") or word) for word in words if word for space in ("", " "))
    spellings = (_encode_continuation(text, tokenizer) for text in texts)
    return [tokens for tokens in spellings if tokens and max(tokens) < vocab_size]


def check_size(allowed_tokens: list[int] | None, bad_words: list[list[int]], choices: int) -> None:
    sizes = {"allowed_token_ids": len(allowed_tokens or ()), "bad_words": sum(map(len, bad_words))}
    for field, size in sizes.items():
        if size * choices > MAX_RESTRICTED_IDS:
            raise InvalidRequest(
                f"`{field}` has {size} tokens for each of {choices} choices; the limit is {MAX_RESTRICTED_IDS} in all. "
                "Ask for fewer choices.",
                field,
            )


def thinking_budget(tokens: int, config: ParserConfig, tokenizer: Tokenizer) -> ThinkingBudget | None:
    """The budget for reasoning of this many `tokens`, not counting its tags. None if there can be no reasoning.

    Unless a grammar demands the closing tag, a call may end the reasoning, and the tag must not be forced into it.
    """
    if (state := config.reasoning_state) is None:
        return None
    format = state.format
    opening = "" if state.begun else format.opening
    triggers = [each.trigger for each in config.call_formats] if config.tools and not config.constrained else []
    return ThinkingBudget(
        max_tokens=len(_encode_continuation(opening, tokenizer)) + tokens,
        opening=opening,
        ends=[format.closing, *filter(None, dict.fromkeys(triggers))],
        closing=_encode_continuation(format.closing, tokenizer),
    )


def reasoning_after(prompt: list[int], model: Model) -> ReasoningState | None:
    """The state of reasoning after a prompt whose markup the client wrote. None if the model does not reason."""
    if (format := model.reasoning_format) is None:
        return None
    since_last_reasoning = model.tokenizer.decode(prompt).rpartition(format.closing)[2]
    return ReasoningState(format, begun=format.opening in since_last_reasoning)


def _encode_continuation(text: str, tokenizer: Tokenizer) -> list[int]:
    """Tokenizes a text as it would be in the middle of an answer: with its markers, and with no space put before it."""
    return [
        token
        for place, part in enumerate(tokenizer.split_markers(text))
        for token in ([tokenizer.markers[part]] if place % 2 else tokenizer.encode_plain(part, continuing=True))
    ]
