"""Each format gives the weights and the logits of its dequantised twin, whole or divided among ranks."""

import logging
from functools import partial

import pytest
import torch
from safetensors.torch import load_file

from tests.matrix import matrix
from tests.worker.checkpoints import edit_tensors, make_checkpoint, reference_logits, reference_model
from tests.worker.models.formats import writers
from tests.worker.models.formats.writers import ACT_ORDER_WRITERS, SIZES, WRITERS, quantize_checkpoint
from tests.worker.requests import logprobs_of, random_prompt, request, run_one, tokens_of
from tokenyard.protocol.generation import Sampling
from tokenyard.worker.models.checkpoint import Checkpoint
from tokenyard.worker.models.formats.matrix import StoredMatrix
from tokenyard.worker.models.partition import Partition, Projection
from tokenyard.worker.models.tensor_parallel import Split, TPGroup
from tokenyard.worker.ops.cpu.device import PlainCpuOps
from tokenyard.worker.ops.plain.linear import QuantizedLinear
from tokenyard.worker.settings import EngineSettings
from tokenyard.worker.startup.model_source import ModelSource

LAYER, HIDDEN, WIDTH = "model.layers.0.", *SIZES.values()
PROMPT = random_prompt(40)
QUICK = ["compressed-tensors W4A16_ASYM", "fp8 blocks", "awq", "gptq"]


def source_of(folder, **settings):
    return ModelSource.read(EngineSettings(str(folder), **settings), Checkpoint(folder))


def reader_of(folder, **settings):
    return source_of(folder, **settings).weights(PlainCpuOps(torch.float32))


def assert_reads_as_twin(quantized, twin, partition, prefix=LAYER):
    tensors, inputs = load_file(twin / "model.safetensors"), partition.inputs.held
    weight = torch.cat([tensors[f"{prefix}{name}.weight"][rows.held, inputs] for name, rows in partition.outputs])
    expected = weight.T
    if partition.bias:
        expected = expected + torch.cat(
            [tensors[f"{prefix}{name}.bias"][rows.held] for name, rows in partition.outputs]
        )
    linear = reader_of(quantized).linear(prefix, partition)
    torch.testing.assert_close(linear(torch.eye(weight.shape[1])), expected, rtol=0, atol=1e-6)
    return linear


def assert_logprobs_of_twin(engine, twin):
    found = [each.logprob for each in run_one(engine, request(PROMPT, 1, prompt_logprobs=0))[0].prompt.logprobs]
    expected = reference_logits(reference_model(twin), PROMPT[:-1]).log_softmax(1)[range(len(PROMPT) - 1), PROMPT[1:]]
    assert found == pytest.approx(expected.tolist(), abs=1e-3)


def down_projection(reader):
    return StoredMatrix(reader.checkpoint, f"{LAYER}mlp.down_proj.weight", Split.whole(HIDDEN), Split.whole(WIDTH))


def attention_inputs(tp):
    queries, keys = tp.split(4, 32), tp.split(2, 32)
    names = {"self_attn.q_proj": queries, "self_attn.k_proj": keys, "self_attn.v_proj": keys}
    return Partition([Projection(*each) for each in names.items()], Split.whole(HIDDEN), bias=True)


def mlp_inputs(tp):
    return Partition([Projection(f"mlp.{name}_proj", tp.split(WIDTH)) for name in ("gate", "up")], Split.whole(HIDDEN))


def mlp_output(tp):
    return Partition([Projection("mlp.down_proj", Split.whole(HIDDEN))], tp.split(WIDTH), bias=True)


@pytest.mark.parametrize("name", matrix(WRITERS, quick=QUICK))
def test_each_rank_reads_its_part_of_the_twin_even_from_the_middle_of_a_block(written, name):
    for tp in TPGroup(), TPGroup(0, 2), TPGroup(1, 2), TPGroup(1, 4), TPGroup(3, 4):
        for partition in attention_inputs, mlp_inputs, mlp_output:
            assert_reads_as_twin(*written(name), partition(tp))


@pytest.mark.parametrize("name", ACT_ORDER_WRITERS)
@pytest.mark.parametrize("ranks", [2, 4])
def test_ranks_divide_the_sorted_inputs_of_a_matrix_in_act_order(written, monkeypatch, name, ranks):
    def product(tp):
        partition = mlp_output(tp)._replace(bias=False)
        return reader.linear(LAYER, partition, tp)(inputs[:, partition.inputs.held])

    (quantized, twin), inputs = written(name), torch.eye(WIDTH)
    reader = reader_of(quantized)
    monkeypatch.setattr(TPGroup, "all_gather", lambda tp, x, dim: inputs)
    total = sum(product(TPGroup(rank, ranks)) for rank in range(ranks))
    assert torch.equal(total.T, load_file(twin / "model.safetensors")[f"{LAYER}mlp.down_proj.weight"])


@pytest.mark.parametrize("name", matrix(WRITERS | ACT_ORDER_WRITERS, quick=QUICK))
def test_any_outputs_can_be_stacked_as_from_a_fused_tensor(written, name):
    parts = [Projection("mlp.up_proj", Split(WIDTH, slice(*ends))) for ends in [(3, 141), (130, 135), (3, 141)]]
    assert_reads_as_twin(*written(name), Partition(parts, Split.whole(HIDDEN), bias=True))


@pytest.mark.parametrize("name", ["compressed-tensors FP8", "compressed-tensors FP8_BLOCK", "awq", "gptq act-order"])
def test_projections_with_scales_of_their_own_become_one_packed_matrix(written, name):
    linear = assert_reads_as_twin(*written(name), attention_inputs(TPGroup()))
    packed = getattr(linear, "linear", linear)
    assert isinstance(packed, QuantizedLinear)
    assert packed.weight.values.nbytes == 256 * HIDDEN // (1 if "FP8" in name else 2)


@pytest.mark.parametrize("name", WRITERS | ACT_ORDER_WRITERS)
def test_a_model_has_the_logprobs_of_its_twin_in_transformers_and_no_tensor_goes_unread(
    written, make_engine, caplog, name
):
    quantized, twin = written(name)
    caplog.clear()  # of the warnings of the library that wrote it
    assert_logprobs_of_twin(make_engine(quantized, kernels="torch"), twin)
    assert [each.message for each in caplog.records if each.levelno >= logging.WARNING] == []


@pytest.mark.parametrize("name", matrix(["compressed-tensors mixed", "gptq act-order"], quick=["gptq act-order"]))
def test_the_kernels_match_the_twin_and_give_the_same_bits_alone_and_in_a_crowd(written, make_engine, name):
    def answer(crowd, **settings):
        seeded = request(random_prompt(60), 20, Sampling(seed=1), logprobs=3)
        deltas = run_one(make_engine(quantized, **settings), seeded, crowd)
        return tokens_of(deltas), logprobs_of(deltas)

    quantized, twin = written(name)
    assert_logprobs_of_twin(make_engine(quantized), twin)
    crowd = [request(random_prompt(3 + each, each + 1), 2 + each) for each in range(24)]
    assert answer([]) == answer(crowd, max_num_batched_tokens=29) == answer([], max_num_batched_tokens=1)


@pytest.mark.parametrize("name", matrix(WRITERS | ACT_ORDER_WRITERS, quick=QUICK))
def test_a_matrix_is_read_from_an_outline_in_the_same_shapes(written, name):
    def shapes(reader):
        [(weight, order)] = reader.read([down_projection(reader)] * 2)
        return [(each.shape, each.dtype) if torch.is_tensor(each) else each for each in (*weight, order)]

    reader = reader_of(written(name)[0])
    assert shapes(reader._replace(checkpoint=reader.checkpoint.outline())) == shapes(reader)


@pytest.mark.parametrize("name", ["awq", "gptq act-order", "fp8 blocks"])
def test_a_quantised_matrix_can_be_had_in_floats_as_a_router_is(written, name):
    quantized, twin = written(name)
    matrix = down_projection(reader := reader_of(quantized))
    assert torch.equal(reader.read_floats(matrix), load_file(twin / "model.safetensors")[matrix.name])


@pytest.mark.parametrize("name", ["compressed-tensors FP8_BLOCK", "compressed-tensors W4A16_ASYM"])
def test_the_embedding_and_the_output_layer_may_be_quantised_and_are_padded_for_the_last_rank(
    plain, tmp_path, make_engine, name
):
    def is_vocabulary(name):
        return name in ("model.embed_tokens.weight", "lm_head.weight")

    quantized, twin = quantize_checkpoint(plain, tmp_path, WRITERS[name], is_vocabulary)
    assert_logprobs_of_twin(make_engine(quantized, kernels="torch"), twin)
    last_rank = Partition([Projection("lm_head", Split(211, slice(106, 212)))], Split.whole(HIDDEN))
    logits = reader_of(quantized).linear("", last_rank)(torch.eye(HIDDEN))
    assert torch.equal(logits.T[:-1], load_file(twin / "model.safetensors")["lm_head.weight"][106:])
    assert logits.shape[1] == 106 and not logits[:, -1].any()


@pytest.mark.parametrize("writer", [WRITERS["compressed-tensors FP8_BLOCK"], writers.awq, writers.gptq])
def test_the_last_group_of_inputs_may_be_partial(tmp_path, writer):
    source = make_checkpoint(tmp_path / "plain", "llama-biases", hidden_size=HIDDEN, intermediate_size=320)
    folders = quantize_checkpoint(source, tmp_path, writer)
    for tp in TPGroup(), TPGroup(1, 2):
        assert_reads_as_twin(*folders, Partition([Projection("mlp.down_proj", Split.whole(HIDDEN))], tp.split(320)))


def test_a_gptq_zero_point_of_zero_borrows_from_its_neighbour(plain, tmp_path):
    def with_positive_rows(matrices):
        return writers.gptq(
            {name: each.where(each[:, :1] < 0, each.abs()) for name, each in matrices.items()}, sym=False
        )

    assert_reads_as_twin(*quantize_checkpoint(plain, tmp_path, with_positive_rows), mlp_output(TPGroup()))


def test_odd_gptq_files_that_are_published_load_with_no_warning(tmp_path, make_engine, caplog):
    """Some have zeros for biases that the model lacks, and some name the older format for the newer's zero points."""

    def odd(matrices):
        stored, meant, config = writers.gptq(matrices, checkpoint_format="gptq_v2")
        biases = {
            name.removesuffix("weight") + "bias": torch.zeros(len(each)).half() for name, each in matrices.items()
        }
        return stored | biases, meant, config | {"checkpoint_format": "gptq"}

    quantized, twin = quantize_checkpoint(make_checkpoint(tmp_path / "plain", **SIZES), tmp_path, odd)
    assert_logprobs_of_twin(make_engine(quantized, kernels="torch"), twin)
    assert [each.message for each in caplog.records if each.levelno >= logging.WARNING] == []


def test_fp8_scales_may_be_stored_as_powers_of_two(plain, tmp_path):
    def powers_of_two(matrices):
        stored, meant, config = writers.transformers_fp8(matrices, (64, 64))
        for name in matrices:
            stored[f"{name}_scale_inv"] = stored[f"{name}_scale_inv"].to(torch.float8_e8m0fnu)
            meant[name] = stored[name].float() * stored[f"{name}_scale_inv"].float().kron(torch.ones(64, 64))
        return stored, meant, config | {"scale_fmt": "ue8m0"}

    assert_reads_as_twin(*quantize_checkpoint(plain, tmp_path, powers_of_two), mlp_inputs(TPGroup(1, 4)))


@pytest.mark.parametrize(
    ("name", "rounds_activations"),
    [("fp8 blocks", True), ("compressed-tensors FP8_DYNAMIC", True), ("compressed-tensors W8A8", False)],
)
def test_activations_may_be_rounded_to_fp8_only_if_the_checkpoint_was_made_for_it(written, name, rounds_activations):
    reader = reader_of(written(name)[0])
    [(weight, _)] = reader.read([down_projection(reader)])
    assert weight.fp8_activations == rounds_activations


def test_static_scales_are_skipped_with_a_notice(written, caplog):
    with caplog.at_level(logging.INFO):
        source_of(written("compressed-tensors FP8")[0])
    assert "14 static scales of activations or KV" in caplog.text


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_models_type_is_that_of_what_is_not_quantised_whatever_the_scales_are(tmp_path, dtype):
    source = make_checkpoint(tmp_path / "plain", dtype=dtype, **SIZES, vocab_size=4)
    writer = partial(writers.compressed_tensors, schemes=[writers.scheme("W4A16", group_size=32)])
    quantized, _ = quantize_checkpoint(source, tmp_path, writer)
    edit_tensors(quantized, lambda old: {name: old[name].float() if "scale" in name else old[name] for name in old})
    checkpoint = source_of(quantized).checkpoint
    assert checkpoint.dtype == checkpoint.exact_dtype(("weight",)) == dtype


@pytest.mark.parametrize("name", ["awq", "compressed-tensors W8A8", "fp8 blocks"])
def test_the_memory_check_counts_packed_bytes(written, name):
    quantized, _ = written(name)
    assert reader_of(quantized).nbytes == sum(
        each.nbytes for each in load_file(quantized / "model.safetensors").values()
    )
