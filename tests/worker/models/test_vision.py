"""Every family that takes images is held to transformers, and to the same bits however a request comes to be run."""

import multiprocessing
import socket
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import pytest
from msgspec import structs

from tests.adapters import store_adapter
from tests.frontend.images.pictures import noise, saved
from tests.matrix import matrix
from tests.worker.checkpoints import IMAGE_TOKEN, VOCAB_SIZE, edit_tensors, make_checkpoint, reference_model
from tests.worker.images import PROCESSORS, TALL, WIDE, asking, image_prompt, make_vision_checkpoint, reference_logprobs
from tests.worker.models.formats.writers import WRITERS, quantize_checkpoint, transformers_fp8
from tests.worker.models.test_layouts import warnings, without
from tests.worker.models.test_promises import assert_close
from tests.worker.peft_adapters import save_with_peft
from tests.worker.requests import answer, random_prompt, request, run_one, tokens_of
from tokenyard.protocol.addresses import address_of
from tokenyard.protocol.errors import SetupError
from tokenyard.protocol.generation import FinishReason, Sampling
from tokenyard.protocol.image_layouts import LAYOUTS
from tokenyard.worker.models.vision.registry import VISION_FAMILIES
from tokenyard.worker.settings import EngineSettings
from tokenyard.worker.startup.loading import load
from tokenyard.worker.startup.ranks import follow, lead
from tokenyard.worker.startup.startup import start_engine

SAMPLING = Sampling(seed=5, temperature=0.9, logit_bias={IMAGE_TOKEN: -100})


def settings_for(folder, **settings):
    return EngineSettings(str(folder), **{"kv_cache_memory_bytes": 4 << 20} | settings)


def two_images(variant, question=7):
    return image_prompt(variant, 21, WIDE, 5, TALL, question)


def assert_like_transformers(engine, folder, prompt, model=None):
    """Compares the likeliest tokens' logprobs at every position, of the prompt and of the answer."""
    deltas = run_one(engine, asking(prompt, 5, SAMPLING, logprobs=20, prompt_logprobs=20))
    ours = [*deltas[0].prompt.logprobs, *(logprobs for _, logprobs in answer(deltas))]
    expected = reference_logprobs(model or reference_model(folder), prompt, tokens_of(deltas)[:-1])
    tokens, found = expected.new_tensor([each.top for each in ours]).unbind(2)
    assert len(found) == len(expected) and (found - expected.gather(1, tokens.long())).abs().max() < 1e-3


def test_the_worker_and_the_frontend_know_the_same_families():
    assert VISION_FAMILIES.keys() == LAYOUTS.keys() == PROCESSORS.keys()


@pytest.mark.parametrize("variant", PROCESSORS)
def test_the_logits_are_those_of_transformers(tmp_path, caplog, variant):
    folder = make_vision_checkpoint(tmp_path, variant)
    assert_like_transformers(load(settings_for(folder)).engine(), folder, two_images(variant))
    assert not warnings(caplog)


class TestEachFamily:
    @pytest.fixture(scope="class", params=matrix(PROCESSORS, quick=["gemma3", "qwen3_5"]))
    @staticmethod
    def variant(request):
        return request.param

    @pytest.fixture(scope="class")
    @staticmethod
    def folder(variant, tmp_path_factory):
        return make_vision_checkpoint(tmp_path_factory.mktemp(variant), variant)

    @pytest.fixture(scope="class")
    @staticmethod
    def fresh(folder):
        return lambda **settings: load(settings_for(folder, **settings)).engine()

    @pytest.fixture(scope="class")
    @staticmethod
    def seeded(variant):
        return lambda prompt=None, **fields: asking(prompt or two_images(variant), 24, SAMPLING, logprobs=3, **fields)

    @pytest.fixture(scope="class")
    @staticmethod
    def alone(fresh, seeded):
        return answer(run_one(fresh(speculate=0), seeded()))

    def test_the_plain_kernels_give_the_logits_of_transformers(self, variant, folder, fresh):
        assert_like_transformers(fresh(kernels="torch", max_num_batched_tokens=20), folder, two_images(variant))

    @pytest.mark.parametrize("step_tokens", [7, 29])
    def test_the_same_bits_in_any_batch(self, variant, fresh, seeded, alone, step_tokens):
        crowd = [request(random_prompt(3 + 11 * each, each), 30, Sampling(seed=each)) for each in range(3)]
        crowd += [asking(image_prompt(variant, 2 + each, TALL, 3), 40) for each in range(2)]
        assert answer(run_one(fresh(max_num_batched_tokens=step_tokens), seeded(), crowd)) == alone

    def test_the_same_bits_from_a_prefix_that_ends_inside_an_image(self, variant, fresh, seeded):
        [image] = image_prompt(variant, TALL).images
        first, second = (image_prompt(variant, 130 - image.stop, TALL, [token] * 40) for token in (8, 9))
        run_one(engine := fresh(), seeded(first))
        deltas = run_one(engine, seeded(second))
        assert deltas[0].prompt.cached_tokens == 128
        assert answer(deltas) == answer(run_one(fresh(), seeded(second)))

    def test_the_same_bits_when_it_resumes_on_another_worker(self, fresh, seeded, alone):
        assert answer(run_one(fresh(), seeded(generated=[token for token, _ in alone[:13]]))) == alone[13:]

    def test_another_image_in_the_same_place_gives_another_answer(self, variant, fresh, seeded, alone):
        run_one(engine := fresh(), seeded())
        deltas = run_one(engine, seeded(image_prompt(variant, 21, saved(noise(70, 30, seed=9)), 5, TALL, 7)))
        assert deltas[0].prompt.cached_tokens <= 16 and answer(deltas)[0] != alone[0]

    def test_text_has_the_same_bits_without_the_tower(self, fresh, seeded):
        seeing, blind = fresh(), fresh(language_model_only=True)
        text = request(random_prompt(40), logprobs=2)
        assert answer(run_one(seeing, text, [seeded()])) == answer(run_one(blind, text))
        assert (seeing.card.takes_images, blind.card.takes_images) == (True, False)
        assert seeing.card.kv_key == blind.card.kv_key
        assert (seeing.validate(seeded()), blind.validate(seeded())) == (None, "This model takes no images.")


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return make_vision_checkpoint(tmp_path_factory.mktemp("qwen"), "qwen3_vl")


def test_an_image_of_several_pieces(qwen):
    prompt = image_prompt("qwen3_vl", 3, saved(noise(130, 100)), 3)  # 768 patches
    assert_like_transformers(load(settings_for(qwen)).engine(), qwen, prompt)


def test_the_published_layout_of_qwens_experts(tmp_path):
    folder = make_vision_checkpoint(tmp_path, "qwen3_vl_moe")
    expected = answer(run_one(load(settings_for(folder)).engine(), asked := asking(two_images("qwen3_vl"), logprobs=1)))
    edit_tensors(folder, with_experts_transposed)
    assert answer(run_one(load(settings_for(folder)).engine(), asked)) == expected


def test_the_published_layout_of_qwens_experts_in_fp8(tmp_path):
    """Its scales have their inputs first too. The same numbers with their outputs first give the expected bits."""
    plain = make_checkpoint(tmp_path / "plain", "qwen3_vl_moe")
    writer = partial(transformers_fp8, block=(32, 32))
    folder, twin = quantize_checkpoint(plain, tmp_path, writer, lambda name: ".experts." in name)
    expected = answer(run_one(load(settings_for(folder)).engine(), asked := request(random_prompt(9), logprobs=1)))
    assert_close(expected, answer(run_one(load(settings_for(twin)).engine(), asked)))
    edit_tensors(folder, with_experts_transposed)
    assert answer(run_one(load(settings_for(folder)).engine(), asked)) == expected


def with_experts_transposed(tensors):
    return {name: each.mT.contiguous() if ".experts." in name else each for name, each in tensors.items()}


def test_the_published_names_of_gemmas_tower(tmp_path):
    def renamed(name):
        return name.replace("vision_tower.vision_model.", "vision_tower.").replace("tower.", "tower.vision_model.")

    folder = make_vision_checkpoint(tmp_path, "gemma3")
    edit_tensors(folder, lambda tensors: {renamed(name): each for name, each in tensors.items()})
    assert_like_transformers(load(settings_for(folder)).engine(), folder, two_images("gemma3"))


def test_a_damaged_tower_is_refused_by_name_unless_it_is_left_out(tmp_path):
    folder = make_vision_checkpoint(tmp_path, "qwen3_vl")
    edit_tensors(folder, lambda tensors: without(tensors, "model.visual.merger.norm.bias"))
    with pytest.raises(SetupError, match=r"lack model\.visual\.merger\.norm\.bias.*--language-model-only"):
        load(settings_for(folder))
    assert not load(settings_for(folder, language_model_only=True)).engine().card.takes_images


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [({"image_token_id": VOCAB_SIZE}, "image token 211"), ({"vision_config": {"hidden_act": "relu"}}, "'relu'")],
)
def test_a_config_that_is_not_implemented_turns_images_off_by_name(qwen, caplog, overrides, cause):
    assert not load(settings_for(qwen, hf_overrides=overrides)).engine().card.takes_images
    assert cause in caplog.text


def spoiled(prompt, **changes):
    return structs.replace(prompt, images=(prompt.images[0], structs.replace(prompt.images[1], digest=b"x", **changes)))


@pytest.mark.parametrize(
    ("changes", "fault"), [({"data": TALL[:200]}, "cannot be decoded"), ({"columns": 7}, "does not have the tokens")]
)
def test_an_image_that_fails_ends_only_its_request(qwen, changes, fault):
    engine, sound = load(settings_for(qwen)).engine(), asking(two_images("qwen3_vl"))
    streams = engine.run([failing := asking(spoiled(sound.prompt, **changes)), sound])
    [error] = streams[failing.attempt]
    assert error.finish is FinishReason.ERROR and error.fault.startswith(f"Image 2 of the prompt {fault}")
    assert len(tokens_of(streams[sound.attempt])) == 8


def test_a_towers_pieces_come_to_the_work_that_is_charged(qwen):
    tower = load(settings_for(qwen)).image_encoder._tower
    [patches] = tower.preprocess(noise(130, 100))
    pieces = list(tower.encode(patches))
    assert sum(pieces) == tower.flops(192) and max(pieces) < sum(pieces) / 4


@pytest.mark.parametrize("drafter", ["ngram", "model"])
def test_drafts_change_no_bit(qwen, drafter):
    drafts = {"draft_folder": str(qwen)} if drafter == "model" else {}
    engine, plain = (
        load(settings_for(qwen, speculate=4, **drafts)).engine(),
        load(settings_for(qwen, speculate=0)).engine(),
    )
    cycle = Sampling(temperature=0, logit_bias=dict.fromkeys([7, 8], 100))
    asked = asking(two_images("qwen3_vl"), 40, cycle, logprobs=2)
    deltas = run_one(engine, asked)
    assert answer(deltas) == answer(run_one(plain, asked)) and len(deltas) < 40


def test_an_adapter_and_images_give_pefts_logits(qwen, tmp_path):
    model = save_with_peft(tmp_path / "adapter", reference_model(qwen))
    engine = load(settings_for(qwen, adapter_store=str(tmp_path / "store"))).engine()
    prompt = structs.replace(two_images("qwen3_vl"), adapter=store_adapter(tmp_path / "store", tmp_path / "adapter"))
    assert_like_transformers(engine, qwen, prompt, model)


def test_a_checkpoint_whose_tower_is_quantised_too(tmp_path):
    plain = make_vision_checkpoint(tmp_path / "plain", "gemma3")
    folder, twin = quantize_checkpoint(plain, tmp_path, WRITERS["compressed-tensors FP8_DYNAMIC"], is_linear)
    assert_like_transformers(load(settings_for(folder)).engine(), twin, two_images("gemma3"))


def is_linear(name):
    return name.endswith(("_proj.weight", "fc1.weight", "fc2.weight"))


def as_leader(settings, rendezvous, requests):
    return lead(settings, rendezvous).run(requests)


@pytest.mark.slow
def test_two_ranks_match_one_and_outlive_a_bad_image(qwen):
    sound = asking(two_images("qwen3_vl"), logprobs=1)
    failing = asking(spoiled(sound.prompt, data=b""))
    both = settings_for(qwen, tensor_parallel=2, colocated_workers=2, max_num_batched_tokens=40)
    spawn = multiprocessing.get_context("spawn")
    with socket.create_server(("127.0.0.1", 0)) as rendezvous, ProcessPoolExecutor(1, spawn) as second:
        following = second.submit(follow, both, 1, address_of(rendezvous))
        with ProcessPoolExecutor(1, spawn) as first:
            streams = first.submit(as_leader, both, rendezvous, [failing, sound]).result()
        following.result()
    assert streams[failing.attempt][0].fault
    assert_close(answer(streams[sound.attempt]), answer(run_one(load(settings_for(qwen)).engine(), sound)))


def test_the_simulated_engine_answers_by_the_image(qwen):
    engine = start_engine(EngineSettings(str(qwen), "simulated"), None)
    first, again, other = (image_prompt("qwen3_vl", saved(noise(32, 32, seed))) for seed in (0, 0, 1))
    first, again, other = (tokens_of(run_one(engine, asking(prompt))) for prompt in (first, again, other))
    assert engine.card.takes_images and first == again != other
    assert not start_engine(EngineSettings(str(qwen), "simulated", language_model_only=True), None).card.takes_images
