"""The parts that time one layer, at toy sizes under Triton's interpreter, with a clock that is known."""

from functools import partial

import pytest
import torch

pytest.importorskip("triton", reason="Triton is built for Linux only")

from tests.worker.ops.cuda.devices import HostDevice
from tokenyard.bench.gpu import kernels
from tokenyard.bench.gpu.kernels import KERNEL_PARTS, run_kernel_part
from tokenyard.bench.gpu.runs import Outcome
from tokenyard.worker.ops.gated_delta import DeltaShape
from tokenyard.worker.ops.latent import LatentShape
from tokenyard.worker.ops.lora import LoraShape

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="needs Triton's interpreter")

SHAPE = DeltaShape(1, 1, 16, 16, 4)
STATE_BYTES = 16 * 16 * 4 + 3 * 48 * 2
LATENT = LatentShape(2, 32, 16, 16, 16, interleaved=True)


class TakesTwoSeconds(HostDevice):
    def time_s(self, work):
        return 2.0


@pytest.fixture(autouse=True)
def in_this_process(monkeypatch):
    monkeypatch.setattr(kernels, "call_isolated", lambda function, _: function())
    monkeypatch.setattr(kernels, "measure_bandwidth", lambda _: 8 * STATE_BYTES)
    monkeypatch.setattr(kernels, "_TUNING_S", 0)


def toy(name, **sizes):
    part = KERNEL_PARTS[name]
    return part._replace(make_work=partial(part.make_work, **sizes))


def test_decode_is_charged_for_reading_and_writing_each_state(capsys):
    assert run_kernel_part(toy("delta-decode", shape=SHAPE, sequences=2), TakesTwoSeconds) == Outcome(True, False)
    first, second = capsys.readouterr().out.splitlines()
    assert "25.0% of the measured bandwidth (MISSES the bar: at least 50.0%" in first
    assert second == "  --reproducible  25.0% of the measured bandwidth"


def test_decode_is_charged_for_reading_each_latent(monkeypatch, capsys):
    monkeypatch.setattr(kernels, "measure_bandwidth", lambda _: 2 * 20 * (32 + 16) * 2)
    part = toy("latent-decode", shape=LATENT, sequences=2, context=20)
    assert run_kernel_part(part, TakesTwoSeconds) == Outcome(True, True)
    assert "50.0% of the measured bandwidth" in capsys.readouterr().out.splitlines()[1]


@pytest.mark.parametrize(
    ("name", "sizes"), [("delta-prefill", {"shape": SHAPE}), ("latent-prefill", {"shape": LATENT, "cached": 20})]
)
def test_prefill_has_a_rate_and_no_bar(capsys, name, sizes):
    assert run_kernel_part(toy(name, tokens=6, **sizes), TakesTwoSeconds) == Outcome(True, True)
    assert capsys.readouterr().out.splitlines()[0] == "  Tokenyard       3 tokens/s"


def test_adapters_are_timed_by_their_rows(capsys):
    assert run_kernel_part(toy("lora-decode", shape=LoraShape(32, (32,)), adapters=2, rows=6), TakesTwoSeconds).ran
    assert "3 tokens/s" in capsys.readouterr().out
