"""The CPU's router and experts, against the plain ones."""

import pytest
import torch

from tests.worker.ops.test_cpu_quantized import random_weight
from tokenyard.worker.ops.cpu import CpuOps
from tokenyard.worker.ops.experts import ExpertWeights, Routing
from tokenyard.worker.ops.plain.experts import PlainExperts, PlainRouter

CPU, EXPERTS, HIDDEN, WIDTH = torch.device("cpu"), 12, 96, 40

ROUTINGS = {
    "softmax": Routing(3, renormalize=False),
    "renormalised": Routing(4, renormalize=True, expert_scales=torch.linspace(1, 2, EXPERTS)),
    "all": Routing(EXPERTS, renormalize=True),
    "groups": Routing(3, True, "sigmoid", torch.linspace(-0.2, 0.2, EXPERTS), groups=4, top_groups=2),
}


@pytest.fixture
def ops():
    torch.manual_seed(0)
    return CpuOps(torch.float32)


def random_experts(kind):
    def expert():
        if kind == "mxfp4":
            weights = random_weight(kind, 2 * WIDTH, HIDDEN), random_weight(kind, HIDDEN, WIDTH)
        else:
            weights = torch.randn(2 * WIDTH, HIDDEN) / 4, torch.randn(HIDDEN, WIDTH) / 8
        return ExpertWeights(*weights, *([] if kind == "floats" else [torch.randn(2 * WIDTH), torch.randn(HIDDEN)]))

    return [expert() for _ in range(EXPERTS)]


def random_choices(rows):
    """The first expert takes almost every row, and the last almost none."""
    expert_ids = torch.multinomial(0.5 ** torch.arange(EXPERTS).expand(rows, -1), 3)
    return torch.randn(rows, HIDDEN), expert_ids.int(), torch.rand(rows, 3)


@pytest.mark.parametrize("routing", ROUTINGS.values(), ids=ROUTINGS)
def test_the_router_chooses_as_the_plain_one_does(ops, routing):
    x, weight, bias = torch.randn(50, HIDDEN), torch.randn(EXPERTS, HIDDEN) / 8, torch.randn(EXPERTS)
    torch.testing.assert_close(ops.router(weight, bias, routing)(x), PlainRouter(weight, bias, routing, CPU)(x))


def test_of_tied_experts_and_groups_the_first_are_chosen(ops):
    router = ops.router(torch.zeros(EXPERTS, HIDDEN), None, Routing(5, False, groups=4, top_groups=2))
    assert router(torch.randn(1, HIDDEN))[0].tolist() == [[0, 1, 2, 3, 4]]


@pytest.mark.parametrize("routing", ROUTINGS.values(), ids=ROUTINGS)
def test_a_row_of_nan_still_gets_distinct_experts_that_exist(ops, routing):
    expert_ids, _ = ops.router(torch.randn(EXPERTS, HIDDEN), None, routing)(torch.full((1, HIDDEN), torch.nan))
    assert len(set(expert_ids[0].tolist()) & set(range(EXPERTS))) == routing.top_k


@pytest.mark.parametrize("held", [range(EXPERTS), range(2, 6), range(11, 12)], ids=str)
@pytest.mark.parametrize(("kind", "activation"), [("floats", "silu"), ("biases", "gelu_tanh"), ("mxfp4", "swiglu_oai")])
def test_experts_match_the_plain_ones(ops, kind, activation, held):
    read = random_experts(kind).__getitem__
    experts, plain = ops.experts(held, read, activation), PlainExperts(held, read, activation, CPU, torch.float64)
    for rows in (1, 7, 250):
        x, expert_ids, weights = random_choices(rows)
        expected = plain(x.double(), expert_ids, weights)
        torch.testing.assert_close(experts(x, expert_ids, weights).double(), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("kind", ["biases", "mxfp4"])
def test_experts_give_a_row_the_same_bits_in_any_batch_and_on_any_threads(ops, kind):
    read, choices = random_experts(kind).__getitem__, random_choices(250)
    together = ops.experts(range(EXPERTS), read, "silu")(*choices)
    single_threaded = CpuOps(torch.float32, colocated_workers=1000).experts(range(EXPERTS), read, "silu")
    for rows in (1, 3, 13, 50):
        parts = zip(*(each.split(rows) for each in choices), strict=True)
        assert torch.equal(torch.cat([single_threaded(*part) for part in parts]), together)


@pytest.mark.parametrize("other", ["floats", "mxfp4"])
def test_experts_of_unlike_formats_are_refused(ops, other):
    unlike = [random_experts(kind)[0] for kind in ("biases", other)]
    with pytest.raises(ValueError, match="Matrix 1 has the shape, encoding and bias"):
        ops.experts(range(2), unlike.__getitem__, "silu")


@pytest.mark.parametrize("rows", [1, 6])
def test_a_graph_follows_the_routers_new_choices_in_one_stretch_of_kernels(ops, rows):
    router = ops.router(torch.randn(EXPERTS, HIDDEN), torch.randn(EXPERTS), ROUTINGS["groups"])
    experts, x = ops.experts(range(3, 9), random_experts("biases").__getitem__, "silu"), torch.randn(rows, HIDDEN)

    def two_layers():
        y = experts(x, *router(x))
        return experts(y, *router(y))

    replay = ops.capture(two_layers)
    for _ in range(10):
        x.normal_()
        assert torch.equal(replay(), two_layers())
    assert len(replay._calls) == 1
