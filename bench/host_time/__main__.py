"""Times this source's steps, in turns with those of the release f403d06 if a checkout of that is given."""

import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Annotated

import typer
from transformers import AutoConfig, AutoModelForCausalLM

# Qwen3-0.6B's heads, which decide how attention is planned. All else is so small that torch's arithmetic takes no time.
_HEADS = {"num_attention_heads": 16, "num_key_value_heads": 8, "max_position_embeddings": 4096}
_SIZES = {"vocab_size": 64, "hidden_size": 16, "intermediate_size": 16, "head_dim": 16, "num_hidden_layers": 1}
_RUN = "import runpy, sys; print(runpy.run_path(sys.argv[1])['time_step_s'](*sys.argv[2:4], *map(int, sys.argv[4:])))"


def time_step_s(source: Path, is_release: bool, model: Path, rows: int, steps: int) -> float:
    """The mean step of the engine in the checkout `source`, timed in a process of its own."""
    with tempfile.TemporaryDirectory() as path:
        Path(path, "tokenyard").symlink_to(source.resolve())
        script, tree = Path(__file__).with_name("steps.py"), "release" if is_release else "current"
        command = [sys.executable, "-P", "-c", _RUN, *map(str, (script, tree, model, rows, steps))]
        return float(subprocess.check_output(command, env=os.environ | {"PYTHONPATH": path}))


def main(
    beside: Annotated[Path | None, typer.Option(help="A checkout of f403d06, to time in turns with this one.")] = None,
    rows: Annotated[int, typer.Option(min=1, help="The sequences in a step.")] = 256,
    steps: Annotated[int, typer.Option(min=1, max=2000, help="The steps in a round.")] = 500,
    rounds: Annotated[int, typer.Option(min=1)] = 5,
) -> None:
    """Prints the median of the rounds' mean steps, and their range."""
    if beside and not (beside / "worker" / "loading.py").is_file():
        raise typer.BadParameter(f"{beside} is not a checkout of f403d06. Make one: git worktree add FOLDER f403d06")
    sources = {"this source": Path(__file__).parents[2]} | ({"f403d06": beside} if beside else {})
    times_ms: dict[str, list[float]] = {name: [] for name in sources}
    with tempfile.TemporaryDirectory() as model:
        config = AutoConfig.for_model("qwen3", **_HEADS, **_SIZES)
        AutoModelForCausalLM.from_config(config).save_pretrained(model)  # type: ignore[no-untyped-call]
        for _ in range(rounds):
            for name, source in sources.items():
                step_s = time_step_s(source, name == "f403d06", Path(model), rows, steps)
                times_ms[name].append(1000 * step_s)
    medians = [statistics.median(times) for times in times_ms.values()]
    for (name, times), median in zip(times_ms.items(), medians, strict=True):
        print(f"{name}: {median:.2f} ms for a step of {rows} rows ({min(times):.2f} to {max(times):.2f})")
    if beside:
        print(f"ratio: {medians[0] / medians[1]:.2f}")


if __name__ == "__main__":
    typer.run(main)
