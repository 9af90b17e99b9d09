"""What `--quantize int8` changes, and what it leaves alone."""

import pytest
from tokenizers import Tokenizer

from tests.worker.checkpoints import make_checkpoint, make_encoder
from tests.worker.requests import logprobs_of, random_prompt, request, run_one, tokens_of
from tokenyard.bench.perplexity import passages, perplexity
from tokenyard.protocol.errors import SetupError
from tokenyard.protocol.generation import Sampling
from tokenyard.worker.settings import EngineSettings
from tokenyard.worker.startup.startup import start_engine


@pytest.mark.slow
def test_perplexity_stays_within_one_percent(smollm2, make_engine):
    prompts = [each.ids for each in Tokenizer.from_file(str(smollm2 / "tokenizer.json")).encode_batch(passages()[:5])]

    def measure(quantize):
        streams = make_engine(smollm2, quantize=quantize).run(request(each, 0, prompt_logprobs=0) for each in prompts)
        return perplexity([each.logprob for deltas in streams.values() for each in deltas[0].prompt.logprobs])

    exact, quantised = measure("none"), measure("int8")
    assert exact < 30
    assert quantised != exact and quantised == pytest.approx(exact, rel=0.01)


def test_a_request_gives_the_same_bits_alone_and_in_a_crowd(make_engine):
    def answer(crowd, **settings):
        seeded = request(random_prompt(60), 20, Sampling(seed=1), logprobs=3)
        deltas = run_one(make_engine(quantize="int8", **settings), seeded, crowd)
        return tokens_of(deltas), logprobs_of(deltas)

    crowd = [request(random_prompt(3 + each, each + 1), 2 + each) for each in range(24)]
    assert answer([]) == answer(crowd, max_num_batched_tokens=29) == answer([], max_num_batched_tokens=1)


def test_int8_workers_share_no_blocks_with_exact_ones(make_engine):
    assert make_engine(quantize="int8").card.identity != make_engine().card.identity


def test_the_transformers_path_refuses_int8(tmp_path, make_engine):
    with pytest.raises(SetupError, match="'gelu' takes the transformers path, which has no --quantize"):
        make_engine(make_checkpoint(tmp_path, "llama-gelu"), quantize="int8")


def test_an_embedder_refuses_int8(tmp_path):
    with pytest.raises(SetupError, match=r"--quantize is for models that generate text.* one to embed"):
        start_engine(EngineSettings(str(make_encoder(tmp_path)), quantize="int8"), rendezvous=None)
