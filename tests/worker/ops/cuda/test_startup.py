"""What a worker says when it cannot start on a GPU, and how it shares out the memory when it can."""

import pytest
import torch

from tests.worker.checkpoints import make_checkpoint
from tests.worker.ops.cuda.devices import MetaDevice
from tests.worker.ops.cuda.dry_run import CARDS
from tokenyard.protocol.errors import SetupError
from tokenyard.worker.models.checkpoint import Checkpoint
from tokenyard.worker.ops.cuda import choose_dtype
from tokenyard.worker.ops.cuda.ops import CudaOps
from tokenyard.worker.ops.cuda.plain_ops import SPARE_BYTES
from tokenyard.worker.settings import EngineSettings
from tokenyard.worker.startup import devices
from tokenyard.worker.startup.loading import load

GIB = 1 << 30


@pytest.mark.parametrize(
    ("capability", "asked", "stored", "chosen"),
    [
        (90, None, torch.bfloat16, torch.bfloat16),
        (80, None, torch.float32, torch.bfloat16),
        (90, None, torch.float16, torch.float16),
        (75, None, torch.bfloat16, torch.float16),
        (90, torch.float16, torch.bfloat16, torch.float16),
        (75, torch.float32, torch.bfloat16, torch.float32),
    ],
)
def test_precision_follows_the_flag_then_the_card_and_the_checkpoint(capability, asked, stored, chosen):
    assert choose_dtype(CARDS[capability], asked, stored, overflows_float16=False) == chosen


@pytest.mark.parametrize(
    ("variant", "capability", "chosen"),
    [
        ("llama", 90, torch.float16),
        ("llama", 75, torch.float16),
        ("gemma3", 90, torch.bfloat16),
        ("gpt_oss", 75, torch.float32),
    ],
)
def test_float16_is_never_chosen_for_a_model_that_overflows_it(tmp_path, monkeypatch, variant, capability, chosen):
    monkeypatch.setattr(devices, "check_requirements", lambda kernels: None)
    monkeypatch.setattr(devices, "read_properties", lambda: CARDS[capability])
    monkeypatch.setattr(devices, "Gpu", lambda: MetaDevice(CARDS[capability]))
    checkpoint = Checkpoint(make_checkpoint(tmp_path, variant, torch.float16))
    settings = EngineSettings(str(tmp_path), device="cuda", kernels="torch")
    assert devices.choose_ops(settings, checkpoint, ()).dtype == chosen


@pytest.mark.parametrize(("overflows_float16", "advised"), [(False, "float16"), (True, "float32")])
def test_bfloat16_is_refused_on_a_card_without_it(overflows_float16, advised):
    with pytest.raises(SetupError, match=rf"the T4 has 7\.5\. Use --dtype {advised}"):
        choose_dtype(CARDS[75], torch.bfloat16, torch.bfloat16, overflows_float16)


@pytest.mark.parametrize(("others_gib", "kv_gib"), [(0, 60 - 16 - 2), (10, 60 - 16 - 2), (50, 30 - 16 - 2)])
def test_kv_gets_what_weights_and_a_step_leave_of_the_share_or_of_what_is_free(others_gib, kv_gib):
    device = MetaDevice(CARDS[90])
    ops = CudaOps(device, torch.bfloat16, 0.75)
    device.free_bytes = lambda: (80 - others_gib - 16) * GIB  # the others came while it loaded
    device.held_bytes = lambda: 16 * GIB
    device.transient_bytes = lambda work: work() or 3 * GIB
    budget = ops.kv_budget_bytes(0, profile_run=lambda: None, profile_kv_bytes=GIB)
    assert budget == kv_gib * GIB - SPARE_BYTES


@pytest.mark.parametrize("failing", ["linear", "empty_kv"])
def test_running_out_of_memory_is_reported_with_the_numbers(tiny, failing):
    def run_out(*_):
        raise torch.OutOfMemoryError("Tried to allocate 2.00 GiB.")

    ops = CudaOps(MetaDevice(CARDS[90]), torch.bfloat16, 0.5)
    setattr(ops, failing, run_out)
    with pytest.raises(SetupError, match=r"with 39\.50 GiB to use and 0\.1 MiB of weights.*allocate 2\.00 GiB"):
        load(EngineSettings(str(tiny)), ops=ops)
