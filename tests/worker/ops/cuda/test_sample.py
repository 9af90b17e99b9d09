import numpy as np
import pytest
import torch

from tests.worker.ops import reference
from tokenyard.protocol.generation import NO_TOKEN
from tokenyard.worker.ops.cuda.sample import sample
from tokenyard.worker.ops.noise import GumbelNoise
from tokenyard.worker.ops.plain.sample import _mix, perturbed_logits, sample_by_gumbel_max

QWEN_VOCAB_SIZE = 151_936
ALL = 10**6


def with_noise(cuts, seed=0):
    """Settings for each row of cuts, as if they were one request's successive positions."""
    noise, positions = GumbelNoise(1), np.arange(len(cuts), dtype=np.int32)
    noise.seed(0, seed, 0)
    return torch.cat([torch.tensor(cuts).float(), torch.from_numpy(noise(0 * positions, positions))], dim=1)


@pytest.fixture
def sampled(device):
    def run(logits, settings):
        rows = logits.expand(len(settings), -1).contiguous()
        return sample(rows.to(device.place), settings.to(device.place)).tolist()

    return run


def luckiest(token, cuts):
    """Settings under whose noise the token beats every other by a wide margin, unless it is cut."""
    first, second = 12345, torch.arange(1 << 22)
    return torch.tensor([[*cuts, first, _mix(_mix(torch.tensor(token ^ first)) ^ second).argmin()]]).float()


def assert_cuts_as_the_reference_does(sampled, logits, cuts):
    """Gives the best noise to the last token that is kept, and to the first that is not."""
    expected = reference.distribution(logits, *cuts)
    order, kept = logits.argsort(descending=True), int((expected > 0).sum())
    for place in {min(kept, int((expected > 1e-4).sum())) - 1, min(kept, len(logits) - 1)}:
        token = int(order[place])
        settings = luckiest(token, cuts)
        [chosen] = sampled(logits, settings)
        assert [chosen] == sample_by_gumbel_max(logits[None], settings).tolist()
        if expected[token] > 1e-4 or not expected[token]:
            assert (chosen == token) == (place < kept)


CUTS = [(0.5, ALL, 1, 0), (1.5, 7, 1, 0), (1, ALL, 0.8, 0), (1, ALL, 1, 0.1), (2, 40, 0.7, 0.05), (1, ALL, 0, 0)]


@pytest.mark.parametrize("cuts", CUTS)
def test_samples_are_cut_as_the_reference_cuts_them(sampled, cuts):
    assert_cuts_as_the_reference_does(sampled, torch.randn(5000) * 2, cuts)


@pytest.mark.slow
@pytest.mark.parametrize("cuts", [*CUTS, (0.6, 20, 0.95, 0), (1, 9000, 0.99, 0)])
def test_samples_are_cut_as_the_reference_cuts_them_over_a_real_vocabulary(sampled, cuts):
    assert_cuts_as_the_reference_does(sampled, torch.randn(QWEN_VOCAB_SIZE) * 4, cuts)


def test_the_kernels_take_the_tokens_that_plain_torch_does(sampled, half):
    logits, settings = torch.randn(20, 1000).to(half), with_noise([(1, ALL, 1, 0)] * 20)
    assert sampled(logits, settings) == sample_by_gumbel_max(logits, settings).tolist()


@pytest.mark.parametrize("cuts", CUTS)
def test_gumbel_max_follows_the_cut_distribution(cuts):
    torch.manual_seed(0)
    logits, draws = torch.randn(60) * 2, 40_000
    tokens = sample_by_gumbel_max(logits.expand(draws, -1), with_noise([cuts] * draws))
    counts, expected = tokens.bincount(minlength=60), draws * reference.distribution(logits, *cuts)
    assert ((counts - expected).abs() <= 4.5 * expected.sqrt() + (expected > 0)).all()


def test_noise_is_unrelated_between_tokens_positions_and_seeds():
    cuts = [(1, ALL, 1, 0)] * 500
    noise, other = (perturbed_logits(torch.zeros(500, 500), with_noise(cuts, seed)) for seed in (1, 2))
    assert (noise.mean().item(), noise.var().item()) == pytest.approx((np.euler_gamma, np.pi**2 / 6), abs=0.02)
    for pair in [(noise[1:], noise[:-1]), (noise[:, 1:], noise[:, :-1]), (noise, other)]:
        assert torch.stack(pair).flatten(1).corrcoef()[0, 1].abs() < 0.01


def test_tokens_tied_at_a_cut_off_are_all_kept(sampled):
    logits, tied = torch.zeros(1000), [5, 50, 500, 999]
    logits[tied] = 3
    assert sampled(logits, torch.cat([luckiest(token, (1, 2, 1, 0)) for token in tied])) == tied


def test_a_banned_token_is_not_sampled_whatever_its_noise(sampled):
    logits = torch.randn(20_000)
    logits[:16_380] = logits[16_390:] = -torch.inf
    settings = [luckiest(token, (1, ALL, top_p, 0)) for token, top_p in [(16_379, 1), (16_390, 0.9)]]
    assert set(sampled(logits, torch.cat(settings))) <= set(range(16_380, 16_390))


def test_a_greedy_sample_takes_the_first_of_the_likeliest(sampled):
    logits = torch.randn(2, QWEN_VOCAB_SIZE)
    logits[0, -1] = logits[1, [8000, 8192 + 3, 8192 + 8000]] = 50
    assert sampled(logits, with_noise([(0, ALL, 1, 0)] * 2)) == [QWEN_VOCAB_SIZE - 1, 8000]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # numpy's, under the interpreter
@pytest.mark.parametrize("broken", [torch.nan, torch.inf])
def test_one_broken_logit_gives_no_token(sampled, broken):
    logits = torch.randn(3, 9000)
    logits[0, 0] = logits[1, 8999] = broken
    first, second, whole = sampled(logits, with_noise([(0, ALL, 1, 0), (1, ALL, 0.5, 0), (0, ALL, 1, 0)]))
    assert (first, second, whole) == (NO_TOKEN, NO_TOKEN, logits[2].argmax())


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_logits_that_are_all_ruled_out_still_give_a_token_of_the_vocabulary(sampled):
    tokens = sampled(torch.full([1000], -torch.inf), with_noise([(0, ALL, 1, 0), (1, ALL, 0.5, 0)]))
    assert all(0 <= token < 1000 for token in tokens)
