"""Images on the CUDA operations: in graphs, with overlapped steps, and in the self-check."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import pytest
import torch
import triton

from tests.worker.images import TALL, asking, image_prompt, make_vision_checkpoint
from tests.worker.models.test_vision import assert_like_transformers
from tests.worker.ops.cuda import dry_run
from tests.worker.ops.cuda.devices import HostDevice, MetaDevice
from tests.worker.ops.cuda.test_dry_run import Watch
from tests.worker.ops.cuda.test_engine import cuda_engine  # noqa: F401
from tests.worker.requests import request
from tokenyard.worker.engine.engine import Engine
from tokenyard.worker.models.checkpoint import Checkpoint
from tokenyard.worker.ops import AttentionShape
from tokenyard.worker.ops.cuda.ops import CudaOps
from tokenyard.worker.ops.cuda.plain_ops import PlainCudaOps
from tokenyard.worker.runner.model_runner import ModelRunner
from tokenyard.worker.settings import EngineSettings
from tokenyard.worker.startup import native_sizing
from tokenyard.worker.startup.loading import load
from tokenyard.worker.startup.model_source import ModelSource
from tokenyard.worker.startup.self_check import operations
from tokenyard.worker.startup.self_check.recording import record_uses
from tokenyard.worker.startup.self_check.uses import AttentionUse
from tokenyard.worker.startup.startup import warm_up

VARIANTS = ["gemma3", "qwen3_vl"]
pytestmark = pytest.mark.filterwarnings("ignore:(invalid value|overflow) encountered")  # in the rows that pad a step


@pytest.fixture(scope="module", params=VARIANTS)
def folder(request, tmp_path_factory):
    return make_vision_checkpoint(tmp_path_factory.mktemp("model") / request.param, request.param)


def meta_engine(folder, capability=90, **settings):
    ops = CudaOps(MetaDevice(dry_run.CARDS[capability]), torch.bfloat16, 1)
    ops.graph_sizes = (1, 16)
    with mock.patch.object(native_sizing, "least_of_ranks", lambda _, value: value):  # which reads a tensor
        return load(EngineSettings(str(folder), max_num_seqs=2, max_num_batched_tokens=32, **settings), ops=ops)


@pytest.mark.slow
def test_the_logits_are_those_of_transformers(folder, cuda_engine):  # noqa: F811
    engine = cuda_engine(folder, max_num_batched_tokens=20)
    assert_like_transformers(engine, folder, image_prompt(folder.name, 3, TALL, 2))


def test_neither_a_step_nor_the_tower_uses_a_tensor_of_the_host_or_reads_one_back(folder, monkeypatch):
    watch = Watch(monkeypatch)
    engine = meta_engine(folder).engine()

    def watched(method):
        def call(*arguments):
            with watch:
                return method(*arguments)

        return call

    monkeypatch.setattr(ModelRunner, "forward", watched(ModelRunner.forward))
    monkeypatch.setattr(Engine, "_encode", watched(Engine._encode))
    engine.run([asking(image_prompt(folder.name, 3, TALL, 2), 3), request([1, 2], 9)])
    assert "aten.gelu.default" in watch.seen and watch.on_host == set()


def test_the_cache_leaves_room_for_the_images(folder, monkeypatch):
    Watch(monkeypatch)
    seeing, blind = meta_engine(folder), meta_engine(folder, language_model_only=True)

    def cache_bytes(loaded):
        return sum(map(int.__mul__, loaded.limits.group_blocks, loaded.limits.wire_bytes))

    assert cache_bytes(blind) - cache_bytes(seeing) == pytest.approx(seeing.image_encoder.most_bytes, rel=0.01)


def test_the_self_check_covers_what_images_ask_of_attention(folder):
    source = ModelSource.read(EngineSettings(str(folder)), Checkpoint(folder))
    uses = [use for use in record_uses(source, torch.float32, HostDevice.properties, 1) if type(use) is AttentionUse]
    assert {(use.last_keys, use.rotary_rows) for use in uses} == {(folder.name == "gemma3", folder.name != "gemma3")}


@pytest.mark.slow
@pytest.mark.parametrize("reproducible", [False, True])
def test_the_kernels_pass_that_check(device, half, reproducible):
    use = AttentionUse("paged_attention", AttentionShape(2, 1, 16), 64, 16, last_keys=True, rotary_rows=True)
    ops = CudaOps(device, half, 1, reproducible=reproducible)
    operations._paged_attention(ops, PlainCudaOps(device, half, 1), use, reproducible)


def compile_and_serve(folder):
    """The kernels that an image launches, and that start-up has not compiled."""
    triton.runtime.driver.set_active(driver := dry_run._driver)
    driver.capability, driver.launched = 90, set()
    warm_up(engine := meta_engine(folder).engine())
    at_start, driver.launched = driver.launched, set()
    engine.run([asking(image_prompt(folder.name, 3, TALL, 2), 3)])
    return {each.kernel for each in driver.launched}, driver.launched - at_start


@pytest.mark.slow
def test_an_image_compiles_nothing_that_start_up_has_not(tmp_path, monkeypatch):
    folders = [make_vision_checkpoint(tmp_path / variant, variant) for variant in VARIANTS]
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        for launched, late in process.map(compile_and_serve, folders):
            assert launched > {"prefill", "decode", "_rotate_and_store"} and not late
