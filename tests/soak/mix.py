"""The seeded requests that the soak's clients repeat."""

import itertools
from typing import NamedTuple

import msgspec

from tests.frontend.images.pictures import chat_part, noise, saved
from tests.soak.deployment import ADAPTERS, HYBRID

SUBJECTS = "tides", "bread", "glaciers", "chess", "bees", "the violin", "comets", "bridges"
PREAMBLES = "You are a patient teacher who likes examples from the kitchen. " * 9, "Answer like a sailor. " * 22
IMAGES = [saved(noise(48, 40, seed)) for seed in range(2)]  # of one size, so only their pixels tell the prompts apart
DISTINCT_SHORT_REQUESTS = 400  # each needs a twin
FACT = {
    "type": "object",
    "properties": {"subject": {"type": "string"}, "facts": {"type": "array", "items": {"type": "string"}}},
    "required": ["subject", "facts"],
}
STYLES = (
    ("chat/completions", {"temperature": 0.7, "top_p": 0.9, "stop": ["\n\n"]}),
    ("chat/completions", {"temperature": 0, "logprobs": True}),
    ("chat/completions", {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": FACT}}}),
    ("completions", {"ignore_eos": True, "logprobs": 0}),
    ("completions", {"n": 2, "frequency_penalty": 0.4}),
)


class Request(NamedTuple):
    route: str
    body: bytes
    streams: bool = True
    model: str = ""  # the base of any adapter
    adapter: str | None = None
    image: int | None = None  # an index into `IMAGES`


def _targets(images):
    """Each model, alone and with each adapter. The one that takes images has each of `images` in turn."""
    return [
        (model, adapter, image)
        for model, adapters in ADAPTERS.items()
        for adapter in (None, *adapters)
        for image in (images if model == HYBRID else [None])
    ]


def _request(route, text, fields, model, adapter, image):
    content = text if image is None else [chat_part(IMAGES[image]), {"type": "text", "text": text}]
    prompt = {"prompt": text} if route == "completions" else {"messages": [{"role": "user", "content": content}]}
    body = msgspec.json.encode(fields | prompt | {"model": adapter or model})
    return Request(route, body, fields["stream"], model, adapter, image)


def contrasting_requests():
    """Requests that differ only in their model, adapter or image. So their answers differ, unless one is ignored."""
    fields = {"seed": 0, "max_tokens": 8, "stream": True}
    return [_request("chat/completions", PREAMBLES[0], fields, *target) for target in _targets([None, 0, 1])]


def long_requests(rng):
    """Every style for every model, adapter and image. The prompts outgrow a window and reach a state's snapshot."""
    requests = []
    for (route, style), (model, adapter, image) in itertools.product(STYLES, _targets([None, 0, 1])):
        if image is None or route != "completions":
            text = f"{rng.choice(PREAMBLES)}Tell me about {rng.choice(SUBJECTS)}."
            fields = {"seed": len(requests), "max_tokens": rng.randint(12, 60), "stream": len(requests) % 8 != 7}
            requests.append(_request(route, text, fields | style, model, adapter, image))
    return requests


def short_requests(count, rng):
    """Requests for a few tokens, which cost little enough to be sent by the million. One in four has an adapter."""

    def request(seed):
        model = rng.choice(list(ADAPTERS))
        adapter = rng.choice(ADAPTERS[model]) if seed % 4 == 0 else None
        fields = {"seed": seed, "max_tokens": rng.randint(1, 4), "stream": rng.random() < 0.5}
        return _request("completions", f"Tell me about {rng.choice(SUBJECTS)}.", fields, model, adapter, None)

    return rng.choices([request(seed) for seed in range(DISTINCT_SHORT_REQUESTS)], k=count)
