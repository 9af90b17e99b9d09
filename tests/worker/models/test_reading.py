"""A checkpoint gives what safetensors would, from files that it opens once, and reads ahead only what will be used."""

import gc
import json
import os
import shutil
import threading

import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from tests.waiting import wait_until
from tests.worker.checkpoints import make_checkpoint
from tokenyard.protocol.errors import SetupError
from tokenyard.worker.models import tensor_reader, weight_reader
from tokenyard.worker.models.checkpoint import Checkpoint, Selection
from tokenyard.worker.models.partition import Partition, Projection
from tokenyard.worker.models.tensor_parallel import Split, TPGroup
from tokenyard.worker.models.weight_file import WeightFile
from tokenyard.worker.ops.cpu import CpuOps
from tokenyard.worker.ops.cpu.device import PlainCpuOps
from tokenyard.worker.settings import EngineSettings
from tokenyard.worker.startup.loading import load
from tokenyard.worker.startup.model_source import ModelSource

SHAPES = [(), (7,), (0, 4), (33, 70), (5, 6, 3)]
UP, UP_SHAPE = "model.layers.{}.mlp.up_proj.weight", (90, 64)
SLICES = st.builds(slice, st.none() | st.integers(0, 40), st.none() | st.integers(0, 80))


@pytest.fixture(scope="module")
def assorted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("assorted")
    dtypes = torch.bfloat16, torch.float16, torch.float32
    tensors = {f"{dtype} {shape}": torch.randn(shape).to(dtype) for dtype in dtypes for shape in SHAPES}
    save_file(tensors | {"ids": torch.arange(3)}, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text("{}")
    return Checkpoint(folder), tensors


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    return make_checkpoint(tmp_path_factory.mktemp("deep"), num_hidden_layers=4, max_shard_size="200KB")


@pytest.fixture
def copied(monkeypatch):
    """The size of each piece that is copied out of a file from now on."""
    sizes, copy_rows = [], WeightFile.copy_rows

    def copy_and_note(file, target, *place):
        copy_rows(file, target, *place)
        sizes.append(target.nbytes)

    monkeypatch.setattr(WeightFile, "copy_rows", copy_and_note)
    return sizes


@given(rows=SLICES, columns=SLICES, piece_bytes=st.sampled_from([1, 500, 1 << 20]))
def test_any_rows_and_columns_are_those_of_the_saved_tensor(assorted, rows, columns, piece_bytes):
    checkpoint, tensors = assorted
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tensor_reader, "PIECE_BYTES", piece_bytes)
        for name, tensor in tensors.items():
            part = checkpoint.read(name, tensor.shape, rows, columns)
            torch.testing.assert_close(part, tensor[(rows, columns)[: tensor.dim()]], rtol=0, atol=0)


@pytest.mark.parametrize("second", [torch.bfloat16, torch.float16])
def test_tensors_are_stacked_in_order_and_in_a_type_that_holds_them_all(assorted, second):
    checkpoint, tensors = assorted
    held = [(torch.bfloat16, slice(20, 99)), (second, slice(1, 4))]
    selections = [Selection(f"{dtype} (33, 70)", (33, 70), rows, slice(5, 9)) for dtype, rows in held]
    expected = torch.cat([tensors[each.name][each.rows, each.columns] for each in selections])
    torch.testing.assert_close(checkpoint.read_stacked(selections), expected, rtol=0, atol=0)


def test_the_next_layer_is_read_before_it_is_asked_for_and_only_once(deep, copied):
    checkpoint, size = Checkpoint(deep), 90 * 64 * 4
    checkpoint.read(UP.format(0), UP_SHAPE)
    wait_until(lambda: len(copied) == 2)
    stored = {name: tensor for path in deep.glob("*.safetensors") for name, tensor in load_file(path).items()}
    for layer in (1, 2, 3):
        assert torch.equal(checkpoint.read(UP.format(layer), UP_SHAPE), stored[UP.format(layer)])
    assert copied == [size] * 4


def test_what_is_read_ahead_stays_within_its_bound(deep, copied, monkeypatch):
    monkeypatch.setattr(tensor_reader, "THREADS", 1)  # so that pieces are copied in order
    monkeypatch.setattr(tensor_reader, "AHEAD_BYTES", 90 * 64 * 4)
    checkpoint = Checkpoint(deep)
    for name in UP.format(0), UP.format(0).replace("up", "gate"):
        checkpoint.read(name, UP_SHAPE)
    checkpoint.read("model.norm.weight", (64,))
    assert copied == [90 * 64 * 4] * 3 + [64 * 4]


def test_a_rank_opens_each_file_once_copies_only_its_part_and_keeps_nothing(deep, copied, monkeypatch):
    opened, threads, real_open = [], set(threading.enumerate()), os.open
    monkeypatch.setattr(os, "open", lambda path, *a, **k: (opened.append(path), real_open(path, *a, **k))[1])
    monkeypatch.setattr(TPGroup, "all_reduce", lambda self, x: x)
    monkeypatch.setattr(TPGroup, "all_gather", lambda self, x, dim: x)
    loaded = load(EngineSettings(str(deep)), TPGroup(1, 2))
    files = sorted(deep.glob("*.safetensors"))
    assert len(files) > 2 and [path for path in opened if path in files] == files
    assert 0.5 < sum(copied) / (4 * Checkpoint(deep).parameters) < 0.51
    gc.collect()
    wait_until(lambda: not any(each.name.startswith("weights") for each in set(threading.enumerate()) - threads))
    process = psutil.Process()
    assert {each.path for each in process.open_files() + process.memory_maps()}.isdisjoint(map(str, files))
    assert loaded.card.identity


@pytest.mark.parametrize("settings", [{}, {"quantize": "int8"}, {"kernels": "torch"}])
def test_a_large_matrix_is_read_in_slabs_once_and_gives_the_same_product(tmp_path, copied, monkeypatch, settings):
    def products():
        source = ModelSource.read(EngineSettings(str(tmp_path), **settings), Checkpoint(tmp_path))
        last_rank = Partition([Projection("lm_head", Split(19_999, slice(10_000, 20_000)))], Split.whole(64))
        ops = (PlainCpuOps if "kernels" in settings else CpuOps)(torch.float32)
        return source.weights(ops).linear("", last_rank)(torch.eye(64))

    make_checkpoint(tmp_path, vocab_size=19_999, num_hidden_layers=1, tie_word_embeddings=False)
    whole = products()
    copied.clear()
    monkeypatch.setattr(weight_reader, "SLAB_BYTES", 1_100_000)
    assert torch.equal(products(), whole) and whole[:, -2].all() and not whole[:, -1].any()
    assert sum(copied) == 9_999 * 64 * 4 and len(copied) == (1 if "kernels" in settings else 3)


@pytest.mark.parametrize("columns", [slice(None), slice(0, 32)])
def test_a_file_that_is_cut_short_while_it_is_open_is_named(tiny, tmp_path, columns):
    checkpoint = Checkpoint(folder := shutil.copytree(tiny, tmp_path / "copy"))
    os.truncate(folder / "model.safetensors", 100)
    with pytest.raises(SetupError, match=r"model\.safetensors changed while the model was loading"):
        checkpoint.read(UP.format(0), UP_SHAPE, columns=columns)


def with_header(header, data_bytes=8):
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + bytes(data_bytes)


def described(shape, offsets):
    return {"dtype": "F32", "shape": shape, "data_offsets": offsets}


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        (b"", "no safetensors header"),
        (b"version 1, a pointer that Git LFS left", "no safetensors header"),
        (bytes(100), "truncated"),
        (with_header([]), "Expected `object`"),
        (with_header({"a": described([-2], [0, 8])}), ">= 0"),
        (with_header({"a": described([3], [0, 8])}), "offsets of a"),
        (with_header({"a": described([2], [0, 8]), "b": described([1], [4, 8])}), "offsets of b"),
        (with_header({"a": described([2], [0, 8])}, 9), "header implies"),
    ],
)
def test_a_header_that_does_not_describe_its_file_is_refused(tmp_path, contents, cause):
    (path := tmp_path / "model.safetensors").write_bytes(contents)
    with pytest.raises(SetupError, match=f"model.safetensors cannot be read.*{cause}"):
        WeightFile(path).tensors()
