"""Devices with planted faults. The self-check's child opens one by its name, which also swaps the faulty kernels in."""

import time

import triton
import triton.language as tl

from tests.worker.ops.cuda.devices import HostDevice
from tokenyard.worker.ops.cuda import attention, experts, linear, pointwise, router, torch_products
from tokenyard.worker.startup.self_check import operations


@triton.jit
def _does_not_compile(x):
    tl.store(x + tl.arange(0, 3), 0)


@triton.jit
def _reads_a_wild_address(x):
    tl.store(x, tl.load(x + (1 << 60)))


class _StaleGraphs(HostDevice):
    def replay(self, function, result):
        return result


def sound(kind=HostDevice):
    attention.FIXED_SPAN = operations.FIXED_SPAN = 128  # the interpreter takes a second for a thousand keys
    return kind()


def four_faults():
    act_and_mul = pointwise.act_and_mul
    pointwise.act_and_mul = lambda *arguments: act_and_mul(*arguments) * 1.01
    pointwise.qk_norm = lambda qkv, *_: _does_not_compile[(1,)](qkv)
    pointwise.fused_add_rms_norm = lambda x, *_: _reads_a_wild_address[(1,)](x)
    return sound(_StaleGraphs)


def rounding_by_batch():
    """Its results are well within rounding of the right ones, but they depend on the number of rows."""
    log_softmax = pointwise.log_softmax
    pointwise.log_softmax = lambda logits: log_softmax(logits) * (1 + len(logits) * 2**-22)
    return sound()


def _wrong(owner, name, change):
    """The arguments of a `setattr` that makes a method's result wrong."""
    method = getattr(owner, name)
    return owner, name, lambda *arguments: change(method(*arguments))


WRONG_PRODUCTS = {
    "quantized_linear": _wrong(linear.TiledLinear, "__call__", lambda y: 1.1 * y),
    "scaled_mm": _wrong(torch_products.ScaledLinear, "__call__", lambda y: 1.1 * y),
    "router": _wrong(router.CudaRouter, "__call__", lambda chosen: (chosen[0].flip(1), chosen[1])),
    "experts": _wrong(experts.CudaExperts, "__call__", lambda y: 1.1 * y),
}
"""By the check that should find each."""


class EndlessTiming(HostDevice):
    def time_s(self, work):
        time.sleep(3600)
