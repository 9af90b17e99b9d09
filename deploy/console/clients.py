"""The settings with which each agent or library uses a server, in its own format. A client is a row of `CLIENTS`."""

import json
import shlex
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import msgspec

KEY_VARIABLE = "TOKENYARD_API_KEY"

_NO_KEY = "none"  # a client that is given no key asks for one, or sends the user's key for its usual provider
_MAX_OUTPUT_TOKENS = 32_000


class Target(NamedTuple):
    """What a client has to know of a server. The key is not among it: settings refer to `KEY_VARIABLE`."""

    url: str  # with no closing /v1
    model: str
    context_tokens: int
    needs_key: bool

    @property
    def output_tokens(self) -> int:
        """How much of the context a client should keep free for an answer."""
        return min(self.context_tokens // 4, _MAX_OUTPUT_TOKENS)


class Client(NamedTuple):
    settings: Callable[[Target], str]
    usage: str  # what to do with the settings


def _codex(target: Target) -> str:
    provider = {"name": "Tokenyard", "base_url": f"{target.url}/v1", "wire_api": "responses"}
    settings = {
        "model_provider": "tokenyard",
        "model": target.model,
        "model_context_window": target.context_tokens,
        "model_auto_compact_token_limit": target.context_tokens - target.output_tokens,
        "web_search": "disabled",  # OpenAI's servers run that tool
        "model_providers": {"tokenyard": provider | ({"env_key": KEY_VARIABLE} if target.needs_key else {})},
    }
    return msgspec.toml.encode(settings).decode()


def _claude_code(target: Target) -> str:
    aliases = ("OPUS", "SONNET", "HAIKU")  # sub-agents and background tasks ask for these
    variables = {
        "ANTHROPIC_BASE_URL": target.url,
        "ANTHROPIC_MODEL": target.model,
        **{f"ANTHROPIC_DEFAULT_{alias}_MODEL": target.model for alias in aliases},
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(target.context_tokens),
        "CLAUDE_CODE_MAX_OUTPUT_TOKENS": str(target.output_tokens),
    }
    return f"unset ANTHROPIC_API_KEY\n{_export_key('ANTHROPIC_AUTH_TOKEN', target)}{_exports(variables)}"


def _opencode(target: Target) -> str:
    key = f"{{env:{KEY_VARIABLE}}}" if target.needs_key else _NO_KEY
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "name": "Tokenyard",
        "options": {"baseURL": f"{target.url}/v1", "apiKey": key},
        "models": {target.model: {"limit": {"context": target.context_tokens, "output": target.output_tokens}}},
    }
    model = f"tokenyard/{target.model}"
    return json.dumps({"model": model, "small_model": model, "provider": {"tokenyard": provider}}, indent=2) + "\n"


def _aider(target: Target) -> str:
    """aider takes a context's size only from a file, so these commands also write one."""
    model = f"openai/{target.model}"
    metadata = {
        "litellm_provider": "openai",
        "mode": "chat",
        "max_input_tokens": target.context_tokens,
        "max_output_tokens": target.output_tokens,
    }
    return (
        _export_key("AIDER_OPENAI_API_KEY", target)
        + _exports({"AIDER_OPENAI_API_BASE": f"{target.url}/v1", "AIDER_MODEL": model})
        + 'export AIDER_MODEL_METADATA_FILE="$HOME/.aider.tokenyard.json"\n'
        + f"printf '%s\\n' {shlex.quote(json.dumps({model: metadata}))} >| \"$AIDER_MODEL_METADATA_FILE\"\n"
    )


def _continue(target: Target) -> str:
    model = {
        "name": target.model,
        "provider": "openai",
        "model": target.model,
        "apiBase": f"{target.url}/v1",
        "apiKey": f"${{{{ secrets.{KEY_VARIABLE} }}}}" if target.needs_key else _NO_KEY,
        "capabilities": ["tool_use"],
        "defaultCompletionOptions": {"contextLength": target.context_tokens, "maxTokens": target.output_tokens},
    }
    return msgspec.yaml.encode({"name": "Tokenyard", "version": "1.0.0", "schema": "v1", "models": [model]}).decode()


def _ai_sdk(package: str, factory: str, target: Target, **defaults: object) -> str:
    key = f"process.env.{KEY_VARIABLE}" if target.needs_key else json.dumps(_NO_KEY)
    settings = {"maxOutputTokens": target.output_tokens, **defaults}  # Anthropic's provider would send 4,096
    return f"""\
import {{ {factory} }} from "@ai-sdk/{package}";
import {{ defaultSettingsMiddleware, wrapLanguageModel }} from "ai";

const provider = {factory}({{ name: "tokenyard", baseURL: {json.dumps(f"{target.url}/v1")}, apiKey: {key} }});

export const model = wrapLanguageModel({{
  model: provider({json.dumps(target.model)}),
  middleware: defaultSettingsMiddleware({{ settings: {json.dumps(settings)} }}),
}});
"""


def _openai_agents(target: Target) -> str:
    return _python_module(
        target,
        ["from agents import OpenAIResponsesModel, set_tracing_disabled", "from openai import AsyncOpenAI"],
        "set_tracing_disabled(True)  # traces would go to OpenAI",
        f"client = AsyncOpenAI(base_url={f'{target.url}/v1'!r}, api_key=key)",
        f"model = OpenAIResponsesModel({target.model!r}, client)",
    )


def _pydantic_ai(target: Target) -> str:
    return _python_module(
        target,
        [
            "from pydantic_ai.models.openai import OpenAIChatModel",
            "from pydantic_ai.providers.openai import OpenAIProvider",
        ],
        f"provider = OpenAIProvider(base_url={f'{target.url}/v1'!r}, api_key=key)",
        f"model = OpenAIChatModel({target.model!r}, provider=provider)",
    )


def _python_module(target: Target, imports: list[str], *statements: str) -> str:
    """The text of a module that sets `key` and then runs the statements."""
    if target.needs_key:
        return "\n".join(["import os", "", *imports, "", f"key = os.environ[{KEY_VARIABLE!r}]", *statements, ""])
    return "\n".join([*imports, "", f"key = {_NO_KEY!r}", *statements, ""])


def _exports(variables: dict[str, str]) -> str:
    return "".join(f"export {name}={shlex.quote(value)}\n" for name, value in variables.items())


def _export_key(name: str, target: Target) -> str:
    return f'export {name}="${{{KEY_VARIABLE}:?}}"\n' if target.needs_key else _exports({name: _NO_KEY})


_AS_JAVASCRIPT = "Save this as tokenyard.mjs, and import `model` from it."
_AS_PYTHON = "Save this as tokenyard_model.py, and import `model` from it."
_NOT_STORED = {"openai": {"store": False}}  # or it sends references in place of earlier answers, which are not kept

CLIENTS = {
    "codex": Client(_codex, "Save this as ~/.codex/tokenyard.config.toml, and run `codex --profile tokenyard`."),
    "claude-code": Client(_claude_code, "Run this in sh, bash or zsh, and then `claude` in the same shell."),
    "opencode": Client(_opencode, "Save this as opencode.json in your project, and run `opencode` there."),
    "aider": Client(_aider, "Run this in sh, bash or zsh, and then `aider` in the same shell."),
    "continue": Client(_continue, "Save this as tokenyard.yaml, and run `cn --config ./tokenyard.yaml`."),
    "ai-sdk-openai": Client(partial(_ai_sdk, "openai", "createOpenAI", providerOptions=_NOT_STORED), _AS_JAVASCRIPT),
    "ai-sdk-anthropic": Client(partial(_ai_sdk, "anthropic", "createAnthropic"), _AS_JAVASCRIPT),
    "ai-sdk-openai-compatible": Client(partial(_ai_sdk, "openai-compatible", "createOpenAICompatible"), _AS_JAVASCRIPT),
    "openai-agents": Client(_openai_agents, _AS_PYTHON),
    "pydantic-ai": Client(_pydantic_ai, _AS_PYTHON),
}
