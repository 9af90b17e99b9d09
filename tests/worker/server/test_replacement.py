"""The weights are replaced under a fleet of real workers, with the real router and frontend."""

import shutil

import openai
import pytest

from tests.frontend.site import MODEL
from tests.worker.checkpoints import make_checkpoint, reference_greedy, reference_model
from tests.worker.server.fleet import PROMPT, TOKENS, running_fleet
from tokenyard.frontend.fleet import placer
from tokenyard.protocol.errors import SetupError
from tokenyard.worker.settings import EngineSettings, WorkerSettings
from tokenyard.worker.startup import startup
from tokenyard.worker.worker import Worker


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    """Two models with one tokenizer, which has a token for each of their rows."""
    return [make_checkpoint(tmp_path_factory.mktemp("model"), seed=seed, vocab_size=98) for seed in (0, 1)]


@pytest.fixture
def fleet(checkpoints, tmp_path, monkeypatch):
    with running_fleet(shutil.copytree(checkpoints[0], tmp_path / "served"), monkeypatch) as fleet:
        yield fleet


def answer_of(chunks):
    chunks = list(chunks)
    return "".join(chunk.choices[0].text for chunk in chunks), {chunk.system_fingerprint for chunk in chunks}


def expected(fleet, checkpoint, identity):
    tokens = reference_greedy(reference_model(checkpoint), PROMPT, TOKENS)
    return fleet.site.tokenizer.backend.decode(tokens), {f"tokenyard-{identity}"}


def replace_weights(fleet, checkpoint):
    shutil.copyfile(checkpoint / "model.safetensors", fleet.folder / "model.safetensors")


def test_a_drained_stream_ends_on_the_old_weights_and_the_next_request_gets_the_new(fleet, checkpoints):
    old = fleet.add("old")
    stream = fleet.stream()
    replace_weights(fleet, checkpoints[1])
    new = fleet.add("new")
    fleet.drain("old")
    later = fleet.stream()
    fleet.go.set()
    answers = answer_of(stream), answer_of(later)
    assert answers == (expected(fleet, checkpoints[0], old), expected(fleet, checkpoints[1], new))
    assert old != new and answers[0][0] != answers[1][0]


def test_a_killed_workers_stream_goes_on_with_a_peer_that_has_the_old_weights(fleet, checkpoints):
    old = fleet.add("old")
    stream = fleet.stream()
    assert fleet.add("peer") == old
    replace_weights(fleet, checkpoints[1])
    fleet.add("new")
    fleet.kill("old")
    fleet.go.set()
    assert answer_of(stream) == expected(fleet, checkpoints[0], old)


def test_a_stream_fails_by_name_when_the_last_worker_with_its_weights_is_killed(fleet, checkpoints, monkeypatch):
    monkeypatch.setattr(placer, "WORKER_TIMEOUT_S", 0.5)
    old = fleet.add("old")
    stream = fleet.stream()
    replace_weights(fleet, checkpoints[1])
    fleet.add("new")
    fleet.kill("old")
    with pytest.raises(openai.APIError, match=f"replaced during this request.* identity {old}") as failure:
        list(stream)
    assert failure.value.code == "model_replaced"


def test_a_tokenizer_that_changes_before_the_grammars_have_read_it_stops_the_start(fleet, monkeypatch):
    path = fleet.folder / "tokenizer.json"
    monkeypatch.setattr(startup, "warm_up", lambda _: path.write_text(path.read_text() + "\n"))
    worker = Worker(WorkerSettings("w", MODEL, fleet.site.router.address, EngineSettings(str(fleet.folder))))
    with pytest.raises(SetupError, match="changed while the model was loading"):
        worker.run()
