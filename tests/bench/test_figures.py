import pytest

from tests.bench.server_double import event, llama_cpp_events, openai_events, text
from tokenyard.bench.figures import Figures, Timeline, medians, ratios, summarize
from tokenyard.bench.stream import Stream


def figures(**known):
    return Figures(**dict.fromkeys(Figures.__struct_fields__) | known)


def read(events, expected_tokens):
    """The timeline of a stream that was asked for at 0 s, and whose events come one a second."""
    stream = Stream(expected_tokens, sent_s=0)
    *payloads, _done = (line.removeprefix(b"data:") for line in events if line.startswith(b"data:"))
    for now_s, data in enumerate(payloads, start=1):
        stream.add(data, now_s)
    return stream.end(len(payloads) + 1)


def test_a_run_is_summarized_over_all_its_requests():
    first = Timeline(sent_s=10, arrivals_s=[11, 12, 14], ended_s=14, output_tokens=5, cached_tokens=16)
    second = Timeline(sent_s=12, arrivals_s=[15, 20], ended_s=20, output_tokens=15, cached_tokens=32)
    assert summarize([first, second]) == figures(
        output_tokens_per_s=2,
        first_token_p50_ms=2000,
        first_token_p99_ms=pytest.approx(2980),
        gap_p50_ms=2000,
        gap_p99_ms=pytest.approx(4940),
        cached_tokens=48,
    )


def test_an_answer_with_no_text_has_its_first_token_at_its_end_and_no_gaps():
    timeline = Timeline(sent_s=1, arrivals_s=[], ended_s=3, output_tokens=1, cached_tokens=None)
    assert summarize([timeline]) == figures(output_tokens_per_s=0.5, first_token_p50_ms=2000, first_token_p99_ms=2000)


def test_each_figure_has_its_own_median():
    runs = [figures(gap_p50_ms=1, gap_p99_ms=50), figures(gap_p50_ms=2, gap_p99_ms=10), figures(gap_p50_ms=90)]
    assert medians(runs) == figures(gap_p50_ms=2, gap_p99_ms=30)


def test_a_ratio_needs_both_figures_and_a_baseline_above_zero():
    ours = figures(output_tokens_per_s=30, gap_p50_ms=1, cached_tokens=5)
    theirs = figures(output_tokens_per_s=20, gap_p99_ms=1, cached_tokens=0)
    assert ratios(ours, theirs) == figures(output_tokens_per_s=1.5)


@pytest.mark.parametrize("events", [openai_events, llama_cpp_events])
def test_both_ways_to_end_a_stream_give_the_same_timeline(events):
    expected = Timeline(sent_s=0, arrivals_s=[1, 2, 3], ended_s=5, output_tokens=3, cached_tokens=7, text="aaa")
    assert read(events(3, cached_tokens=7), expected_tokens=3) == expected


def test_an_empty_event_is_not_a_first_token():
    assert read([text(""), *openai_events(2)], expected_tokens=2).first_token_s == 2


def test_tokens_are_counted_by_usage_however_few_events_carry_them():
    timeline = read([text("abc", "length"), event(usage={"completion_tokens": 3}), b"data: [DONE]"], expected_tokens=3)
    assert (timeline.output_tokens, timeline.cached_tokens) == (3, None)
