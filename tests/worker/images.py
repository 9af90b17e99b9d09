"""Small random checkpoints that take images, prompts for them, and what transformers makes of both."""

import hashlib

import torch
import transformers
from msgspec import structs

from tests.frontend.images.pictures import noise, saved
from tests.worker.checkpoints import IMAGE_TOKEN, make_checkpoint
from tests.worker.requests import GREEDY, random_prompt, request
from tokenyard.protocol.pixels import rgb_pixels
from tokenyard.protocol.prompt import Prompt, PromptImage

_QWEN = transformers.Qwen2VLImageProcessorPil(patch_size=4, size={"shortest_edge": 256, "longest_edge": 16384})
PROCESSORS = {
    "gemma3": transformers.Gemma3ImageProcessorPil(size={"height": 48, "width": 48}),
    "idefics3": transformers.Idefics3ImageProcessorPil(
        size={"longest_edge": 212}, max_image_size={"longest_edge": 106}
    ),
    "smolvlm": transformers.SmolVLMImageProcessorPil(size={"longest_edge": 96}, max_image_size={"longest_edge": 48}),
    **dict.fromkeys(["qwen3_5", "qwen3_5_moe", "qwen3_vl", "qwen3_vl_moe"], _QWEN),
}
_RUN_TOKENS = {"gemma3": 36, "idefics3": 4, "smolvlm": 9}

WIDE, TALL = saved(noise(70, 30)), saved(noise(40, 56, seed=1))


def make_vision_checkpoint(folder, variant, **overrides):
    make_checkpoint(folder, variant, **overrides)
    PROCESSORS[variant].save_pretrained(folder)
    return folder


def image_prompt(variant, *parts, salt=""):
    """A part is an image's file, a list of tokens, or a number of random ones. A text token follows every run."""
    tokens, images = [], []
    for part in parts:
        if not isinstance(part, bytes):
            tokens += part if isinstance(part, list) else random_prompt(part, seed=len(tokens))
            continue
        made, runs, columns = PROCESSORS[variant](rgb_pixels(part), return_tensors="np"), [], None
        if variant in _RUN_TOKENS:
            lengths = [_RUN_TOKENS[variant]] * made["pixel_values"].shape[-4]
        else:
            _, rows, columns = (made["image_grid_thw"][0] // 2).tolist()
            lengths = [rows * columns]
        for length in lengths:
            runs.append((len(tokens), len(tokens) + length))
            tokens += [IMAGE_TOKEN] * length + [3]
        images.append(PromptImage(hashlib.sha256(part).digest(), part, tuple(runs), columns))
    return Prompt(tokens, salt, tuple(images))


def asking(prompt, max_tokens=8, sampling=GREEDY, **fields):
    return structs.replace(request([], max_tokens, sampling, **fields), prompt=prompt)


def reference_logprobs(model, prompt, generated):
    """[tokens, vocab_size], after each token of the prompt and of what follows it."""
    variant, tokens = model.config.model_type, torch.tensor([prompt.tokens + generated])
    inputs = PROCESSORS[variant]([[rgb_pixels(image.data) for image in prompt.images]], return_tensors="pt")
    is_image = torch.zeros_like(tokens)
    for start, stop in (run for image in prompt.images for run in image.runs):
        is_image[0, start:stop] = 1
    marks = {"gemma3": {"token_type_ids": is_image}}.get(
        variant, {"mm_token_type_ids": is_image} if "qwen" in variant else {}
    )
    pixels = {name: inputs[name] for name in ("pixel_values", "image_grid_thw") if name in inputs}
    return model(input_ids=tokens, **pixels, **marks).logits[0].log_softmax(1)
