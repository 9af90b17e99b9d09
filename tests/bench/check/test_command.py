"""`tokenyard check` from end to end, on small models. A GPU is a stand-in driver, and plain torch on the host."""

import re

import pytest
import torch
from typer.testing import CliRunner

from tests.worker.checkpoints import make_checkpoint, make_encoder
from tests.worker.driver_double import build_driver
from tests.worker.models.formats.writers import SIZES, WRITERS, quantize_checkpoint
from tokenyard.bench.check import command, reference, self_check
from tokenyard.bench.random_models import SMOLLM2_135M
from tokenyard.deploy.cli import app
from tokenyard.worker import driver
from tokenyard.worker.ops.cpu import device as cpu_device
from tokenyard.worker.ops.cuda.device import DeviceProperties
from tokenyard.worker.ops.plain import PlainOps
from tokenyard.worker.startup import devices

PLAIN = "--kernels", "torch"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_checkpoint(tmp_path_factory.mktemp("model"), "qwen3")


@pytest.fixture(autouse=True)
def no_gpu(monkeypatch):
    monkeypatch.setattr(driver, "LIBRARY", "no-such-library")
    monkeypatch.setattr(command, "count_gpus", lambda: 0)
    monkeypatch.setenv("COLUMNS", "120")
    for module in reference, cpu_device:  # on a busy machine, torch's threads spend longer waiting than working
        monkeypatch.setattr(module, "usable_cores", lambda: 1)
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


def check(*words, **variables):
    return CliRunner().invoke(app, ["check", *map(str, words)], env=variables)


def test_a_sound_model_passes_on_one_screen(model):
    result = check(model)
    assert result.exit_code == 0, result.output
    lines = result.output.splitlines()
    assert len(lines) <= 24 and max(map(len, lines)) <= 120
    labels = [line.split()[0] for line in lines if line[0] != " "]
    assert labels == ["Software", "CPU", "GPU", "Model", "Self-check", "Room", "Speed", "Logprobs", "Result"]
    assert "native path on cpu: float32 weights, float32 activations, float32 KV" in result.output
    assert len(re.findall(r"\d (output )?tokens/s", result.output)) == 3 and lines[-1] == "Result      passed"


def test_with_no_model_it_checks_random_weights(monkeypatch):
    toy = SMOLLM2_135M | {"vocab_size": 200, "num_hidden_layers": 1, "hidden_size": 144, "intermediate_size": 32}
    monkeypatch.setitem(command.RANDOM_MODELS, "cpu", ("Toy", toy))
    result = check(*PLAIN)
    assert result.exit_code == 0 and "random weights in the shape of Toy" in result.output


@pytest.mark.parametrize(
    ("flags", "types"),
    [
        (["--dtype", "bfloat16"], "bfloat16 weights, float32 activations"),
        (["--quantize", "int8"], "int8 weights"),
        ([*PLAIN, "--quantize", "fp8"], "float8_e4m3fn weights"),
        ([*PLAIN, "--dtype", "bfloat16"], "bfloat16 activations"),
        ([*PLAIN, "--kv-cache-dtype", "fp8"], "float8_e4m3fn KV"),
        ([*PLAIN, "--hf-overrides", '{"rms_norm_eps": 0.5}'], "float32 weights"),
    ],
)
def test_what_a_flag_changes_is_not_taken_for_a_fault(model, flags, types):
    result = check(model, *flags)
    assert result.exit_code == 0 and types in result.output, result.output


def test_rounded_experts_are_not_taken_for_a_fault(tmp_path):
    result = check(make_checkpoint(tmp_path, "mixtral"), *PLAIN, "--quantize", "int8", "--max-model-len", "40")
    assert result.exit_code == 0 and "decode: off by" in result.output, result.output


def test_rounded_latents_are_not_taken_for_a_fault(tmp_path):
    result = check(make_checkpoint(tmp_path, "youtu"), *PLAIN, "--kv-cache-dtype", "fp8", "--max-model-len", "40")
    assert result.exit_code == 0 and "decode: off by" in result.output, result.output


def test_activations_that_a_card_rounds_to_fp8_are_not_taken_for_a_fault(tmp_path, monkeypatch):
    host_device = pytest.importorskip("tests.worker.ops.cuda.devices").HostDevice
    monkeypatch.setattr(devices, "Gpu", host_device)
    monkeypatch.setattr(devices.PlainCudaOps, "default_sequences", 4)
    monkeypatch.setattr(command, "measure_speed", lambda *_: ["not measured"])
    for module in command, devices:
        monkeypatch.setattr(module, "check_requirements", lambda _: None)
        monkeypatch.setattr(module, "read_properties", lambda: host_device.properties)
    flags = "--device", "cuda", "--quantize", "fp8", "--max-model-len", "26"
    result = check(make_checkpoint(tmp_path, "mixtral"), *PLAIN, *flags)
    assert result.exit_code == 0 and "rounded to FP8" in result.output, result.output


def test_a_quantised_checkpoint_is_run_but_not_compared(tmp_path):
    quantized, _ = quantize_checkpoint(make_checkpoint(tmp_path / "plain", **SIZES), tmp_path, WRITERS["awq"])
    result = check(quantized, *PLAIN, "--max-model-len", "26")
    assert result.exit_code == 0 and "awq and float32 weights" in result.output, result.output
    assert "tokens/s" in result.output and "NOT COMPARED" in result.output


def test_a_model_on_the_transformers_path_is_compared_too(tmp_path):
    result = check(TOKENYARD_MODEL=str(make_checkpoint(tmp_path, "gemma")), TOKENYARD_MAX_MODEL_LEN="26")
    assert result.exit_code == 0, result.output
    assert "transformers path" in result.output and "a context of 26 tokens" in result.output


@pytest.mark.parametrize(
    ("dtype", "factor", "failing"),
    [
        ("float32", lambda rows: 1.01, ["prefill", "decode"]),
        ("bfloat16", lambda rows: 1.3, ["prefill", "decode"]),
        ("float32", lambda rows: 1.01 if rows <= 3 else 1, ["decode"]),
        ("float32", lambda rows: 2 if rows > 3 else 1, ["prefill", "decode"]),
    ],
)
def test_a_wrong_operation_exits_with_1_and_names_the_phase(model, monkeypatch, dtype, factor, failing):
    right = PlainOps.act_and_mul
    monkeypatch.setattr(PlainOps, "act_and_mul", staticmethod(lambda x, kind: right(x, kind) * factor(len(x))))
    result = check(model, *PLAIN, "--dtype", dtype)
    assert result.exit_code == 1 and "FAILED: the logprobs differ by more than rounding" in result.output
    assert re.findall(r"(\w+): off by .*ONLY", result.output) == failing


def test_weights_that_do_not_fit_in_float32_give_the_same_reference(tmp_path, monkeypatch):
    folder, tokens = make_checkpoint(tmp_path, dtype=torch.bfloat16), list(range(40))

    def logprobs(free_bytes):
        monkeypatch.setattr(reference, "available_bytes", lambda: free_bytes)
        return reference.Reference(folder, command.read_hf_config(folder)).logprobs(tokens, reference.Rounding())

    assert torch.equal(logprobs(1 << 30), logprobs((folder / "model.safetensors").stat().st_size))
    with pytest.raises(command.SetupError, match=r"transformers needs 0\.1 MiB of the host's memory"):
        logprobs(1000)


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        (["owner/absent"], "neither a folder nor in the Hub's cache"),
        (["--revision", "v1"], "--revision picks a version of MODEL"),
        (["--device", "cuda"], "There is no NVIDIA driver"),
        (["--gpu-memory-fraction", "2"], "Give a share above 0"),
    ],
)
def test_what_cannot_be_checked_is_explained(words, complaint):
    assert complaint in str(check(*words).exception)


def test_an_embedder_is_refused(tmp_path):
    assert "is a model to embed" in str(check(make_encoder(tmp_path)).exception)


def test_the_cards_are_shown_even_if_they_cannot_be_used(tmp_path, monkeypatch):
    monkeypatch.setattr(driver, "LIBRARY", str(build_driver(tmp_path, "12.4", ["H100", "H100", "V100"])))
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    result = check("--device", "cuda", CC="no-such-compiler")
    assert result.output.splitlines()[2:] == [
        "Driver      supports CUDA 12.4, and torch is built for CUDA 13.0",
        "GPU         2 x H100, 80.00 GiB, compute capability 9.0, with float16, bfloat16, FP8",
        "GPU         1 x V100, 80.00 GiB, compute capability 7.0, with float16",
        "Compiler    Triton needs a C compiler, and there is no no-such-compiler. Install gcc, set CC, "
        "or use --device cpu.",
    ]
    assert "cu126" in str(result.exception)


@pytest.mark.skipif(torch.cuda.is_available(), reason="stands in for a GPU")
@pytest.mark.parametrize("failing", [[], ["qk_norm"]])
def test_a_gpus_kernels_are_checked_afresh_and_a_failure_exits_with_1(model, tmp_path, monkeypatch, failing):
    pytest.importorskip("triton", reason="Triton is built for Linux only")
    from tests.worker.ops.cuda.devices import HostDevice
    from tokenyard.worker.startup.self_check import verdict

    def results(subject, *_):
        subjects.append(subject)
        return {name: "it is wrong" if name in failing else None for name in subject.checks}

    def plain_ops(settings, subject, _):  # the interpreter would take minutes over the benchmark
        assert subject == subjects[0]
        return devices.PlainCudaOps(HostDevice(), subject.dtype, 0.9)

    subjects = []
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(verdict, "_tune", lambda *_: {})
    monkeypatch.setattr(verdict, "_check", results)
    monkeypatch.setattr(devices, "checked_ops", plain_ops)
    for module in command, devices:
        monkeypatch.setattr(module, "check_requirements", lambda _: None)
    for module in command, devices, self_check:
        monkeypatch.setattr(module, "read_properties", lambda: DeviceProperties("T4", 75, 40, 1 << 30))
    for _ in range(2):
        result = check(model, "--device", "cuda", "--max-model-len", "26")
    assert (result.exit_code, len(subjects)) == (len(failing), 2), result.output
    assert "on cuda: float16 weights" in result.output and "passed: fused_add_rms_norm, " in result.output
    assert re.findall(r"FAILED: (\w+), since it is wrong", result.output) == failing
