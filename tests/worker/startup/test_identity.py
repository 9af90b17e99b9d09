"""A model's identity, and the cache of its files' digests."""

import hashlib
import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.worker.checkpoints import edit_config, make_checkpoint, make_encoder
from tokenyard.protocol.errors import SetupError
from tokenyard.protocol.identity import tokenizer_digest
from tokenyard.worker.models.checkpoint import Checkpoint
from tokenyard.worker.startup.digests import file_digest
from tokenyard.worker.startup.identity import ModelFiles


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch, make_engine):
    make_engine()  # so that the kernels have found their own cache
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache/tokenyard/digests"


@pytest.fixture
def hashed(monkeypatch):
    """The names of the files that are read to be hashed."""
    names, real = [], hashlib.file_digest
    monkeypatch.setattr(hashlib, "file_digest", lambda file, kind: names.append(file.name) or real(file, kind))
    return names


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "model")


def identity(folder):
    return ModelFiles(folder).identity(torch.float32)


def flip_last_byte(path):
    """In place, with the size and the modification time as they were."""
    before = path.stat()
    with path.open("r+b") as file:
        file.seek(-1, os.SEEK_END)
        (last,) = file.read()
        file.seek(-1, os.SEEK_END)
        file.write(bytes([last ^ 1]))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_copies_and_links_agree_whatever_else_lies_in_their_folders(tiny, folder, tmp_path):
    (folder / "README.md").write_text("Notes")
    linked = shutil.copytree(tiny, tmp_path / "linked", copy_function=os.symlink)
    assert identity(tiny) == identity(folder) == identity(linked)


def test_one_bit_of_any_shard_changes_the_identity_though_the_size_and_time_are_restored(tmp_path):
    folder = make_checkpoint(tmp_path / "model", max_shard_size="100KB")
    identities = [identity(folder)]
    for shard in folder.glob("*.safetensors"):
        flip_last_byte(shard)
        identities.append(identity(folder))
    assert len(set(identities)) == len(identities) > 2


@pytest.mark.parametrize(
    "name",
    [
        "tokenizer.json",
        "tokenizer_config.json",
        "special_tokens_map.json",
        "added_tokens.json",
        "chat_template.jinja",
        "chat_template.json",
        "additional_chat_templates/tool_use.jinja",
        "generation_config.json",
        "sentence_bert_config.json",
    ],
)
def test_each_file_that_a_frontend_reads_is_in_the_tokenizers_digest_and_the_identity(tiny, folder, name):
    (folder / name).parent.mkdir(exist_ok=True)
    (folder / name).write_text('{"eos_token_id": 7}')
    assert tokenizer_digest(folder) != tokenizer_digest(tiny)
    assert identity(folder) != identity(tiny)


def test_a_fine_tune_needs_no_new_frontend_unless_it_ends_its_answers_otherwise(tiny, folder):
    path = folder / "generation_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"transformers_version": "99"}))
    edit_config(folder, transformers_version="99", use_cache=False)
    assert tokenizer_digest(folder) == tokenizer_digest(tiny)
    edit_config(folder, eos_token_id=7)
    assert tokenizer_digest(folder) != tokenizer_digest(tiny)


def test_defaults_in_the_config_count_where_there_is_no_generation_config(folder):
    (folder / "generation_config.json").unlink()
    before = tokenizer_digest(folder)
    edit_config(folder, temperature=0.5)
    assert tokenizer_digest(folder) != before


@pytest.mark.parametrize("name", ["1_Pooling/config.json", "2_Dense/model.safetensors"])
def test_an_embedders_identity_covers_its_modules(tmp_path, name):
    folder = make_encoder(tmp_path / "model", layers=["Dense"])
    (folder / "2_Dense").mkdir()
    (folder / "2_Dense/model.safetensors").write_text("weights")
    before = identity(folder)
    flip_last_byte(folder / name)
    assert identity(folder) != before


@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "tokenizer.json", "chat_template.jinja"])
def test_a_file_that_changes_during_loading_stops_the_start_by_name(folder, make_engine, monkeypatch, name):
    path, read = folder / name, Checkpoint.read

    def read_and_overwrite(*arguments, **options):
        monkeypatch.setattr(Checkpoint, "read", read)
        path.write_bytes(path.read_bytes() if path.exists() else b"new")
        return read(*arguments, **options)

    monkeypatch.setattr(Checkpoint, "read", read_and_overwrite)
    with pytest.raises(SetupError, match=f"{name} changed while the model was loading"):
        make_engine(folder)


def test_a_restart_hashes_only_what_has_changed(folder, hashed):
    first = identity(folder)
    hashed.clear()
    assert (identity(folder), hashed) == (first, [])
    flip_last_byte(folder / "model.safetensors")
    assert (identity(folder) != first, hashed) == (True, [str(folder / "model.safetensors")])


def test_of_several_that_start_at_once_one_hashes_and_only_the_owner_reads_the_result(folder, hashed, cache):
    path = folder / "model.safetensors"
    with ThreadPoolExecutor(8) as threads:
        assert set(threads.map(file_digest, [path] * 8)) == {hashlib.sha256(path.read_bytes()).hexdigest()}
    assert len(hashed) == 1
    assert [each.stat().st_mode & 0o777 for each in (cache, *cache.iterdir())] == [0o700, 0o600]


@pytest.mark.parametrize("damage", [lambda text: text[:-9], lambda text: text.replace('"version":1', '"version":2')])
def test_an_entry_that_is_damaged_or_of_another_version_is_made_anew(folder, hashed, cache, damage):
    digest = file_digest(path := folder / "model.safetensors")
    (entry,) = cache.iterdir()
    entry.write_text(damage(entry.read_text()))
    assert (file_digest(path), file_digest(path), len(hashed)) == (digest, digest, 2)


def test_a_new_entry_removes_those_that_have_long_been_unused(folder, hashed, cache):
    used, unused, new = (folder / name for name in ("config.json", "model.safetensors", "tokenizer.json"))
    for path in (used, unused):
        file_digest(path)
    for entry in cache.iterdir():
        os.utime(entry, (0, 0))
    hashed.clear()
    for path in (used, new, used, unused):
        file_digest(path)
    assert hashed == [str(new), str(unused)]


def test_a_cache_that_cannot_be_written_costs_only_time(folder, monkeypatch, caplog):
    expected = identity(folder)
    monkeypatch.setenv("XDG_CACHE_HOME", str(folder / "config.json"))
    assert identity(folder) == expected
    assert "Set XDG_CACHE_HOME to a writable folder" in caplog.text
