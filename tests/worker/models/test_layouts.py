"""However a checkpoint's files lay out its tensors, a worker runs the model that transformers makes of them."""

import json
import multiprocessing
import shutil
import socket
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.worker.checkpoints import edit_config, edit_tensors, make_checkpoint, reference_logits, reference_model
from tests.worker.requests import random_prompt, request, run_one
from tokenyard.protocol.addresses import address_of
from tokenyard.protocol.errors import SetupError
from tokenyard.worker.machine import usable_cores
from tokenyard.worker.models.hf_config import read_hf_config
from tokenyard.worker.models.registry import unsupported_reason
from tokenyard.worker.settings import EngineSettings
from tokenyard.worker.startup.loading import load
from tokenyard.worker.startup.ranks import follow, lead

PROMPT = random_prompt(40)
EMBEDDING, HEAD, WHOLE = "model.embed_tokens.weight", "lm_head.weight", "model.safetensors"


@pytest.fixture(scope="module", params=["llama", "llama-gelu"], ids=["native", "transformers"])
def untied(request, tmp_path_factory):
    return make_checkpoint(tmp_path_factory.mktemp("untied"), request.param, tie_word_embeddings=False)


@pytest.fixture
def folder(untied, tmp_path):
    return shutil.copytree(untied, tmp_path / "model")


def start(folder, **settings):
    return load(EngineSettings(str(folder), colocated_workers=usable_cores(), **settings)).engine()


def logprobs(engine):
    [delta] = run_one(engine, request(PROMPT, 1, prompt_logprobs=1))
    return [each.logprob for each in delta.prompt.logprobs]


def assert_like_transformers(folder):
    ours = logprobs(start(folder))
    expected = reference_logits(reference_model(folder), PROMPT).log_softmax(1)[range(len(PROMPT) - 1), PROMPT[1:]]
    assert ours == pytest.approx(expected.tolist(), abs=2e-4)


def warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.name.startswith("tokenyard")]


def without(tensors, name):
    return {each: tensor for each, tensor in tensors.items() if each != name}


def test_a_stored_head_that_differs_from_the_embedding_is_used_with_a_warning(folder, caplog):
    edit_config(folder, tie_word_embeddings=True)
    assert_like_transformers(folder)
    [warning] = warnings(caplog)
    assert "tie_word_embeddings" in warning


def test_a_stored_head_is_quantised_too(tmp_path):
    expected = logprobs(start(make_checkpoint(tmp_path, tie_word_embeddings=False), quantize="int8"))
    edit_config(tmp_path, tie_word_embeddings=True)
    assert logprobs(start(tmp_path, quantize="int8")) == expected


def logprobs_as_leader(settings, rendezvous):
    return logprobs(lead(settings, rendezvous))


@pytest.mark.slow
def test_a_stored_head_is_divided_among_ranks_too(tmp_path):
    expected = logprobs(start(make_checkpoint(tmp_path, tie_word_embeddings=False)))
    edit_config(tmp_path, tie_word_embeddings=True)
    settings = EngineSettings(str(tmp_path), tensor_parallel=2, colocated_workers=2)
    context = multiprocessing.get_context("spawn")
    with socket.create_server(("127.0.0.1", 0)) as rendezvous, ProcessPoolExecutor(1, context) as leader:
        context.Process(target=follow, args=(settings, 1, address_of(rendezvous)), daemon=True).start()
        assert leader.submit(logprobs_as_leader, settings, rendezvous).result() == pytest.approx(expected, abs=2e-4)


@pytest.mark.parametrize(
    "change",
    [lambda tensors: without(tensors, EMBEDDING), lambda tensors: tensors | {HEAD: tensors[EMBEDDING].clone()}],
    ids=["as the head", "as both"],
)
def test_tied_weights_may_be_stored_under_either_name(folder, caplog, change):
    edit_config(folder, tie_word_embeddings=True)
    edit_tensors(folder, change)
    assert_like_transformers(folder)
    assert not warnings(caplog)


@pytest.mark.parametrize("rename", [lambda name: name.removeprefix("model."), lambda name: f"model.{name}"])
def test_names_may_lack_the_base_models_prefix_or_have_one_more(folder, caplog, rename):
    edit_tensors(folder, lambda tensors: {rename(name): tensor for name, tensor in tensors.items()})
    assert_like_transformers(folder)
    assert not warnings(caplog)


def test_a_tensor_under_two_names_is_refused(tmp_path):
    edit_tensors(make_checkpoint(tmp_path), lambda tensors: tensors | {"norm.weight": torch.ones(64)})
    with pytest.raises(SetupError, match=r"model\.norm\.weight and norm\.weight"):
        start(tmp_path)


def test_tensors_that_nothing_reads_are_named_but_a_stale_buffer_is_not(folder, caplog):
    bias, buffer = "model.layers.0.self_attn.q_proj.bias", "model.layers.0.self_attn.rotary_emb.inv_freq"
    edit_tensors(folder, lambda tensors: tensors | {bias: torch.ones(64), buffer: torch.ones(8)})
    assert_like_transformers(folder)
    [warning] = warnings(caplog)
    assert bias in warning and buffer not in warning


def test_the_last_shard_wins_whatever_the_index_says_and_the_other_copy_is_named(folder, caplog):
    tensors = load_file((folder / WHOLE).rename(folder / "a.safetensors"))
    save_file({HEAD: -tensors[HEAD], EMBEDDING: tensors[EMBEDDING]}, folder / "b.safetensors")
    places = dict.fromkeys(tensors, "a.safetensors") | {EMBEDDING: "b.safetensors"}
    (folder / f"{WHOLE}.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))
    assert_like_transformers(folder)
    [warning] = warnings(caplog)
    assert f"{HEAD} (a.safetensors)" in warning


def test_the_config_may_name_the_weights_file_and_the_other_is_named(folder, caplog):
    tensors = load_file(folder / WHOLE)
    save_file(tensors | {HEAD: -tensors[HEAD]}, folder / "tuned.safetensors")
    edit_config(folder, transformers_weights="tuned.safetensors")
    assert_like_transformers(folder)
    [warning] = warnings(caplog)
    assert f"Nothing reads {WHOLE}" in warning


@pytest.mark.parametrize("other", [torch.float32, torch.float16])
def test_no_tensor_of_a_mixed_precision_checkpoint_is_rounded(folder, other):
    edit_tensors(
        folder, lambda tensors: {n: t.to(other if "layers" in n else torch.bfloat16) for n, t in tensors.items()}
    )
    assert_like_transformers(folder)


def test_overwriting_or_emptying_the_weights_leaves_a_running_model_as_it_was(folder):
    engine, path = start(folder), folder / WHOLE
    expected = logprobs(engine)
    path.write_bytes(bytes(path.stat().st_size))
    assert logprobs(engine) == expected
    path.write_bytes(b"")
    assert logprobs(engine) == expected


def test_a_mistral_with_layer_types_has_a_window_only_where_they_say(tmp_path):
    edit_config(make_checkpoint(tmp_path, "mistral"), layer_types=["full_attention", "sliding_attention"])
    assert_like_transformers(tmp_path)


def test_settings_that_differ_by_layer_leave_the_native_path(tmp_path):
    edit_config(make_checkpoint(tmp_path), per_layer_config={"1": {"rms_norm_eps": 0.5}})
    assert unsupported_reason(read_hf_config(tmp_path)) == "a per_layer_config"


def test_a_config_that_asks_for_eager_attention_gets_it(tmp_path):
    make_checkpoint(tmp_path, "gemma")
    edit_config(tmp_path, attn_implementation="eager")
    assert read_hf_config(tmp_path)._attn_implementation == reference_model(tmp_path).config._attn_implementation
