"""The gated delta rule as its equations have it, a token at a time and in float64."""

import torch
import torch.nn.functional as F

from tokenyard.worker.ops.gated_delta import DeltaShape
from tokenyard.worker.ops.state import NO_SLOT
from tokenyard.worker.startup.self_check.delta_steps import random_delta

SHAPES = [DeltaShape(2, 4, 16, 16, 4), DeltaShape(1, 3, 24, 40, 2)]


class _Weights:
    def gated_delta(self, shape, weights):
        return weights


def expected(shape, step):
    """A `DeltaStep`'s results on the layer from `random_delta`, and its two tensors of states afterwards."""
    weights = random_delta(_Weights(), shape)
    before = [each.cpu().double() for each in step.state]
    after, results = [each.clone() for each in before], []
    rows = zip(step.qkvz.cpu().double(), step.ba.cpu().double(), step.targets, strict=True)
    for count, source in zip(step.counts, step.sources, strict=True):
        state, window = (torch.zeros_like(each[0]) if source == NO_SLOT else each[source] for each in before)
        for _ in range(count):
            qkvz, ba, target = next(rows)
            inputs = torch.cat([window, qkvz[None, : shape.channels]])
            q, k, v = F.silu((inputs * weights.conv).sum(0)).split([shape.key_width] * 2 + [shape.value_width])
            q, k = (x.view(shape.key_heads, -1).repeat_interleave(len(state) // shape.key_heads, 0) for x in (q, k))
            q, k = (x / (x.square().sum(1, keepdim=True) + 1e-6).sqrt() for x in (q, k))
            b, a = ba.chunk(2)
            state = state * (weights.decay_rates * F.softplus(a + weights.dt_bias)).exp()[:, None, None]
            error = v.view(len(state), -1) - torch.einsum("hvk,hk->hv", state, k)
            state, window = state + torch.einsum("h,hv,hk->hvk", b.sigmoid(), error, k), inputs[1:]
            out = torch.einsum("hvk,hk->hv", state, q) / shape.key_size**0.5
            normed = F.rms_norm(out, [shape.value_size], weights.norm.double(), weights.eps)
            results.append(normed.flatten() * F.silu(qkvz[shape.channels :]))
            if target != NO_SLOT:
                after[0][target], after[1][target] = state, window
    return torch.stack(results), *after


def assert_follows_the_equations(ops, delta, shape, step, tolerance=2e-5):
    """Also holds the step to writing no slot but its targets."""
    wanted = expected(shape, step)
    for result, reference in zip((step.run(ops, delta), *step.state), wanted, strict=True):
        torch.testing.assert_close(result.cpu().double(), reference, atol=tolerance, rtol=tolerance, equal_nan=True)


def assert_same_bits_as_in_decoding(ops, delta, step):
    alone, together = step.with_own_state(), step.run(ops, delta).split(step.counts.tolist())
    for chunk, last in enumerate(step.targets[step.counts.cumsum() - 1]):
        assert torch.equal(alone.run_alone(ops, delta, chunk), together[chunk])
        assert all(torch.equal(ours[last], theirs[last]) for ours, theirs in zip(alone.state, step.state, strict=True))
