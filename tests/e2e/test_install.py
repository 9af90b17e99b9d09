"""An installed Tokenyard serves a chat, away from the checkout, and on the oldest libraries that it allows.

Each install gets an environment of its own. To save fetching torch again, that borrows the libraries of the one that
runs the tests, though not its Tokenyard; pip still checks them against the package's requirements.
"""

import os
import subprocess
import sys
import sysconfig
import tomllib
import venv
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from tests.e2e.fleet import serving

pytestmark = pytest.mark.slow

CHECKOUT = Path(__file__).parents[2]
CLOSE_TO_LIBRARIES = [
    "tests/frontend/asgi/test_connections.py",
    "tests/frontend/api/test_operations.py",
    "tests/protocol/test_bad_frames.py",
    "tests/deploy/flags/test_options.py",
    "tests/bench/test_credentials.py",
]
"""The tests that lean most on the details of uvicorn, FastAPI, ZeroMQ, msgspec, Typer and aiohttp."""


def run(*command, cwd=None):
    return subprocess.check_output(command, cwd=cwd, text=True).strip()


def wheel(folder):
    """Built from a source archive, which must therefore be complete too."""
    run("git", "clone", "--quiet", CHECKOUT, folder / "source")
    run(sys.executable, "-m", "build", "--outdir", folder, folder / "source")
    return next(folder.glob("*.whl"))


def git_url(_):
    return f"git+{CHECKOUT.as_uri()}"


def lower_bounds():
    """Each dependency, pinned to the oldest version that pyproject.toml allows."""
    project = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]
    for requirement in map(Requirement, project["dependencies"]):
        [oldest] = [each.version for each in requirement.specifier if each.operator == ">="]
        yield f"{requirement.name}=={oldest}"


def environment_with(package, folder, pins=()):
    venv.create(folder, symlinks=True)
    python = folder / "bin/python"
    install = [sys.executable, "-m", "pip", "--python", python, "install"]
    run(*install, "--no-deps", package)
    # A folder that a .pth file names has its own .pth files left unread, and with them the link to the checkout.
    libraries = run(python, "-c", "import sysconfig; print(sysconfig.get_path('purelib'))")
    Path(libraries, "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    run(*install, *(["--no-compile", *pins] if pins else ["--no-index"]), "tokenyard")
    return python


@pytest.mark.parametrize(("source", "pins"), [(wheel, []), (git_url, list(lower_bounds()))], ids=["wheel", "oldest"])
def test_an_install_serves_a_chat(source, pins, smollm2, tmp_path):
    python = environment_with(source(tmp_path), tmp_path / "environment", pins)
    where = run(python, "-c", "import tokenyard.worker as worker; print(worker.__file__)", cwd=tmp_path)
    assert Path(where).is_relative_to(tmp_path / "environment")
    if source is wheel:
        checked = run(python.with_name("tokenyard"), "check", smollm2, "--max-model-len=32", cwd=tmp_path)
        assert checked.endswith("Result      passed")
    if pins:
        # The variables that this folder's fixtures set would change the defaults that those tests expect.
        variables = {name: value for name, value in os.environ.items() if not name.startswith("TOKENYARD_")}
        command = [python, "-m", "pytest", "-qx", "-p", "no:cacheprovider", *CLOSE_TO_LIBRARIES]
        subprocess.check_call(command, cwd=CHECKOUT, env=variables)

    with serving(smollm2, program=[python.with_name("tokenyard")], cwd=tmp_path) as server:
        messages = [{"role": "user", "content": "What is the capital of France?"}]
        answer = server.client.chat.completions.create(
            model=server.model, messages=messages, temperature=0, max_tokens=16
        )
    assert "Paris" in answer.choices[0].message.content
