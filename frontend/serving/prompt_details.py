"""Builds what a request asks to be told of its prompt: its tokens, its text and its tokens' logprobs."""

from ...protocol.generation import PromptReport, TokenLogprobs
from ..core.events import PromptDetails, RankedToken
from ..inputs.request import Request
from ..text.tokenizer import Tokenizer


def prompt_details(
    choice: int, tokens: list[int], report: PromptReport, request: Request, tokenizer: Tokenizer
) -> PromptDetails | None:
    """The details of a choice's prompt, or None if the request asks for none."""
    alternatives, ranked = request.prompt_logprobs, None
    if alternatives is not None:
        scored = zip(tokens[1:], report.logprobs or (), strict=True)
        ranked = [_ranked(token, logprobs, alternatives, tokenizer) for token, logprobs in scored]
    elif not (request.report_prompt_tokens or request.report_prompt_text):
        return None
    text = tokenizer.decode(tokens) if request.report_prompt_text else None
    return PromptDetails(choice, tokens if request.report_prompt_tokens else None, text, ranked)


def _ranked(token: int, logprobs: TokenLogprobs, alternatives: int, tokenizer: Tokenizer) -> list[RankedToken]:
    """A token and then its alternatives. If it is one of them, it takes its rank from there, so that no two tie."""
    assert logprobs.rank is not None
    top = {other: (logprob, rank) for rank, (other, logprob) in enumerate(logprobs.top[:alternatives], 1)}
    candidates = {token: (logprobs.logprob, logprobs.rank)} | top
    return [RankedToken(tokenizer.decode_token(each), *score) for each, score in candidates.items()]
