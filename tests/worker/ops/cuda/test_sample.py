import pytest
import torch

from tests.worker.ops import reference
from tokenyard.worker.ops.cuda.sample import sample

QWEN_VOCAB_SIZE = 151_936
ALL = 10**6


@pytest.fixture
def sampled(device):
    def run(logits, settings):
        rows = logits.expand(len(settings), -1).contiguous()
        return sample(rows.to(device.place), torch.tensor(settings).float().to(device.place)).tolist()

    return run


def assert_follows_the_cut_distribution(sampled, logits, settings):
    """Aims just inside both ends of the least likely token's interval. One token more or less would shift it."""
    expected = reference.distribution(logits, *settings)
    token = expected.where(expected > 1e-4, 2).argmin().item()
    start, width = expected[:token].sum().item(), expected[token].item()
    assert sampled(logits, [[*settings, start + share * width] for share in (0.05, 0.95)]) == [token, token]


CUTS = [(0.5, ALL, 1, 0), (1.5, 7, 1, 0), (1, ALL, 0.8, 0), (1, ALL, 1, 0.1), (2, 40, 0.7, 0.05), (1, ALL, 0, 0)]


@pytest.mark.parametrize("settings", CUTS)
def test_samples_follow_the_cut_distribution(sampled, settings):
    assert_follows_the_cut_distribution(sampled, torch.randn(1000) * 2, settings)


@pytest.mark.slow
@pytest.mark.parametrize("settings", [*CUTS, (0.6, 20, 0.95, 0), (1, 9000, 0.99, 0)])
def test_samples_follow_the_cut_distribution_over_a_real_vocabulary(sampled, settings):
    assert_follows_the_cut_distribution(sampled, torch.randn(QWEN_VOCAB_SIZE) * 4, settings)


def test_tokens_tied_at_a_cut_off_are_all_kept(sampled):
    logits = torch.zeros(1000)
    logits[[5, 50, 500, 999]] = 3
    assert sampled(logits, [[1, 2, 1, 0, 0.3], [1, 2, 1, 0, 0.9]]) == [50, 999]


def test_a_banned_token_is_not_sampled_at_either_end_of_the_range(sampled):
    logits = torch.randn(QWEN_VOCAB_SIZE)
    logits[:16_380] = logits[16_390:] = -torch.inf
    assert sampled(logits, [[1, ALL, 1, 0, 0], [1, ALL, 1, 0, 1 - 2**-24]]) == [16_380, 16_389]


def test_a_greedy_sample_takes_the_first_of_the_likeliest(sampled):
    logits = torch.randn(2, QWEN_VOCAB_SIZE)
    logits[0, -1] = logits[1, [8000, 8192 + 3, 8192 + 8000]] = 50
    assert sampled(logits, [[0, ALL, 1, 0, 0.9]] * 2) == [QWEN_VOCAB_SIZE - 1, 8000]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # numpy's, under the interpreter
@pytest.mark.parametrize("broken", [torch.nan, torch.inf, -torch.inf])
def test_broken_logits_still_give_a_token_of_the_vocabulary(sampled, broken):
    tokens = sampled(torch.full([1000], broken), [[0, ALL, 1, 0, 0], [1, ALL, 0.5, 0, 0.5]])
    assert all(0 <= token < 1000 for token in tokens)
