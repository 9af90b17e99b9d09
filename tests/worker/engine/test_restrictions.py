"""Allowed tokens, bad words and thinking budgets, on a real model: alone, resumed, and with grammars and drafts."""

import re

import pytest
from llguidance import LLMatcher
from msgspec.structs import replace

from tests.worker.checkpoints import SPECIAL, ascii_tokenizer
from tests.worker.requests import random_prompt, request, tokens_of
from tokenyard.protocol.generation import FinishReason, Restrictions, Sampling, Stopping, ThinkingBudget
from tokenyard.worker.engine.restrictions import BUDGET_MARGIN_TOKENS, Restrictor

END = 2
TOKENIZER = ascii_tokenizer()


def ids(text):
    return TOKENIZER.encode(text).ids


def text_of(deltas):
    return TOKENIZER.decode(tokens_of(deltas))


def restricted(likely="", seed=0, length=30, pattern=None, written="", **restrictions):
    """A request whose model writes nothing but the `likely` characters, where it may, after what is `written`."""
    sampling = Sampling(seed=seed, temperature=2, logit_bias=dict.fromkeys(ids(likely), 100.0))
    return request(
        random_prompt(9, seed),
        sampling=sampling,
        stopping=Stopping(length, eos_tokens=frozenset([END])),
        restrictions=Restrictions(**restrictions),
        grammar=pattern and LLMatcher.grammar_from_regex(pattern),
        generated=ids(written),
    )


def budget(max_tokens, opening="", closing="</t>"):
    return ThinkingBudget(max_tokens, opening, [closing, "<call>"], ids(closing))


def test_only_allowed_tokens_are_sampled_however_likely_the_others(run):
    (deltas,) = run(restricted("xyz", allowed_tokens=ids("abc")))
    assert set(text_of(deltas)) == set("abc")


def test_a_bad_word_is_never_completed_and_its_parts_stay_free(run):
    words = ["ab", "ccc", "d"]
    free, held = (
        " ".join(map(text_of, run(*(restricted("abcd", seed, 60, bad_words=banned) for seed in range(6)))))
        for banned in ([], list(map(ids, words)))
    )
    assert all(word in free and word not in held for word in words)
    assert all(part in held for part in ("ba", "cc", "acb"))


def test_a_bad_word_does_not_begin_in_the_prompt(run):
    generate = restricted("b", length=1, bad_words=[[random_prompt(9)[-1], *ids("b")]])
    assert text_of(run(generate)[0]) == "b"


def test_restrictions_and_a_grammar_both_hold(run):
    generate = restricted(pattern="[a-f]{20}", allowed_tokens=[*ids("abxy"), END], bad_words=[ids("aa")])
    assert re.fullmatch("(?!.*aa)[ab]{20}", text_of(run(generate)[0]))


@pytest.mark.parametrize(
    "fields", [{"pattern": "ab", "bad_words": [ids("ab")]}, {"allowed_tokens": ids("a"), "bad_words": [ids("aa")]}]
)
def test_a_request_that_is_left_no_token_is_told_why_and_harms_no_other(run, fields):
    stuck, sound = run(restricted(**fields), restricted("x", length=5))
    assert (text_of(stuck), stuck[-1].finish, text_of(sound)) == ("a", FinishReason.ERROR, "xxxxx")
    assert "`bad_words` leave no token" in stuck[-1].fault


@pytest.mark.parametrize(
    ("written", "thinking", "rest"),
    [
        ("", budget(0), "</t>xxxxxxxx"),
        ("", budget(5), "xxxxx</t>xxx"),
        ("<t>", budget(5, "<t>"), "xx</t>xxx"),
        (" <t>", budget(2, "<t>"), "</t>xxxx"),
        ("", budget(5, "<t>"), "x" * 12),  # the answer has no reasoning
        ("x</t>", budget(7), "x" * 7),  # it ended in time
        ("<call>", budget(7), "x" * 6),
        ("xxx</", budget(5), "t>xxxxx"),  # it had begun to end
    ],
)
def test_reasoning_is_closed_once_and_only_if_it_outlasts_its_budget(run, written, thinking, rest):
    assert text_of(run(restricted("x", length=12, written=written, thinking=thinking))[0]) == rest


def test_a_closing_tag_that_is_a_special_token_is_seen_and_outranks_a_ban(run):
    generate = restricted("x", length=6, allowed_tokens=ids("x"), thinking=budget(2, closing=SPECIAL[1]))
    assert tokens_of(run(generate)[0]) == ids(f"xx{SPECIAL[1]}xxx")


def test_an_opening_tag_that_is_under_way_at_the_end_of_the_budget_is_still_seen():
    restrictor = Restrictor(Restrictions(thinking=budget(1, "<t>")), ids(" <"), 200, TOKENIZER.decode)
    assert restrictor.narrow(None) is None
    restrictor.generated += ids("t>")
    assert restrictor.narrow(None).nonzero()[0].tolist() == ids("<")


def test_a_budget_waits_until_the_grammar_can_close_and_then_the_grammar_goes_on(run):
    (deltas,) = run(restricted("x", pattern="(xy)*</t>ok", thinking=budget(3)))
    assert (text_of(deltas), deltas[-1].finish) == ("xyxy</t>ok", FinishReason.END_OF_SEQUENCE)


@pytest.mark.parametrize("settings", [{"lookahead": 1}, {"speculate": 400}], ids=str)
def test_a_budget_is_exact_though_the_sequence_drafts_before_its_end_and_after(run, long, settings):
    tokens = BUDGET_MARGIN_TOKENS + 60
    (deltas,) = run(
        restricted("x", length=tokens + 64, thinking=budget(tokens)), folder=long, max_model_len=512, **settings
    )
    assert text_of(deltas) == "x" * tokens + "</t>" + "x" * 60
    drafting = [delta.position for delta in deltas if len(delta.tokens) > 1]
    assert drafting[0] < tokens < drafting[-1]


def test_the_same_tokens_come_in_a_crowd_and_when_resumed_at_any_point(run):
    generate = restricted("abc", length=24, bad_words=[ids("ab"), ids("ccc")], thinking=budget(9))
    whole = tokens_of(run(generate)[0])
    resumed = [replace(generate, attempt=cut, generated=whole[:cut]) for cut in range(len(whole))]
    *rests, _ = run(*resumed, request(random_prompt(9), 50), lookahead=1, kv_cache_memory_bytes=6 * 8192)
    assert list(map(tokens_of, rests)) == [whole[cut:] for cut in range(len(whole))]


def test_a_budget_holds_over_ids_that_the_tokenizer_lacks(run):
    unknown = TOKENIZER.get_vocab_size() + 5
    (deltas,) = run(restricted(length=7, allowed_tokens=[unknown], thinking=budget(2)))
    assert tokens_of(deltas) == [unknown, unknown, *ids("</t>"), unknown]


@pytest.mark.anyio
async def test_a_worker_applies_restrictions_that_come_over_its_socket_with_no_grammar(start):
    probe = await start()
    deltas = await probe.generate(restricted(length=8, allowed_tokens=ids("x"), thinking=budget(2)))
    assert text_of(deltas) == "xx</t>xx"
