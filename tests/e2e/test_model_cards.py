"""A model card's `vllm serve` line, with only the command's name and the model changed."""

import shlex

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.deploy.flags.test_vllm_flags import CARDS, YARN
from tests.e2e.fleet import serving
from tests.worker.checkpoints import edit_config
from tests.worker.requests import random_prompt

pytestmark = pytest.mark.slow


def test_qwens_line_for_long_contexts_serves_the_model_with_yarn(splittable):
    edit_config(splittable, max_position_embeddings=40960)  # as in Qwen3-8B
    prompt = random_prompt(70)
    with serving(splittable, *shlex.split(CARDS["Qwen/Qwen3-8B"][0])) as server:
        assert [model.max_model_len for model in server.client.models.list()] == [131072]
        answer = server.client.completions.create(
            model=server.model, prompt=prompt, max_tokens=0, echo=True, logprobs=0
        )

    def reference(**overrides):
        with torch.no_grad():
            logits = AutoModelForCausalLM.from_pretrained(splittable, **overrides)(torch.tensor([prompt])).logits[0]
        return pytest.approx(logits.log_softmax(-1)[range(len(prompt) - 1), prompt[1:]].tolist(), abs=1e-3)

    logprobs = answer.choices[0].logprobs.token_logprobs[1:]
    assert logprobs == reference(rope_parameters=YARN | {"rope_theta": 10000.0})
    assert logprobs != reference()
