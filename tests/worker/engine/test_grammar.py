import re

import pytest
import tokenizers
from llguidance import LLMatcher
from msgspec.structs import replace

from tests.worker.checkpoints import VOCAB_SIZE, ascii_tokenizer
from tests.worker.requests import random_prompt, request, tokens_of
from tokenyard.protocol.generation import FinishReason, Sampling, Stopping
from tokenyard.worker.engine.grammar import GrammarCompiler, GrammarError
from tokenyard.worker.runner.model_runner import ModelRunner

PATTERN = r"[a-f]{3,12}-[0-9]{2,9}( !)?"
END = 2


def constrained(seed=0, pattern=PATTERN, min_tokens=0, **fields):
    sampling = Sampling(seed=seed, temperature=1.5, top_k=50, top_p=0.95, repetition_penalty=1.2, logit_bias={0: 50.0})
    stopping = Stopping(40, min_tokens, eos_tokens=frozenset([END]))
    grammar = LLMatcher.grammar_from_regex(pattern)
    return request(random_prompt(20, seed), sampling=sampling, stopping=stopping, grammar=grammar, **fields)


def text_of(deltas):
    *tokens, last = tokens_of(deltas)
    assert (last, deltas[-1].finish) == (END, FinishReason.END_OF_SEQUENCE)
    return ascii_tokenizer().decode(tokens, skip_special_tokens=False)


def test_every_sampled_answer_matches_its_pattern(run):
    texts = list(map(text_of, run(*map(constrained, range(40)))))
    assert all(re.fullmatch(PATTERN, text) for text in texts)
    assert len(set(texts)) == 40


@pytest.mark.parametrize(
    "settings", [{"lookahead": 1}, {"kv_cache_memory_bytes": 6 * 8192}], ids=["overlap", "preempt"]
)
def test_a_crowd_changes_neither_constrained_answers_nor_free_ones(run, settings):
    requests = [request(random_prompt(9), 50), *map(constrained, range(3))]
    alone = [tokens_of(run(each)[0]) for each in requests]
    assert list(map(tokens_of, run(*requests, **settings))) == alone


def test_a_forward_pass_is_launched_before_the_wait_for_the_token_that_its_mask_needs(run, monkeypatch):
    events, forward, sample = [], ModelRunner.forward, ModelRunner.sample

    def noting_waits(runner, bitmasks):
        wait = sample(runner, bitmasks)
        return lambda: events.append("wait") or wait()

    monkeypatch.setattr(ModelRunner, "forward", lambda *arguments: events.append("forward") or forward(*arguments))
    monkeypatch.setattr(ModelRunner, "sample", noting_waits)
    _, held = run(request(random_prompt(9), 12), constrained(pattern="a{9}"), lookahead=1)
    assert text_of(held) == "a" * 9
    assert events == ["forward", *["forward", "wait"] * 11, "wait"]


def test_a_resumed_answer_takes_the_grammar_up_where_it_was(run):
    whole = tokens_of(run(constrained())[0])
    rests = run(*(constrained(generated=whole[:cut]) for cut in range(len(whole))))
    assert list(map(tokens_of, rests)) == [whole[cut:] for cut in range(len(whole))]


def test_min_tokens_holds_as_far_as_the_grammar_allows(run):
    assert text_of(run(constrained(pattern="a{1,9}", min_tokens=30))[0]) == "a" * 9


def test_a_dead_end_fails_its_own_request_only(run):
    stuck, sound = run(constrained(pattern="abé"), constrained())  # this vocabulary cannot spell it
    assert stuck[-1].finish is FinishReason.ERROR
    assert "no token can continue" in stuck[-1].fault
    assert re.fullmatch(PATTERN, text_of(sound))


@pytest.mark.parametrize("settings", [{}, {"lookahead": 1}, {"speculate": 3}], ids=["plain", "overlap", "drafts"])
def test_past_a_dead_end_an_answer_goes_on_under_looser_grammars_and_resumes_alike(run, caplog, settings):
    def loose(**fields):
        return constrained(pattern="abé", looser_grammars=[LLMatcher.grammar_from_regex("ab[0-9]{3}é"), None], **fields)

    (deltas,) = run(loose(), **settings)
    whole = tokens_of(deltas)
    assert re.fullmatch("ab[0-9]{3}", ascii_tokenizer().decode(whole[:5])) and len(whole) > 5
    assert deltas[-1].finish is not FinishReason.ERROR
    assert re.findall(r"after (\d) tokens. The answer goes on (\w+)", caplog.text) == [("2", "under"), ("5", "with")]
    rests = run(*(loose(generated=whole[:cut]) for cut in range(7)), **settings)
    assert list(map(tokens_of, rests)) == [whole[cut:] for cut in range(7)]


def test_an_answer_fails_if_its_loosest_grammar_does(run):
    (deltas,) = run(constrained(pattern="abé", looser_grammars=[LLMatcher.grammar_from_regex("ab?é")]))
    assert "no token can continue" in deltas[-1].fault


def test_generated_tokens_that_break_the_grammar_are_refused(run):
    with pytest.raises(GrammarError, match="cannot be used"):
        run(constrained(generated=[4]))


def test_a_grammar_that_proves_too_costly_says_why_without_the_parsers_state(run):
    options = " ".join(f'"k{number};"?' for number in range(2500))
    (deltas,) = run(replace(constrained(), grammar=f'start: /[ab]/ /[cd]/ rest\nrest: {options} "."'))
    assert re.fullmatch(r"The grammar or schema cannot be used: .*Current row has \d+ items.*", deltas[-1].fault)


def test_a_tokenizer_with_a_metaspace_decoder_follows_a_grammar(tmp_path):
    tokenizer = tokenizers.SentencePieceBPETokenizer()
    tokenizer.train_from_iterator(["high tide"] * 2, special_tokens=["<unk>", "<s>", "</s>"], show_progress=False)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    grammar = GrammarCompiler(tmp_path, VOCAB_SIZE).compile(constrained(pattern=" high tide"))
    assert [grammar.accept_token(token) for token in [*tokenizer.encode("high tide").ids, END]] == [True] * 3


def test_a_tokenizer_that_llguidance_cannot_read_costs_only_the_requests_with_a_grammar(tmp_path):
    tokenizer = ascii_tokenizer()
    tokenizer.decoder = tokenizers.decoders.WordPiece()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    grammar_compiler = GrammarCompiler(tmp_path, VOCAB_SIZE)
    with pytest.raises(GrammarError, match="tokenizer cannot be used with grammars"):
        grammar_compiler.compile(constrained())


def test_the_choices_of_a_request_compile_a_large_grammar_once_and_follow_it_apart(tmp_path, monkeypatch):
    compiled, tokenizer = [], ascii_tokenizer()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    compiler = GrammarCompiler(tmp_path, VOCAB_SIZE)
    first = constrained(pattern="|".join(f"n{number}" for number in range(2000)))
    monkeypatch.setattr(
        "tokenyard.worker.engine.grammar.LLMatcher",
        lambda *args, **options: compiled.append(1) or LLMatcher(*args, **options),
    )
    choices = [compiler.compile(replace(first, attempt=attempt)) for attempt in range(3)]
    assert len(compiled) == 1
    for choice, text in zip(choices, ["n7", "n1999", "n2000"], strict=True):
        assert all(map(choice.accept_token, [*tokenizer.encode(text).ids, END])) == (text != "n2000")
