"""The flags of the commands that call a server. Each imports its code when it runs, so that `--help` is instant."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from .clients import CLIENTS

if TYPE_CHECKING:
    from .remote import Server

_LOCAL_URL = "http://127.0.0.1:8000"


def _variable(name: str) -> str:
    return f"TOKENYARD_{name.upper().replace('-', '_')}"


def _flag(name: str, metavar: str | None, help: str, **limits: Any) -> Any:
    return typer.Option(f"--{name}", envvar=_variable(name), metavar=metavar, help=help, **limits)


def _key_flag(name: str, help: str) -> Any:
    """A flag for a key. `_key` reads its variable in place of Typer, since that key must not go to every server."""
    variable = _variable(name)
    return typer.Option(f"--{name}", metavar="KEY", help=f"{help} Default: {variable}, for loopback and TOKENYARD_URL.")


def _key(url: str, given: str | None, name: str = "api-key") -> str | None:
    """The key to send to `url`: the one on the command line, or else the variable's if this is the user's server."""
    from .api_endpoint import key_from_environment

    return key_from_environment(url, _variable(name)) if given is None else given


Url = Annotated[str, _flag("url", "URL", "The server's address.")]
ApiKey = Annotated[str | None, _key_flag("api-key", "A key that the server takes, if it asks for one.")]
AdminKey = Annotated[str | None, _key_flag("admin-key", "Needed if the server has any.")]
_IMAGE = typer.Option("--image", metavar="FILE", help="Goes with the first message. Repeat it for several.")
_MODEL_HELP = (
    "A model or an adapter. The default is TOKENYARD_MODEL, or else the first model that can chat. Pass it if that "
    "variable names a folder or several models."
)
ChatModel = Annotated[str | None, _flag("model", "NAME", _MODEL_HELP)]


def status(
    url: Url = _LOCAL_URL,
    api_key: ApiKey = None,
    as_json: Annotated[bool, _flag("json", None, "Print what GET /fleet answers, on one line.")] = False,
    watch: Annotated[bool, _flag("watch", None, "Look again every second, until Ctrl-C.")] = False,
) -> None:
    """Show each worker's state, load and cache.

    Exits with 0 if every model has a ready worker, 3 if one has none, and 1 if the server could not be asked.
    """
    from .remote import Server
    from .status import show, watch_fleet

    server = Server(url, _key(url, api_key))
    if watch:
        watch_fleet(server, as_json)
    elif not show(server, as_json):
        raise typer.Exit(3)


def chat(
    url: Url = _LOCAL_URL,
    api_key: ApiKey = None,
    model: ChatModel = None,
    image: Annotated[list[Path] | None, _IMAGE] = None,
    system: Annotated[str | None, _flag("system", "TEXT", "The system message.")] = None,
    max_tokens: Annotated[int | None, _flag("max-tokens", "N", "The longest answer.", min=1)] = None,
    temperature: Annotated[float | None, _flag("temperature", "T", "0 takes the likeliest token.", min=0)] = None,
) -> None:
    """Talk to a model.

    Ctrl-C stops an answer, and Ctrl-D leaves. /new starts again, /image FILE attaches an image, and /model NAME changes
    the model or adapter. A paste, or piped input, is sent as one message.
    """
    from .chat import talk
    from .remote import ChatRequest, Message, Server

    opening = [Message("system", system)] if system else []
    talk(Server(url, _key(url, api_key)), ChatRequest(model, opening, max_tokens, temperature), image or [])


def connect(
    client: Annotated[str, typer.Argument(help=f"One of: {', '.join(CLIENTS)}.")],
    url: Url = _LOCAL_URL,
    api_key: ApiKey = None,
    model: ChatModel = None,
) -> None:
    """Print the settings with which a coding agent, or a library for agents, uses the server.

    They hold its URL, its model and the size of the context, but no key: the client takes that from TOKENYARD_API_KEY.
    """
    from .connect import print_settings

    if (name := client.lower().replace(" ", "-")) not in CLIENTS:
        raise typer.BadParameter(f"There are settings for: {', '.join(CLIENTS)}.", param_hint="CLIENT")
    print_settings(name, url, _key(url, api_key), model)


def drain(
    worker: Annotated[str, typer.Argument(help="An id from `tokenyard status`.")],
    url: Url = _LOCAL_URL,
    api_key: ApiKey = None,
    admin_key: AdminKey = None,
) -> None:
    """Move a worker's streams elsewhere, then replace it.

    The command returns at once. The worker exits when its streams have moved or finished, and the supervisor starts its
    replacement.
    """
    import asyncio

    asyncio.run(_as_operator(url, api_key, admin_key).drain(worker))
    print(f"Draining {worker}. It will be replaced once its streams have moved or finished.")


def reload(url: Url = _LOCAL_URL, api_key: ApiKey = None, admin_key: AdminKey = None) -> None:
    """Have a fleet reread its config, keys and certificate.

    It waits until the models have followed, and says what has changed. A bad config changes nothing, and the exit
    status is then 1. Ctrl-C or a proxy's timeout stops the wait, and not the reload.
    """
    import asyncio

    print(asyncio.run(_as_operator(url, api_key, admin_key).reload()))


def _as_operator(url: str, api_key: str | None, admin_key: str | None) -> "Server":
    from .remote import Server

    return Server(url, _key(url, admin_key, "admin-key") or _key(url, api_key), "--admin-key")
