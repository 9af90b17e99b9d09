"""Times a question about an image, a second one about it, and the pauses that each puts in another stream.

python -m tokenyard.bench.images FOLDER
"""

import hashlib
import io
import itertools
import random
import time
from pathlib import Path
from typing import Annotated, NamedTuple

import typer
from PIL import Image

from ..protocol.errors import SetupError
from ..protocol.generation import Generate, Sampling, Stopping
from ..protocol.image_layouts import LAYOUTS, ImageLayout, read_layout
from ..protocol.prompt import Prompt, PromptImage
from ..worker.engine.engine import Engine
from ..worker.models.hf_config import read_hf_config
from ..worker.settings import Device, EngineSettings
from ..worker.startup.loading import load
from ..worker.startup.startup import warm_up
from .script import run_script

_QUESTION_TOKENS = 20


class Timing(NamedTuple):
    first_token_s: float
    longest_pause_s: float  # between two tokens of the other stream


def beside_a_stream(engine: Engine, prompt: Prompt) -> Timing:
    """Runs a prompt to its first token, while another request decodes."""
    stream = Generate(0, Prompt([1]), Sampling(), Stopping(engine.limits.model_len - 1))
    engine.add(stream)
    while not engine.step(recovers=False):
        pass
    engine.add(Generate(1, prompt, Sampling(), Stopping(1)))
    tokens_s, attempts = [time.perf_counter()], list[int]()
    while 1 not in attempts:
        attempts = [delta.attempt for delta in engine.step(recovers=False) or ()]
        tokens_s += [time.perf_counter()] * (stream.attempt in attempts)
    ended_s = time.perf_counter()
    engine.cancel(stream.attempt)
    engine.run([])
    return Timing(ended_s - tokens_s[0], max(later - earlier for earlier, later in itertools.pairwise(tokens_s)))


def _showing(layout: ImageLayout, width: int, height: int) -> Prompt:
    """A prompt that is an image of noise, with a text token after each run."""
    Image.frombytes("RGB", (width, height), random.Random(0).randbytes(3 * width * height)).save(
        file := io.BytesIO(), "JPEG"
    )
    text, length, columns = layout.text(width, height)
    runs = tuple((run * (length + 1), run * (length + 1) + length) for run in range(text.count(layout.pad)))
    image = PromptImage(hashlib.sha256(file.getvalue()).digest(), file.getvalue(), runs, columns)
    return Prompt([0] * (image.stop + 1), images=(image,))


def main(
    folder: Annotated[Path, typer.Argument(help="A model that takes images.")],
    width: Annotated[int, typer.Option(min=1)] = 1280,
    height: Annotated[int, typer.Option(min=1)] = 720,
    device: Device = "cpu",
) -> None:
    layout = read_layout(folder, read_hf_config(folder).model_type, {each.pad for each in LAYOUTS.values()})
    if layout is None:
        raise SetupError(f"The model in {folder} takes no images.")
    warm_up(engine := load(EngineSettings(str(folder), device=device, speculate=0)).engine())
    image = _showing(layout, width, height)
    prompts = {
        "text of the same length": Prompt([2] * (len(image.tokens) + _QUESTION_TOKENS)),
        "an image": Prompt(image.tokens + [1] * _QUESTION_TOKENS, images=image.images),
        "a second question": Prompt(image.tokens + [2] * _QUESTION_TOKENS, images=image.images),
    }
    for name, prompt in prompts.items():
        first_token_s, pause_s = beside_a_stream(engine, prompt)
        print(f"{name}: {len(prompt.tokens)} tokens, first token {first_token_s:.2f} s, longest pause {pause_s:.2f} s")


if __name__ == "__main__":
    run_script(main)
