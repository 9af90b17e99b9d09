"""`tokenyard connect`. Each client's settings are read back by a parser of their format; tests/clients runs them."""

import ast
import dataclasses
import json
import os
import re
import subprocess
import tomllib

import pytest
import yaml
from msgspec.structs import replace
from typer.testing import CliRunner

from tests.frontend.site import CARD, running_site
from tokenyard.deploy.cli import app
from tokenyard.deploy.console.clients import CLIENTS
from tokenyard.frontend.settings import Access
from tokenyard.protocol.errors import SetupError

NAME = """org/it's "a" $(model): `x` \\n #1 é 🌊"""
KEY = "open-sesame"


@pytest.fixture(autouse=True)
def no_variables(monkeypatch):
    for name in ("TOKENYARD_API_KEY", "TOKENYARD_MODEL"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture(scope="module", params=[[KEY], []], ids=["keyed", "open"])
def server(model, request):
    """The URL of a server with awkward models, and its key if it has one."""
    names = [NAME, "small", "loading", "{file:secret}"]
    models = [dataclasses.replace(model, name="base", chat_template=None)]
    models += [dataclasses.replace(model, name=name) for name in names]
    with running_site(*models, access=Access(request.param)) as site:
        site.add_worker(replace(CARD, max_model_len=40_000), model=NAME)
        site.add_worker(model="small")
        yield f"http://127.0.0.1:{site.port}", next(iter(request.param), None)


def connect(server, *arguments):
    url, key = server
    environment = {"TOKENYARD_URL": f"{url}/v1/", "TOKENYARD_API_KEY": key}
    return CliRunner().invoke(app, ["connect", *arguments], env=environment, catch_exceptions=False)


def exported(script, shell, **variables):
    """The environment that a shell has after it has run the script."""
    output = subprocess.check_output([shell, "-ec", f"{script}env -0"], env={"PATH": os.defpath, **variables})
    return dict(entry.split("=", 1) for entry in output.decode().split("\0")[:-1])


def test_codex_gets_toml(server):
    url, key = server
    settings = tomllib.loads(connect(server, "codex").stdout)
    provider = settings["model_providers"][settings["model_provider"]]
    assert (provider["base_url"], settings["model"], settings["model_context_window"]) == (f"{url}/v1", NAME, 40_000)
    assert provider.get("env_key") == (key and "TOKENYARD_API_KEY")


def test_opencode_gets_json(server):
    url, key = server
    settings = json.loads(connect(server, "opencode").stdout)
    provider = settings["provider"]["tokenyard"]
    assert provider["options"] == {"baseURL": f"{url}/v1", "apiKey": "{env:TOKENYARD_API_KEY}" if key else "none"}
    assert provider["models"] == {NAME: {"limit": {"context": 40_000, "output": 10_000}}}
    assert settings["model"] == settings["small_model"] == f"tokenyard/{NAME}"


def test_continue_gets_yaml(server):
    url, key = server
    [model] = yaml.safe_load(connect(server, "Continue").stdout)["models"]
    assert (model["apiBase"], model["model"]) == (f"{url}/v1", NAME)
    assert model["apiKey"] == ("${{ secrets.TOKENYARD_API_KEY }}" if key else "none")
    assert model["defaultCompletionOptions"] == {"contextLength": 40_000, "maxTokens": 10_000}


@pytest.mark.parametrize("shell", ["sh", "bash"])
def test_claude_code_gets_variables_and_keeps_no_key_of_anthropics(server, shell):
    url, key = server
    variables = exported(connect(server, "claude-code").stdout, shell, TOKENYARD_API_KEY=KEY, ANTHROPIC_API_KEY="own")
    assert (variables["ANTHROPIC_BASE_URL"], variables["CLAUDE_CODE_MAX_CONTEXT_TOKENS"]) == (url, "40000")
    assert variables["ANTHROPIC_MODEL"] == variables["ANTHROPIC_DEFAULT_HAIKU_MODEL"] == NAME
    assert (variables["ANTHROPIC_AUTH_TOKEN"], variables.get("ANTHROPIC_API_KEY")) == (key or "none", None)


@pytest.mark.parametrize("shell", ["sh", "bash"])
def test_aider_gets_variables_and_a_file(server, shell, tmp_path):
    url, key = server
    (home := tmp_path / "my home").mkdir()
    variables = exported(connect(server, "aider").stdout, shell, TOKENYARD_API_KEY=KEY, HOME=home)
    assert (variables["AIDER_OPENAI_API_BASE"], variables["AIDER_OPENAI_API_KEY"]) == (f"{url}/v1", key or "none")
    assert variables["AIDER_MODEL"] == f"openai/{NAME}"
    metadata = json.loads((home / variables["AIDER_MODEL_METADATA_FILE"]).read_text())
    assert metadata[f"openai/{NAME}"]["max_input_tokens"] == 40_000


@pytest.mark.parametrize("client", ["openai-agents", "pydantic-ai"])
def test_a_python_library_gets_a_module(server, client):
    url, key = server
    module = ast.parse(connect(server, client).stdout)
    constants = {node.value for node in ast.walk(module) if isinstance(node, ast.Constant)}
    assert constants - {True} == {f"{url}/v1", NAME, "TOKENYARD_API_KEY" if key else "none"}


def test_the_ai_sdk_gets_a_module(server):
    url, key = server
    module = connect(server, "ai-sdk-anthropic").stdout
    assert json.loads(re.search(r"model: provider\((.*)\),", module)[1]) == NAME
    assert json.loads(re.search(r"settings: (\{.*?\})", module)[1]) == {"maxOutputTokens": 10_000}
    api_key = "process.env.TOKENYARD_API_KEY" if key else '"none"'
    assert f'baseURL: "{url}/v1", apiKey: {api_key} ' in module


@pytest.mark.parametrize("client", CLIENTS)
def test_no_key_is_printed_and_advice_goes_to_standard_error(server, client):
    plain = connect(server, client)
    assert plain.stderr == f"{CLIENTS[client].usage}\n" and KEY not in plain.stdout
    flagged = connect((server[0], None), client, "--api-key", KEY, "--model", "small")
    assert "First set TOKENYARD_API_KEY" in flagged.stderr and "only 512 tokens" in flagged.stderr
    assert KEY not in flagged.output


@pytest.mark.parametrize(
    ("model_name", "message"),
    [
        ("base", "base cannot chat"),
        ("loading", "still loading"),
        ("other", "'other' is not served here"),
        ("{file:secret}", "plainer --served-model-name"),
    ],
)
def test_a_model_that_will_not_do_is_refused_with_the_reason(server, model_name, message):
    with pytest.raises(SetupError, match=message):
        connect(server, "opencode", "--model", model_name)


def test_an_unknown_client_and_a_password_are_refused(server):
    unknown = connect(server, "emacs")
    assert unknown.exit_code == 2 and all(name in unknown.stderr for name in ("codex", "claude-code", "pydantic-ai"))
    with pytest.raises(SetupError, match="the URL's password"):
        connect(server, "codex", "--url", server[0].replace("//", "//user:hidden@"))
