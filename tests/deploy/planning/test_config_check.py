"""A family or a format that cannot be served is refused from its config, before any weights are downloaded."""

import json
import subprocess
import sys

import pytest

from tests.deploy.hub_double import MODEL
from tests.deploy.planning.test_download import environment, hub  # noqa: F401
from tokenyard.deploy.flags.options import ServeOptions
from tokenyard.deploy.planning import checks
from tokenyard.deploy.planning.preparation import prepare_workers
from tokenyard.protocol.errors import SetupError
from tokenyard.worker.startup.config_check import check_encoded

AWQ = {"quantization_config": {"quant_method": "awq"}}


@pytest.fixture
def checked(hub, monkeypatch):  # noqa: F811
    """The Hub. Configs are checked in this process, which has torch already, and `checks` counts how often."""

    def check_here(module, function, argument):
        hub.checks += 1
        check_encoded(argument)

    hub.checks = 0
    monkeypatch.setattr(checks, "check_in_child", check_here)
    return hub


def weights_asked_of(server):
    return [path for path in server.requests if "safetensors" in path]


@pytest.mark.parametrize("ray_address", [None, "auto"])
@pytest.mark.parametrize(
    ("config", "flags", "complaint"),
    [
        ({"model_type": "tidal"}, {}, "model_type 'tidal', which transformers .* lacks"),
        ({"model_type": "t5"}, {}, "t5 is not a decoder that generates text"),
        ({"model_type": "phi"}, {"tensor_parallel": 2}, "transformers path, which has no --tensor-parallel"),
        ({"model_type": "phi"} | AWQ, {}, "transformers path, which reads no quantised checkpoint"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, {}, "quantised with bitsandbytes"),
        (AWQ, {"quantize": "fp8"}, "quantised already"),
        (AWQ, {"hf_overrides": {"quantization_config": {"bits": 3}}}, "with --hf-overrides, .* with 3 bits"),
    ],
)
def test_serve_and_the_supervisor_ask_for_no_weights_that_would_be_refused(
    checked, ray_address, config, flags, complaint
):
    checked.config |= config
    with pytest.raises(SetupError, match=complaint):
        prepare_workers([ServeOptions(model=MODEL, ray_address=ray_address, **flags)], gpus=0)
    assert weights_asked_of(checked) == []


def test_no_model_is_downloaded_if_another_would_be_refused(checked, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "tidal"}))
    with pytest.raises(SetupError, match="'tidal'"):
        prepare_workers([ServeOptions(model=MODEL), ServeOptions(model=str(tmp_path))], gpus=0)
    assert weights_asked_of(checked) == []


def test_a_format_that_can_be_served_is_downloaded_and_then_needs_no_check(checked):
    checked.config |= AWQ
    for _ in range(2):
        prepare_workers([ServeOptions(model=MODEL)], gpus=0)
    assert weights_asked_of(checked) and checked.checks == 1


def test_a_worker_asks_for_no_weights_that_would_be_refused_and_checks_without_importing_torch(hub, tmp_path):  # noqa: F811
    hub.config |= {"quantization_config": {"quant_method": "gptq", "bits": 3}}
    code = "import sys; sys.modules['torch'] = None; from tokenyard.deploy.cli import main; main()"
    command = [sys.executable, "-c", code, "worker", MODEL]
    worker = subprocess.run(command, env=environment(hub, tmp_path), capture_output=True, text=True, timeout=300)
    assert worker.returncode and "in gptq with 3 bits, which is not supported" in worker.stderr.splitlines()[-1]
    assert weights_asked_of(hub) == []
