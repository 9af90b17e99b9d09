"""`tokenyard connect`. Advice goes to standard error, so that standard output can be saved as the settings."""

import asyncio
import os
import sys

from ...protocol.errors import SetupError
from .api_endpoint import ApiEndpoint
from .clients import CLIENTS, KEY_VARIABLE, Target
from .remote import Server

_SMALL_CONTEXT_TOKENS = 32_768


def print_settings(client: str, url: str, key: str | None, model_name: str | None) -> None:
    """Prints a client's settings for the server at `url`. With no `model_name`, the first model that chats is used."""
    if ApiEndpoint.parse(url).authorization:
        raise SetupError("The settings would have to show the URL's password. Give a URL with none, and a key.")
    server = Server(url, key)
    model = asyncio.run(server.chat_model(model_name))
    if not model.id.isprintable() or "{" in model.id:  # clients expand {file:…} and the like, however they are quoted
        raise SetupError(f"Settings cannot hold the name {model.id!r}. Give the model a plainer --served-model-name.")
    if model.max_model_len is None:
        raise SetupError(f"{model.id} is still loading, so the size of its context is not known. Try again soon.")
    target = Target(server.url, model.id, model.max_model_len, needs_key=bool(key and key.strip()))
    sys.stdout.buffer.write(CLIENTS[client].settings(target).encode())  # clients read UTF-8, whatever the locale
    sys.stdout.flush()
    advice = [CLIENTS[client].usage]
    if key and target.needs_key and os.environ.get(KEY_VARIABLE) != key.split()[0]:
        advice.append(f"First set {KEY_VARIABLE} to one key of this server's. The settings take it from there.")
    if target.context_tokens < _SMALL_CONTEXT_TOKENS:
        advice.append(f"The context holds only {target.context_tokens} tokens, which an agent's instructions may fill.")
    print(*advice, sep="\n", file=sys.stderr)
