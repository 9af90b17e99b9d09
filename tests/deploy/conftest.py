import signal

import pytest
from typer.testing import CliRunner

from tests.frontend.conftest import empty_site, model, site, vision_model, worker
from tokenyard.deploy import components, serve
from tokenyard.deploy.cli import app
from tokenyard.deploy.flags import command_line

__all__ = ["empty_site", "model", "site", "vision_model", "worker"]


@pytest.fixture
def parse_models(monkeypatch, tmp_path):
    """The options that `tokenyard serve` would launch each model with."""

    def parse(*flags, env=None, config=None, command="serve", file="serve.toml"):
        launched = []
        for module, function in (serve, "serve"), (serve, "serve_http"), (components, "run_supervisor"):
            monkeypatch.setattr(module, function, launched.append)
        monkeypatch.setattr(signal, "signal", lambda *_: None)
        monkeypatch.setattr(command_line, "log_as", lambda *_: None)
        if config is not None:
            (tmp_path / file).write_bytes(config.encode())
            flags = [*flags, "--config", str(tmp_path / file)]
        result = CliRunner().invoke(app, [command, *flags], env=env, catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return launched[0].each_model()

    return parse


@pytest.fixture
def parse(parse_models):
    def parse(*flags, **sources):
        [options] = parse_models(*flags, **sources)
        return options

    return parse
