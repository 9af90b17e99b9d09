"""With a draft model, a request gets the tokens and logprobs of plain decoding, and sooner where that can be."""

import json
import shutil
from types import SimpleNamespace

import pytest
import torch
from llguidance import LLMatcher

from tests.adapters import store_adapter
from tests.worker.checkpoints import VOCAB_SIZE, edit_tensors, make_checkpoint, make_encoder, reference_model
from tests.worker.images import WIDE, asking, image_prompt, make_vision_checkpoint
from tests.worker.peft_adapters import save_with_peft
from tests.worker.requests import GREEDY, answer, random_prompt, request, run_one, tokens_of
from tests.worker.runner.modelled_time import modelled_time
from tokenyard.protocol.errors import SetupError
from tokenyard.protocol.generation import Sampling, Stopping
from tokenyard.worker.engine.grammar import GrammarCompiler
from tokenyard.worker.ops.cpu import CpuOps
from tokenyard.worker.runner.draft_payoff import StepCost

PROMPT = random_prompt(40)
SAMPLINGS = [
    GREEDY,
    Sampling(seed=1, temperature=0.3, top_p=0.95),
    Sampling(seed=2, temperature=2, top_k=3, logit_bias={5: 3}),
    Sampling(temperature=0, presence_penalty=2, frequency_penalty=1, repetition_penalty=1.5),
]
TWO_TOKENS = Sampling(seed=1, temperature=4, logit_bias={5: 100, 6: 94})  # so that even another model guesses well


@pytest.fixture
def clock():
    with modelled_time() as clock:
        yield clock


def blurred(folder, copy):
    """A copy of a model with noise on its weights, which guesses right more often than not."""
    shutil.copytree(folder, copy, dirs_exist_ok=True)
    torch.manual_seed(0)
    edit_tensors(copy, lambda tensors: {name: each + 0.008 * torch.randn_like(each) for name, each in tensors.items()})
    return str(copy)


@pytest.fixture(scope="module")
def similar(tiny, tmp_path_factory):
    return blurred(tiny, tmp_path_factory.mktemp("similar"))


def without_ngrams(engine):
    engine._runner._proposer._ngrams._index = lambda req_index: SimpleNamespace(drafts=tuple)
    return engine


def rejections(clock, deltas):
    """How many drafts had a row and were not accepted."""
    return sum(chunk.num_samples for chunks in clock.served for chunk in chunks) - len(tokens_of(deltas))


def tokens_read(passes):
    return sum(chunk.end - chunk.start for chunks in passes for chunk in chunks)


@pytest.mark.parametrize("sampling", SAMPLINGS)
def test_tokens_and_logprobs_are_those_of_plain_decoding(make_engine, similar, clock, sampling):
    generate = request(PROMPT, 100, sampling, logprobs=2)
    fast = run_one(make_engine(draft_folder=similar), generate)
    assert len(fast) < 60 and rejections(clock, fast) > 0
    assert answer(fast) == answer(run_one(make_engine(speculate=0), generate))


@pytest.mark.parametrize("sampling", SAMPLINGS)
def test_a_model_that_drafts_for_itself_is_never_wrong(make_engine, tiny, clock, sampling):
    """So it has the right KV, random numbers and penalties at each guess."""
    engine = without_ngrams(make_engine(draft_folder=str(tiny)))
    deltas = run_one(engine, request(PROMPT, 100, sampling))
    assert len(deltas) < 40 and rejections(clock, deltas) == 0


@pytest.mark.parametrize("variant", ["llama", "gemma3_text", "qwen3_next", "deepseek_v3"])
def test_a_wrong_guess_leaves_no_trace_in_either_model(make_engine, tmp_path, clock, variant):
    """Each kind of cache takes a draft back. The drafts are what the draft model would choose if it were served."""
    folder = make_checkpoint(tmp_path / "served", variant)
    draft_folder = blurred(folder, tmp_path / "draft")
    engine, sampling = without_ngrams(make_engine(folder, draft_folder=draft_folder)), SAMPLINGS[3]
    deltas = run_one(engine, generate := request(PROMPT, 60, sampling, logprobs=1))
    drafting = [chunk for [chunk] in clock.served if chunk.num_samples > 1]
    assert len(drafting) > 5 and rejections(clock, deltas) > 0
    assert answer(deltas) == answer(run_one(make_engine(folder, speculate=0), generate))
    alone, generated = make_engine(draft_folder, speculate=0), tokens_of(deltas)
    for chunk in drafting:
        so_far = generated[: chunk.start + 1 - len(PROMPT)]
        resumed = request(PROMPT, len(so_far) + chunk.num_samples - 1, sampling, generated=so_far)
        assert tokens_of(run_one(alone, resumed)) == chunk.tokens[1:]


@pytest.mark.parametrize(
    "settings",
    [
        {"draft_quantize": "int8"},
        {"speculate": 1},
        {"speculate": 40},
        {"max_num_batched_tokens": 6},
        {"prefix_caching": False},
        {"kv_cache_memory_bytes": 9 * 8192},
    ],
    ids=str,
)
def test_a_crowd_gets_the_same_answers(make_engine, similar, clock, settings):
    crowd = [request(random_prompt(9, seed), 40 + 9 * seed, each, logprobs=1) for seed, each in enumerate(SAMPLINGS)]
    engine = make_engine(draft_folder=similar, **settings)
    clock.drafted.clear()
    plain, fast = make_engine(speculate=0).run(crowd), engine.run(crowd)
    assert [answer(fast[attempt]) for attempt in plain] == list(map(answer, plain.values()))
    assert clock.drafted and sum(map(len, fast.values())) < sum(map(len, plain.values()))
    assert bool(engine.scheduler.preemptions) == ("kv_cache_memory_bytes" in settings)
    (cache := engine._runner._proposer._cache).hold_only([])
    assert cache._pool.in_use == 0


@pytest.mark.parametrize("variant", ["llama", "qwen3_next"])
def test_it_drafts_between_steps_that_overlap_as_on_a_gpu(make_engine, tmp_path, clock, monkeypatch, variant):
    folder = make_checkpoint(tmp_path / "served", variant)
    crowd = [request(random_prompt(9, seed), 30 + 20 * seed, each, logprobs=1) for seed, each in enumerate(SAMPLINGS)]
    plain = make_engine(folder, speculate=0).run(crowd)
    monkeypatch.setattr(CpuOps, "lookahead", 1)
    fast = without_ngrams(make_engine(folder, draft_folder=blurred(folder, tmp_path / "draft"))).run(crowd)
    assert [answer(fast[attempt]) for attempt in plain] == list(map(answer, plain.values()))
    assert sum(map(len, plain.values())) - sum(map(len, fast.values())) > 15


def test_a_resumed_stream_is_drafted_for(make_engine, similar, clock):
    whole = answer(run_one(make_engine(speculate=0), request(PROMPT, 100, SAMPLINGS[1], logprobs=1)))
    resumed = request(PROMPT, 100, SAMPLINGS[1], logprobs=1, generated=[token for token, _ in whole[:40]])
    deltas = run_one(make_engine(draft_folder=similar), resumed)
    assert answer(deltas) == whole[40:] and len(deltas) < 40


def test_the_draft_model_reuses_prefixes_under_the_same_salt_only(make_engine, similar, clock):
    engine, first_read = make_engine(draft_folder=similar), []
    for salt in "a", "a", "b":
        clock.drafted.clear()
        run_one(engine, request(PROMPT, 30, SAMPLINGS[3], cache_salt=salt))
        first_read.append(clock.drafted[0][0].start)
    assert first_read == [0, 32, 0]


def test_it_drafts_for_an_adapter_that_it_does_not_have(make_engine, tiny, tmp_path, clock):
    save_with_peft(tmp_path / "adapter", reference_model(tiny))
    adapter = store_adapter(store := tmp_path / "store", tmp_path / "adapter")
    generate = request(PROMPT, 40, TWO_TOKENS, logprobs=1, adapter=adapter)
    deltas = run_one(without_ngrams(make_engine(draft_folder=str(tiny), adapter_store=str(store))), generate)
    plain = run_one(make_engine(speculate=0, adapter_store=str(store)), generate)
    assert len(deltas) < 30 and answer(deltas) == answer(plain)


def test_it_drafts_after_an_image_that_it_cannot_see(make_engine, tmp_path, clock):
    folder = make_vision_checkpoint(tmp_path, "qwen3_vl")
    generate = asking(image_prompt("qwen3_vl", 9, WIDE, 5), 40, TWO_TOKENS, logprobs=1)
    deltas = run_one(without_ngrams(make_engine(folder, draft_folder=str(folder))), generate)
    assert len(deltas) < 30 and answer(deltas) == answer(run_one(make_engine(folder, speculate=0), generate))


def test_it_drafts_under_a_grammar(make_engine, tiny, similar, clock):
    grammar, stopping = LLMatcher.grammar_from_regex("[ -~]{80}"), Stopping(99, eos_tokens=frozenset([2]))
    ascii_only = Sampling(temperature=0, presence_penalty=1, logit_bias=dict.fromkeys(range(105, VOCAB_SIZE), -99))
    held, streams = request(PROMPT, 0, ascii_only, stopping, grammar=grammar, logprobs=1), []
    for engine in make_engine(speculate=0), make_engine(draft_folder=similar):
        engine.add(held, GrammarCompiler(tiny, VOCAB_SIZE).compile(held))
        streams.append(engine.run([])[held.attempt])
    assert answer(streams[1]) == answer(streams[0]) and len(streams[1]) < 0.7 * len(streams[0])


@pytest.mark.parametrize("fields", [{"vocab_size": 150}, {"vocab_size": 300}, {"max_position_embeddings": 48}], ids=str)
def test_its_vocabulary_may_be_padded_otherwise_and_its_context_shorter(make_engine, tmp_path, clock, fields):
    generate = request(PROMPT, 30, Sampling(seed=1, repetition_penalty=1.2, logit_bias={210: 2}), logprobs=1)
    engine = make_engine(draft_folder=str(make_checkpoint(tmp_path, **fields)))
    clock.drafted.clear()
    assert answer(run_one(engine, generate)) == answer(run_one(make_engine(speculate=0), generate))
    assert clock.drafted and all(max(chunk.tokens[1:], default=0) < VOCAB_SIZE for [chunk] in clock.served)


def test_useless_drafts_take_under_3_percent_of_the_time_and_useful_ones_come_back(make_engine, tmp_path, clock):
    """The draft model differs in its output layer's first hundred rows alone, and a bias picks which rows matter."""
    served = make_checkpoint(tmp_path / "served", tie_word_embeddings=False, max_position_embeddings=512)
    draft = shutil.copytree(served, tmp_path / "draft")
    order = [*range(99, -1, -1), *range(100, VOCAB_SIZE)]
    edit_tensors(draft, lambda tensors: tensors | {"lm_head.weight": tensors["lm_head.weight"][order]})

    def time_s(engine, tokens):
        sampling = Sampling(temperature=0, frequency_penalty=0.5, logit_bias=dict.fromkeys(tokens, 100))
        started_s = clock.perf_counter()
        run_one(engine, request(PROMPT, 400, sampling))
        return clock.perf_counter() - started_s

    engine = make_engine(served, draft_folder=str(draft))
    plain_s = time_s(make_engine(served, speculate=0), range(100))
    assert time_s(engine, range(100)) + time_s(engine, range(100)) < 2 * 1.03 * plain_s
    assert time_s(engine, range(100, VOCAB_SIZE)) < plain_s / 2


def test_a_draft_model_that_is_right_but_slow_is_left_alone_until_it_is_quick(make_engine, tiny, clock):
    clock.pass_s = 0.15
    engine = make_engine(draft_folder=str(tiny))
    clock.drafted.clear()
    assert len(run_one(engine, request(PROMPT, 200, SAMPLINGS[3]))) > 190 and len(clock.drafted) < 8
    clock.pass_s = 0.005
    assert len(run_one(engine, request(PROMPT, 200, SAMPLINGS[3]))) > len(run_one(engine, request(PROMPT, 200))) < 60


def test_a_long_prompt_is_not_read_for_a_short_answer(make_engine, tmp_path, clock):
    folder = make_checkpoint(tmp_path, max_position_embeddings=2048)
    engine, prompt = make_engine(folder, draft_folder=str(folder)), random_prompt(1500)
    clock.drafted.clear()
    run_one(engine, request(prompt, 8, SAMPLINGS[3]))
    assert not clock.drafted
    assert len(run_one(engine, request(prompt, 100, SAMPLINGS[3]))) < 50
    assert tokens_read(clock.drafted) > 1500 and max(tokens_read([each]) for each in clock.drafted) == 512


def test_a_steps_cost_is_fitted_past_an_outlier():
    cost = StepCost()
    cost.add(1, 30.0)
    for rows in [1, 4, 2, 8] * 15:
        cost.add(rows, 0.1 + 0.002 * rows)
    assert (cost.fixed_s, cost.row_s) == pytest.approx((0.1, 0.002), rel=0.05)


def test_another_tokenizer_is_refused_by_name(make_engine, tiny, tmp_path):
    shutil.copytree(tiny, tmp_path, dirs_exist_ok=True)
    tokenizer = json.loads((path := tmp_path / "tokenizer.json").read_text())
    vocab = tokenizer["model"]["vocab"]
    vocab["a"], vocab["b"] = vocab["b"], vocab["a"]
    path.write_text(json.dumps(tokenizer))
    with pytest.raises(
        SetupError, match=rf"draft model cannot be used\. {tmp_path} has another tokenizer .* 'a' is 69"
    ):
        make_engine(draft_folder=str(tmp_path))


def test_models_that_cannot_draft_or_be_drafted_for_are_refused(make_engine, tiny, tmp_path):
    slow = make_checkpoint(tmp_path / "slow", hidden_act="gelu")
    with pytest.raises(SetupError, match="transformers path, which cannot draft"):
        make_engine(draft_folder=str(slow))
    with pytest.raises(SetupError, match="transformers path, which has no --draft-model"):
        make_engine(slow, draft_folder=str(tiny))
    with pytest.raises(SetupError, match=r"draft model cannot be used\. .* is a model to embed"):
        make_engine(draft_folder=str(make_encoder(tmp_path / "embedder")))
