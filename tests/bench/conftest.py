import contextlib

import pytest
import typer
from typer.testing import CliRunner

from tests.bench.server_double import ServerDouble
from tokenyard.bench import cli


@pytest.fixture
def serve():
    """Starts a `ServerDouble` that lasts as long as the test."""
    with contextlib.ExitStack() as stack:
        yield lambda *args, **kwargs: stack.enter_context(contextlib.closing(ServerDouble(*args, **kwargs)))


@pytest.fixture
def bench():
    """Runs the command with these arguments."""
    app = typer.Typer()
    app.command()(cli.bench)
    return lambda arguments: CliRunner().invoke(app, arguments, catch_exceptions=False, env={"COLUMNS": "200"})
