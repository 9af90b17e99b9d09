"""A worker's start on a card whose kernels are wrong. The card is Triton's interpreter, in a real child process."""

import math
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import msgspec
import pytest
import torch
from msgspec import structs

pytest.importorskip("triton", reason="Triton is built for Linux only")

from tests.worker.checkpoints import make_checkpoint, reference_greedy, reference_model
from tests.worker.ops.cuda.devices import HostDevice
from tests.worker.requests import random_prompt, request, run_one, tokens_of
from tests.worker.startup import planted
from tokenyard.protocol.errors import SetupError
from tokenyard.worker.models.checkpoint import Checkpoint
from tokenyard.worker.models.registry import FAMILIES
from tokenyard.worker.ops import AttentionShape
from tokenyard.worker.ops.cuda import ops as cuda_ops
from tokenyard.worker.ops.cuda.matrix_spec import MatrixSpec
from tokenyard.worker.ops.cuda.tuner import Tuner
from tokenyard.worker.ops.experts import Routing
from tokenyard.worker.settings import EngineSettings
from tokenyard.worker.startup import devices
from tokenyard.worker.startup.model_source import ModelSource
from tokenyard.worker.startup.self_check import child, operations, verdict, workloads
from tokenyard.worker.startup.self_check.subject import Check, Subject, Tune
from tokenyard.worker.startup.self_check.uses import AttentionUse, ExpertsUse, LinearUse, RouterUse

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="needs Triton's interpreter")

SAMPLING_ONLY = Subject(300, (), "float32")
ATTENTION_ONLY = Subject(300, (AttentionUse("paged_attention", AttentionShape(2, 1, 16), 64, 16),), "float16")


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache" / "tokenyard" / "self-checks"


@pytest.fixture
def start_on(tmp_path, monkeypatch, make_engine):
    """Starts a worker's engine with --device cuda, after a self-check on one of the `planted` devices."""
    folder = make_checkpoint(tmp_path / "model", "qwen3")
    monkeypatch.setattr(devices, "check_requirements", lambda _: None)
    monkeypatch.setattr(devices, "read_properties", lambda: HostDevice.properties)
    monkeypatch.setattr(devices, "Gpu", HostDevice)
    monkeypatch.setattr(verdict, "_tune", lambda *_: {})

    def start(device, **settings):
        monkeypatch.setattr(verdict, "get_verdict", partial(verdict.get_verdict, device=f"{planted.__name__}:{device}"))
        return folder, make_engine(folder, device="cuda", dtype="float32", kv_cache_memory_bytes=1 << 20, **settings)

    return start


def get_verdict(subject, device, **options):
    return verdict.get_verdict(subject, HostDevice.properties, f"{planted.__name__}:{device}", **options)


@pytest.mark.slow
def test_each_faulty_kernel_is_named_and_replaced_and_the_answers_are_right(start_on, monkeypatch, caplog):
    for name in ("act_and_mul", "qk_norm", "fused_add_rms_norm"):
        monkeypatch.setattr(cuda_ops.pointwise, name, None)  # so the worker itself cannot use them either
    monkeypatch.setattr(HostDevice, "capture", None)
    folder, engine = start_on("four_faults")
    assert engine.card.fallbacks == ("act_and_mul", "fused_add_rms_norm", "graphs", "qk_norm")
    warnings = {record.args[0]: record.getMessage() for record in caplog.records if "self-check" in record.msg}
    assert "its process ended with signal 11" in warnings["fused_add_rms_norm"]
    assert "arange's range must be a power of 2" in warnings["qk_norm"]
    assert "it differs from plain torch by" in warnings["act_and_mul"]
    assert "a replayed step samples other tokens" in warnings["graphs"]
    prompt = random_prompt(9)
    assert tokens_of(run_one(engine, request(prompt, 4))) == reference_greedy(reference_model(folder), prompt, 4)


@pytest.mark.slow
def test_bits_that_depend_on_the_batch_stop_a_reproducible_start(start_on):
    with pytest.raises(SetupError, match=r"failed\. batch_invariance: a request has other logprobs alone[^;]*$"):
        start_on("rounding_by_batch", reproducible=True)


def subject_for(folder, dtype=torch.float16, tp_size=1, **settings):
    settings = EngineSettings(str(folder), **settings)
    source = ModelSource.read(settings, Checkpoint(folder))
    subject = devices.subject_of(settings, dtype, source.config.vocab_size, source, HostDevice.properties, tp_size)
    return msgspec.json.decode(msgspec.json.encode(subject), type=Subject)  # as the child gets it


def failures_of(subject, names):
    reports = child._check(HostDevice(), Check(subject, {}, names, []))
    return {name: report.failure for name, report in zip(names, reports, strict=False) if report.failure}


def test_what_a_model_uses_is_learnt_from_a_step_of_each_ranks_share(tmp_path):
    subject = subject_for(make_checkpoint(tmp_path, "gpt_oss"), tp_size=2, quantize="int8")
    names = ["fused_add_rms_norm", "quantized_linear", "paged_attention", "router", "experts", "sample", "graphs"]
    assert subject.checks == names
    [attention], [experts, more] = ([use for use in subject.uses if use.operation == names[at]] for at in (2, 4))
    assert (attention.shape, attention.sinks) == ((2, 1, 32), True)
    assert (experts.held, more.held, experts.top_k, experts.activation) == (2, 3, 2, "swiglu_oai")
    assert experts.gate_up == MatrixSpec(128, 64, True, "int8", (1, 32), "bfloat16")


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_can_be_recorded_without_its_matrices(tmp_path, family):
    checks = set(subject_for(make_checkpoint(tmp_path, family), reproducible=True).checks)
    assert "linear" in checks and len(checks & {"paged_attention", "latent_attention"}) == 1


def test_layers_that_differ_are_each_checked(tmp_path):
    subject = subject_for(make_checkpoint(tmp_path, "gemma4_text"))
    attentions = {(use.shape.head_size, use.width) for use in subject.uses if isinstance(use, AttentionUse)}
    assert attentions == {(16, 128), (32, 256), (16, 64), (32, 128)}  # the last two have only queries
    pointwise = ["fused_add_rms_norm", "rms_norm", "qk_norm", "act_and_mul", "soft_cap"]
    assert set(pointwise) < set(subject.checks) and failures_of(subject, pointwise) == {}


def test_torchs_products_have_checks_of_their_own_unless_reproducible(tmp_path):
    folder = make_checkpoint(tmp_path, "qwen3_moe")
    assert "grouped_mm" in subject_for(folder, torch.bfloat16).checks
    assert "grouped_mm" not in subject_for(folder, torch.bfloat16, reproducible=True).checks
    assert "grouped_mm" not in subject_for(folder, torch.float16).checks


FP8_MATRIX, INT4_MATRIX = (
    MatrixSpec(32, 32, True, "fp8", (1, 32), "float32", fp8_activations=True),
    MatrixSpec(32, 16, False, "int4", (1, 16), "float16", zero_points=True),
)
PRODUCTS = Subject(
    300,
    (
        *(LinearUse(name, FP8_MATRIX) for name in ("quantized_linear", "scaled_mm")),
        RouterUse("router", MatrixSpec(4, 32), "float16", Routing(2, True)),
        ExpertsUse("experts", FP8_MATRIX, INT4_MATRIX, "silu", 2, 2),
        ExpertsUse("experts", FP8_MATRIX, FP8_MATRIX._replace(inputs=16, block=(1, 16)), "silu", 2, 2),
    ),
    "float16",
)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:(invalid value|overflow) encountered")
@pytest.mark.parametrize("name", planted.WRONG_PRODUCTS)
def test_a_product_passes_its_check_until_a_fault_is_planted_in_it(monkeypatch, name):
    monkeypatch.setattr(operations, "ROW_CLASSES", (16, 64))
    assert failures_of(PRODUCTS, [name]) == {}
    monkeypatch.setattr(*planted.WRONG_PRODUCTS[name])
    assert "plain torch" in failures_of(PRODUCTS, [name])[name]


def test_a_product_of_torchs_that_cannot_be_captured_fails_its_own_check(monkeypatch):
    def refuse(*_):
        raise RuntimeError("operation not permitted when stream is capturing")

    monkeypatch.setattr(operations, "ROW_CLASSES", (2, 4))
    monkeypatch.setattr(HostDevice, "capture", refuse)
    assert list(failures_of(PRODUCTS, ["quantized_linear", "scaled_mm"])) == ["scaled_mm"]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:(invalid value|overflow) encountered")
def test_reproducible_products_pass_their_checks_of_bits(monkeypatch):
    monkeypatch.setattr(operations, "ROW_CLASSES", (16, 64))
    assert failures_of(structs.replace(PRODUCTS, reproducible=True), ["quantized_linear", "router", "experts"]) == {}


def test_there_are_no_graphs_if_the_experts_fall_back():
    assert cuda_ops.CudaOps(HostDevice(), torch.float16, 1, fallbacks=["experts"]).graph_sizes == ()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:(invalid value|overflow) encountered")
def test_products_routers_and_experts_are_tuned(monkeypatch):
    monkeypatch.setattr(workloads, "ROW_CLASSES", (1,))
    tuner = Tuner(device := HostDevice(), reproducible=False, deadline_s=math.inf)
    ops = cuda_ops.CudaOps(device, torch.float16, 1, fallbacks=["scaled_mm"], launcher=tuner)
    for tuner.prefix, work in workloads.tuning_workloads(ops, PRODUCTS, device.properties):
        work()
    assert [name.split()[0] for name in tuner.chosen] == ["experts", "experts", "experts", "product", "router"]


def test_plain_torch_can_be_chosen_outright_and_then_nothing_is_checked(start_on, empty_cache):
    folder, engine = start_on("none", kernels="torch")
    prompt = random_prompt(20)
    assert tokens_of(run_one(engine, request(prompt, 6))) == reference_greedy(reference_model(folder), prompt, 6)
    assert engine.card.fallbacks == () and not empty_cache.exists()


def test_plain_torch_is_refused_with_reproducible(make_engine):
    with pytest.raises(SetupError, match="--reproducible cannot go with --kernels torch"):
        make_engine(kernels="torch", reproducible=True)


@pytest.mark.slow
def test_a_pass_is_cached_for_its_card_and_shapes(empty_cache):
    assert get_verdict(SAMPLING_ONLY, "sound").results == {"sample": None}
    assert get_verdict(SAMPLING_ONLY, "none").results == {"sample": None}
    with pytest.raises(SetupError, match="could not start: its process ended with status 1: AttributeError"):
        get_verdict(structs.replace(SAMPLING_ONLY, vocab_size=301), "none")


@pytest.fixture
def children(monkeypatch):
    """Stands in for the child's work. Notes each task, and fails the checks that are in `failing`."""

    class Children(list):
        failing = ()

    tasks = Children()
    monkeypatch.setattr(verdict, "_tune", lambda *_: tasks.append("tune") or {"decode attention": {"KEYS": 32}})
    monkeypatch.setattr(verdict, "_check", lambda *_: tasks.append("check") or dict.fromkeys(tasks.failing, "wrong"))
    return tasks


def test_a_later_start_tunes_nothing_and_checks_again_only_after_a_failure(children):
    children.failing = ["sample"]
    first = get_verdict(SAMPLING_ONLY, "none")
    children.failing = []
    second, third = get_verdict(SAMPLING_ONLY, "none"), get_verdict(SAMPLING_ONLY, "none")
    assert children == ["tune", "check", "check"]
    assert (first.failures, second.failures, third) == ({"sample": "wrong"}, {}, second)
    assert first.tilings == third.tilings == {"decode attention": {"KEYS": 32}}


def test_ranks_that_start_together_share_even_a_failure(children, monkeypatch):
    children.failing, together, locked_cache_file = ["sample"], threading.Barrier(4), verdict.locked_cache_file
    monkeypatch.setattr(
        verdict, "locked_cache_file", lambda *arguments: (together.wait(), locked_cache_file(*arguments))[1]
    )
    with ThreadPoolExecutor(4) as ranks:
        verdicts = list(ranks.map(get_verdict, [SAMPLING_ONLY] * 4, ["none"] * 4))
    assert children == ["tune", "check"]
    assert [each.failures for each in verdicts] == [{"sample": "wrong"}] * 4


@pytest.mark.parametrize("damage", [lambda text: text[:-3], lambda text: text.replace('"version":1', '"version":2')])
def test_a_damaged_or_newer_verdict_is_made_again(children, empty_cache, damage):
    expected, [path] = get_verdict(SAMPLING_ONLY, "none"), empty_cache.iterdir()
    path.write_text(damage(path.read_text()))
    assert get_verdict(SAMPLING_ONLY, "none").tilings == get_verdict(SAMPLING_ONLY, "none").tilings == expected.tilings
    assert children == ["tune", "check"] * 2


@pytest.mark.slow
def test_tuning_is_stopped_at_its_limit_even_inside_a_kernel(monkeypatch, caplog):
    monkeypatch.setattr(verdict, "TUNING_LIMIT_S", 3)
    assert verdict._tune(ATTENTION_ONLY, f"{planted.__name__}:EndlessTiming") == {}
    assert "Tuning ended early" in caplog.text


@pytest.mark.slow
def test_the_child_tunes_each_kernel_of_a_model(monkeypatch, caplog):
    monkeypatch.setattr(verdict, "TUNING_LIMIT_S", 600)
    assert {name.split()[0] for name in verdict._tune(ATTENTION_ONLY, f"{planted.__name__}:sound")} == {
        "decode",
        "prefill",
    }
    assert "Tuning ended early" not in caplog.text


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:(invalid value|overflow) encountered")
def test_the_kernels_of_adapters_are_tuned_and_checked_only_where_adapters_run(tmp_path, monkeypatch):
    folder = make_checkpoint(tmp_path, "llama", num_hidden_layers=1)
    assert "lora" not in subject_for(folder).checks
    subject = subject_for(folder, adapter_store="unread", reproducible=True)
    uses = tuple(use for use in subject.uses if use.operation == "lora")
    assert len(uses) == 6  # a layer's four matrices, the embedding and the output layer
    assert failures_of(subject, ["lora", "batch_invariance"]) == {}
    one = structs.replace(subject, uses=uses[1:2])
    *_, last, _ = child._tune(HostDevice(), Tune(one, budget_s=60))
    assert set(last.tilings) == {"lora shrink 64 to 64+32+32", "lora expand 64 to 64+32+32"}
    monkeypatch.setattr(cuda_ops.CudaLora, "__call__", lambda *_: None)
    assert "differs from plain torch" in failures_of(one, ["lora"])["lora"]
