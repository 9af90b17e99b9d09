"""A part from end to end, on the CPU and at toy sizes, beside a stand-in for vLLM."""

import json
import os
import re
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import psutil
import pytest
import torch

from tests.worker.driver_double import build_driver
from tests.worker.requests import logprobs_of, request, run_one
from tokenyard.bench.child_process import call_isolated
from tokenyard.bench.gpu import __main__ as command
from tokenyard.bench.gpu import runs, work
from tokenyard.bench.gpu.checkpoints import save_checkpoint
from tokenyard.bench.gpu.parts import PARTS, Bar
from tokenyard.bench.random_models import QWEN3_0_6B
from tokenyard.protocol.errors import SetupError
from tokenyard.worker import driver
from tokenyard.worker.settings import EngineSettings

TOY = QWEN3_0_6B | {"vocab_size": 200, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
PART = PARTS["throughput"]._replace(
    model=TOY,
    context=64,
    measure=partial(work.output_tokens_per_s, count=3, lengths=range(4, 9)),
    bar=Bar(0.001, "{:,.0f} output tokens/s"),
    vllm_bar=Bar(1e9, "{:.2f}x vLLM"),
)
VLLM = """
import json, os, pathlib, types
VARIABLES, SamplingParams = dict(os.environ), types.SimpleNamespace

class LLM:
    def __init__(self, folder, **settings):
        assert pathlib.Path(folder, "config.json").exists()
        pathlib.Path(__file__).with_name("started.json").write_text(json.dumps([VARIABLES, settings]))

    def generate(self, prompts, samplings, use_tqdm):
        assert all(each.ignore_eos for each in samplings) and all(each["prompt_token_ids"] for each in prompts)
        outputs = [types.SimpleNamespace(token_ids=[0] * (each.max_tokens - SHORT_BY)) for each in samplings]
        return [types.SimpleNamespace(outputs=[each]) for each in outputs]
"""


@pytest.fixture
def install_vllm(tmp_path, monkeypatch):
    """Installs the stand-in, and has the engines run in this process, which spares each the import of torch."""

    def install(short_by=0):
        (tmp_path / "vllm.py").write_text(f"SHORT_BY = {short_by}{VLLM}")
        monkeypatch.syspath_prepend(tmp_path)
        monkeypatch.setattr(os, "environ", {})
        monkeypatch.setattr(runs, "call_isolated", lambda function, _: function())

    yield install
    sys.modules.pop("vllm", None)


def test_a_part_prints_both_modes_and_vllm_beside_the_bars(install_vllm, tmp_path, monkeypatch, capsys):
    install_vllm()
    modes, load = [], runs.load
    monkeypatch.setattr(runs, "load", lambda settings: modes.append(settings.reproducible) or load(settings))
    assert runs.run_part(PART, "cpu") == runs.Outcome(ran=True, met=False)
    assert modes == [False, True]
    assert re.sub(r"\d[\d,.]*", "N", capsys.readouterr().out).splitlines() == [
        "  Memory          N GB/s, measured",
        "  Tokenyard       N output tokens/s (meets the bar: at least N output tokens/s)",
        "  --reproducible  N output tokens/s",
        "  vLLM            N output tokens/s",
        "  Ratio           Nx vLLM (MISSES the bar: at least Nx vLLM)",
    ]
    variables, settings = json.loads((tmp_path / "started.json").read_text())
    quiet = {"VLLM_NO_USAGE_STATS": "1", "HF_HUB_OFFLINE": "1", "VLLM_HOST_IP": "127.0.0.1"}
    assert quiet.items() <= variables.items()
    same = {"max_num_seqs": 256, "max_num_batched_tokens": 8192, "gpu_memory_utilization": 0.9, "max_model_len": 64}
    assert same.items() <= settings.items()


def test_an_engine_that_stops_short_gets_no_figure(install_vllm, capsys):
    install_vllm(short_by=1)
    assert runs.run_part(PART, "cpu") == runs.Outcome(ran=False, met=True)
    assert "vLLM            failed: The engine generated 12 tokens of 16" in capsys.readouterr().out


def test_a_quantised_part_is_held_to_the_same_model_unquantised(install_vllm, tmp_path, monkeypatch, capsys):
    install_vllm()
    rates = {"fp8": 120, "none": 100}
    monkeypatch.setattr(runs, "_measure_tokenyard", lambda _, settings, __: runs.Figure(rates[settings.quantize]))
    part = PARTS["fp8-prefill"]._replace(model=TOY, context=64, measure=PART.measure)
    assert runs.run_part(part, "cpu") == runs.Outcome(ran=True, met=False)
    assert capsys.readouterr().out.splitlines()[1:4] == [
        "  Tokenyard       120 tokens/s",
        "  Unquantised     100 tokens/s",
        "  Ratio           1.20x bfloat16 (MISSES the bar: at least 1.25x bfloat16)",
    ]
    assert json.loads((tmp_path / "started.json").read_text())[1]["quantization"] == "fp8"


@pytest.mark.parametrize("name", ["fp8-decode", "int4-decode", "experts-decode", "mxfp4-decode"])
def test_each_kind_of_checkpoint_loads_whole_and_gives_finite_logprobs(tmp_path, caplog, name):
    small = {"vocab_size": 211, "hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 2}
    small |= {"num_attention_heads": 8, "max_position_embeddings": 64}
    experts = {key: 8 for key in ("num_experts", "num_local_experts") if key in PARTS[name].model}
    save_checkpoint(tmp_path, PARTS[name].model | small | experts, torch.device("cpu"))
    deltas = run_one(
        runs.load(EngineSettings(str(tmp_path), kernels="torch")).engine(), request([1, 2, 3], 2, logprobs=0)
    )
    assert all(-10 < each.logprob < 0 for each in logprobs_of(deltas)) and "Nothing reads" not in caplog.text


def test_a_step_is_charged_for_only_the_active_experts(tmp_path):
    model = PARTS["experts-decode"].model | TOY | {"model_type": "qwen3_moe", "num_experts": 16}
    one, three = (
        runs._prepare(PART._replace(model=model | {"num_experts_per_tok": top_k}), tmp_path, "cpu") for top_k in (1, 3)
    )
    assert three.step_weight_bytes - one.step_weight_bytes == 2 * 3 * 768 * 32 * 2


def test_a_step_is_not_charged_for_an_embedding_that_it_only_looks_up(tmp_path):
    tied, untied = (
        runs._prepare(PART._replace(model=TOY | {"tie_word_embeddings": tie}), tmp_path, "cpu") for tie in (True, False)
    )
    assert tied.step_weight_bytes == untied.step_weight_bytes
    assert tied.token_kv_bytes == 2 * 8 * 128 * 2


@pytest.mark.parametrize(
    ("card", "outcome", "passed"),
    [("H100", (True, True), True), ("H100", (True, False), False), ("L4", (True, False), True), ("L4", (0, 0), False)],
)
def test_the_bars_bind_only_an_h100(tmp_path, monkeypatch, card, outcome, passed):
    monkeypatch.setattr(driver, "LIBRARY", str(build_driver(tmp_path, cards=[card])))
    monkeypatch.setattr(command, "check_requirements", lambda: None)
    monkeypatch.setattr(command, "run_part", lambda *_: runs.Outcome(*outcome))
    assert command.run_parts(["decode"]) == passed
    with pytest.raises(SetupError, match=r"no part 'decoding'.*throughput, decode, prefill, uneven"):
        command.run_parts(["decode", "decoding"])


@pytest.mark.parametrize(
    ("part", "expected"),
    [("", ["pytest", "pytest", "pytest", "all"]), ("engine", ["pytest"]), ("decode uneven", ["decode uneven"])],
)
def test_make_runs_the_parts_that_are_named_even_after_a_failure(tmp_path, part, expected):
    (python := tmp_path / "python").write_text('#!/bin/sh\necho "$@"; exit 1\n')
    python.chmod(0o755)
    make = ["make", "-s", "-C", Path(__file__).parents[3], "gpu-check", f"PART={part}", f"PYTHON={python}"]
    ran = subprocess.run(make, capture_output=True, text=True)
    assert ran.returncode != 0
    assert re.findall(r"^-m (?:tokenyard.bench.gpu )?(pytest|.*)", ran.stdout, re.MULTILINE) == expected


def test_an_isolated_call_leaves_no_process_behind():
    sleeper = partial(os.posix_spawnp, "sleep", ["sleep", "600"], dict(os.environ))
    pid = call_isolated(sleeper, time.monotonic() + 60)
    assert not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE


@pytest.mark.parametrize(
    ("function", "allowed_s", "complaint"),
    [(partial(os._exit, 1), 60, "process died"), (partial(time.sleep, 600), 0, "out of time")],
)
def test_an_isolated_call_that_dies_or_overruns_is_reported(function, allowed_s, complaint):
    with pytest.raises(SetupError, match=complaint):
        call_isolated(function, time.monotonic() + allowed_s)


@pytest.mark.slow
def test_a_part_runs_in_processes_of_its_own(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "vllm", None)
    assert runs.run_part(PART, "cpu") == runs.Outcome(ran=True, met=True)
    assert "vLLM            not installed" in capsys.readouterr().out
