"""Compares two runs of `lm_eval --log_samples` item by item. Exits with 1 if they differ by more than rounding."""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

TOLERANCE_NATS = 1e-3


def responses(run: Path, task: str) -> list[Any]:
    """From the latest run in that folder, in the order of the items."""
    logs = sorted(run.rglob(f"samples_{task}_*.jsonl"), key=lambda log: log.name)
    if not logs:
        sys.exit(f"{run} has no samples of the task {task!r}. Run lm_eval with --log_samples --output_path {run}.")
    samples = map(json.loads, logs[-1].read_bytes().splitlines())
    return [response for sample in sorted(samples, key=lambda each: each["doc_id"]) for (response,) in sample["resps"]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs=2, type=Path, metavar="RUN", help="a folder given to lm_eval as --output_path")
    runs = parser.parse_args().runs
    choices = list(zip(*(responses(run, "choices") for run in runs), strict=True))
    answers = list(zip(*(responses(run, "answers") for run in runs), strict=True))

    gap_nats = max(abs(float(ours) - float(theirs)) for (ours, _), (theirs, _) in choices)
    other_flags = sum(ours != theirs for (_, ours), (_, theirs) in choices)
    other_texts = sum(ours != theirs for ours, theirs in answers)
    print(f"{len(choices)} loglikelihoods: the largest gap is {gap_nats:.1e}, and {other_flags} greedy flags differ")
    print(f"{len(answers)} generations: {other_texts} differ")
    sys.exit(1 if gap_nats > TOLERANCE_NATS or other_flags or other_texts else 0)


if __name__ == "__main__":
    main()
