"""The worst cases: the costliest requests that the limits allow, and faults of the machine."""

from typing import Any

from .cases import HELLO, Case, ids, labels, schema


def worst_cases(long_prompt: int, long_answer: int) -> dict[str, Case]:
    """The cases, by name. `long_prompt` and `long_answer` are lengths in tokens."""
    echo = {"echo": True, "logprobs": 20, "n": 128}
    scored = {"messages": HELLO, "n": 128, "logprobs": True, "top_logprobs": 20}
    short = _exact(1, 1, prompt="x")
    flood = [{"role": "developer", "content": "Hi"}] * 110_000
    return {
        "worst.echo": _exact(128, 1, prompt=ids(long_prompt), **echo),
        "worst.echo-streamed": _exact(128, 1, prompt=ids(long_prompt), stream=True, **echo),
        "worst.unread": _exact(128, long_answer, stream=True, **scored)._replace(unread_s=10),
        "worst.schema": _asking(guided_json=schema(2000), n=128, max_tokens=4),
        "worst.choices": _exact(4 * 128, 1, prompt=[ids(long_prompt) for _ in range(4)], n=128),
        "worst.labels": _asking(guided_choice=labels(2500)),
        # The flood comes last, since a frontend keeps the memory that it took. It is short enough to be tokenized.
        "worst.developer": _asking(messages=[*flood, *HELLO])._replace(may_overflow=True),
        "fault.unread-log": short._replace(repeats=500, fault="unread log"),
        "fault.full-folder": short._replace(repeats=50, fault="full folder"),
        "fault.cleaned-folder": short._replace(repeats=50, fault="cleaned folder"),
    }


def _exact(choices: int, tokens: int, **fields: Any) -> Case:
    """A completion or a chat, whose `choices` each run to exactly so many `tokens`."""
    path = "/v1/chat/completions" if "messages" in fields else "/v1/completions"
    usage = {"stream_options": {"include_usage": True}} if fields.get("stream") else {}
    return Case(path, {"max_tokens": tokens, "ignore_eos": True, **usage, **fields}, choices * tokens)


def _asking(**fields: Any) -> Case:
    return Case("/v1/chat/completions", {"messages": HELLO, "max_tokens": 16, **fields})
