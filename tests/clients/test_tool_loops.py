"""Real clients, unmodified, each run a loop of tool calls against a frontend whose model's words are scripted.

A client gets no variable of this process's, an empty home, and a network that has only loopback.
"""

import dataclasses
import functools
import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
from msgspec.structs import replace

from tests.cluster.hosts import loopback_only
from tests.e2e.fleet import TOKENYARD
from tests.frontend.families import ROOMY, with_markers, with_template
from tests.frontend.site import running_site
from tests.tools import TOOLS, require
from tokenyard.frontend.settings import Access

pytestmark = pytest.mark.slow

HERE = Path(__file__).parent
PACKAGES = TOOLS / "clients" / "node_modules"
PYTHON = TOOLS / "clients" / "venv" / "bin" / "python"
MODEL, KEY = "org/tide-1.5", "open-sesame"
PORTS = ["Brest", "Dover", "Cádiz"]
TASK, ANSWER = "Look up the tides.", "All three are known."


def thought(port):
    return f"The next port is {port}."


def result(port):
    return f"High water at {port}"


class Sandbox:
    """A server and an isolated client. The model thinks and calls a tool for each port, and then answers."""

    def __init__(self, site, inside, home):
        self._url, self.home, self.project = f"http://127.0.0.1:{site.port}", home, home / "project"
        self._site, self._inside = site, inside
        self._environment = {"HOME": str(home), "PATH": f"{TOOLS / 'bin'}:{os.defpath}", "TOKENYARD_API_KEY": KEY}
        self.project.mkdir()

    def connect(self, client, path):
        """Saves what `tokenyard connect` prints."""
        path.parent.mkdir(exist_ok=True)
        command = [TOKENYARD, "connect", client, "--url", self._url, "--api-key", KEY]
        path.write_bytes(subprocess.check_output(command))

    def finishes_the_loop(self, command, tool="tide", arguments=lambda port: {"port": port}):
        """Runs a client and returns its output. The last prompt must have each thought and result in its place."""
        prompts = []

        @functools.cache
        def script(tokens):
            prompt = self._site.tokenizer.backend.decode(tokens, skip_special_tokens=False)
            if f'"name": "{tool}"' not in prompt:  # a request for a title, or the like
                return self._site.tokenizer.encode("Tides")
            prompts.append(prompt)
            words = f"<think>\nThat is all.\n</think>\n\n{ANSWER}"
            for port in PORTS[len(prompts) - 1 :][:1]:
                call = json.dumps({"name": tool, "arguments": arguments(port)}, ensure_ascii=False)
                words = f"<think>\n{thought(port)}\n</think>\n\nOn to {port}.\n<tool_call>\n{call}\n</tool_call>"
            return self._site.tokenizer.encode(words)

        self._site.workers[0].script = lambda request: script(tuple(request.prompt.tokens))
        output = self.run(command)
        assert ANSWER in output
        assert len(prompts) == len(PORTS) + 1
        _, *turns, _ = prompts[-1].split("<|im_start|>assistant\n")
        for port, turn in zip(PORTS, turns, strict=True):
            assert turn.startswith(f"<think>\n{thought(port)}\n</think>\n\nOn to {port}.\n<tool_call>")
            assert result(port) in turn.partition("<tool_response>")[2]
        return output

    def run(self, command):
        variables = [f"{name}={value}" for name, value in self._environment.items()]
        isolated = [*self._inside, "env", "-i", "-C", self.project, *variables, *command]
        done = subprocess.run(isolated, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=180)
        assert done.returncode == 0, done.stdout + done.stderr
        print(done.stderr)  # pytest shows it if the test fails
        return done.stdout


@pytest.fixture(scope="module")
def site(model):
    qwen = with_template(model, "qwen3", tokenizer=with_markers(model.tokenizer, True))
    with running_site(dataclasses.replace(qwen, name=MODEL), access=Access([KEY])) as site:
        site.add_worker(replace(ROOMY, max_model_len=131_072), model=MODEL).tokens_per_step = 3
        yield site


@pytest.fixture
def sandbox(site, tmp_path):
    with loopback_only(site.port) as inside:
        yield Sandbox(site, inside, tmp_path)


def echo(port):
    """A shell command whose text differs from its output."""
    return f"printf 'High water at %s' {port}"


def test_a_client_has_no_network_but_loopback_and_none_of_our_variables(sandbox):
    assert sandbox.run(["cat", "/proc/net/route"]).splitlines()[1:] == []
    variables = {line.partition("=")[0] for line in sandbox.run(["env"]).splitlines()}
    assert variables == {"HOME", "PATH", "TOKENYARD_API_KEY"}


def test_codex(sandbox):
    sandbox.connect("codex", sandbox.home / ".codex" / "tokenyard.config.toml")
    command = [require(PACKAGES / ".bin/codex"), "exec", "--profile", "tokenyard", "--skip-git-repo-check", TASK]
    sandbox.finishes_the_loop(command, "exec_command", lambda port: {"cmd": echo(port)})


def test_opencode(sandbox):
    sandbox.connect("opencode", sandbox.project / "opencode.json")
    command = [require(TOOLS / "bin/opencode"), "run", TASK]
    sandbox.finishes_the_loop(command, "bash", lambda port: {"command": echo(port), "description": "Ask"})


@pytest.mark.parametrize("mode", ["streamed", "whole"])
@pytest.mark.parametrize("provider", ["openai", "anthropic", "openai-compatible"])
def test_the_ai_sdk(sandbox, provider, mode):
    sandbox.connect(f"ai-sdk-{provider}", sandbox.project / "tokenyard.mjs")
    (sandbox.project / "node_modules").symlink_to(PACKAGES)
    program = shutil.copy(HERE / "ai_sdk.mjs", sandbox.project)
    output = sandbox.finishes_the_loop([require(TOOLS / "bin/node"), program, mode])
    assert all(thought(port) in output for port in PORTS)


@pytest.mark.parametrize("api", ["as-printed", "chat"])
def test_openai_agents(sandbox, api):
    sandbox.connect("openai-agents", sandbox.project / "tokenyard_model.py")
    sandbox.finishes_the_loop([require(PYTHON), shutil.copy(HERE / "with_openai_agents.py", sandbox.project), api])


@pytest.mark.parametrize("api", ["as-printed", "responses", "messages"])
def test_pydantic_ai(sandbox, api):
    sandbox.connect("pydantic-ai", sandbox.project / "tokenyard_model.py")
    sandbox.finishes_the_loop([require(PYTHON), shutil.copy(HERE / "with_pydantic_ai.py", sandbox.project), api])
