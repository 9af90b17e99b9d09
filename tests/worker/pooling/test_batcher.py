from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from tests.worker.requests import pooling_request
from tokenyard.protocol.generation import Tenant
from tokenyard.worker.pooling.batcher import PADDING_SHARE, Batcher

STEP_TOKENS = 128


def step(batcher):
    """Runs one batch, in which each input's output is its own tokens."""
    batch = batcher.plan()
    return batch, batcher.commit(batch, [bytes(entry.pooling_input.tokens) for entry in batch])


@given(st.lists(st.lists(st.integers(1, 200), min_size=1, max_size=12) | st.sampled_from(["step", "cancel"])))
def test_each_request_is_answered_once_and_in_its_own_order_from_batches_within_the_limits(script):
    batcher, unanswered = Batcher(5, STEP_TOKENS), {}

    def take_step():
        batch, deltas = step(batcher)
        lengths = [len(entry.pooling_input.tokens) for entry in batch]
        padded = len(lengths) * max(lengths, default=0)
        assert bool(batch) == bool(unanswered) and len(batch) <= 5
        assert padded <= STEP_TOKENS or len(batch) == 1
        assert padded - sum(lengths) <= PADDING_SHARE * STEP_TOKENS
        for delta in deltas:
            assert delta.outputs == b"".join(
                bytes(each.tokens) for each in unanswered.pop(delta.attempt).pooling_inputs
            )

    for action in script:
        if action == "step":
            take_step()
        elif action == "cancel":
            batcher.cancel(unanswered.popitem()[0] if unanswered else 0)
        else:
            batcher.add(request := pooling_request(*([place] * length for place, length in enumerate(action))))
            unanswered[request.attempt] = request
    while unanswered:
        take_step()
    assert (batcher.plan(), batcher.queued_tokens()) == ([], {})


def test_inputs_of_like_length_share_a_batch_whoever_sent_them():
    batcher = Batcher(64, STEP_TOKENS)
    for length in (10, 40, 11, 41, 9, 42):
        batcher.add(pooling_request([1] * length))
    assert [sorted(len(entry.pooling_input.tokens) for entry in step(batcher)[0]) for _ in range(2)] == [
        [9, 10, 11],
        [40, 41, 42],
    ]


def test_where_padding_is_skipped_the_nearest_lengths_fill_the_batch():
    batcher = Batcher(64, STEP_TOKENS, skips_padding=True)
    for length in (10, 60, 30, 3, 20):
        batcher.add(pooling_request([1] * length))
    assert sorted(len(entry.pooling_input.tokens) for entry in step(batcher)[0]) == [3, 10, 20, 30]


def test_a_query_does_not_wait_for_a_corpus_and_queries_do_not_starve_one():
    batcher, answered = Batcher(64, STEP_TOKENS), []
    batcher.add(corpus := pooling_request(*[[1] * 100] * 10))
    for _ in range(10):
        batcher.add(query := pooling_request([1, 2, 3]))
        answered += [delta.attempt for _ in range(2) for delta in step(batcher)[1]]
        assert query.attempt in answered
    assert corpus.attempt in answered


def test_tenants_share_the_batches_by_weight_and_a_better_priority_goes_first():
    batcher, served = Batcher(64, STEP_TOKENS), Counter()
    corpora = [replace(pooling_request(*[[1] * 32] * 1000), tenant=Tenant(str(weight), weight)) for weight in (1, 3)]
    for each in corpora:
        batcher.add(each)
    for _ in range(30):  # in which they use up their head starts
        step(batcher)
    for _ in range(100):
        served.update(entry.attempt for entry in step(batcher)[0])
    assert [served[each.attempt] for each in corpora] == pytest.approx([100, 300], abs=4)
    batcher.add(urgent := replace(pooling_request([1] * 100), priority=-1))
    batcher.add(query := replace(pooling_request([1] * 100), tenant=Tenant("new", 1)))
    assert [[delta.attempt for delta in step(batcher)[1]] for _ in range(2)] == [[urgent.attempt], [query.attempt]]
