"""The `tokenyard` command. A command imports what it needs when it runs, so that `--help` is instant."""

import functools
import io
import pkgutil
import signal
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from ..bench.check.cli import check
from ..bench.cli import bench
from ..bench.replay.cli import replay
from ..protocol.errors import SetupError
from ..protocol.secret import new_secret, use_secret_from_environment
from .batch.options import BatchOptions
from .console.commands import chat, connect, drain, reload, status
from .flags.command_line import ServingCommand
from .flags.named_keys import key
from .flags.options import (
    FrontendOptions,
    ProcessOptions,
    RouterOptions,
    ServeOptions,
    SupervisorOptions,
    WorkerOptions,
)
from .flags.stray_keys import KeyCheckingGroup

app = typer.Typer(
    cls=KeyCheckingGroup,
    help="Serve language models behind the OpenAI API.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)

_parser = typer.Typer(add_completion=False)
"""The serving commands again. Here each returns its options, and runs nothing."""


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print("tokenyard", version("tokenyard"))
        raise typer.Exit


@app.callback()
def _own_flags(
    version: Annotated[bool, typer.Option("--version", help="Print the version.", callback=_print_version)] = False,
) -> None:
    pass


def _add_server(name: str, options_type: type[ProcessOptions], function: str) -> None:
    """Adds a command that runs a server. `function` is "module:name", imported only when the command runs."""

    @functools.wraps(options_type, updated=())  # Typer takes the fields for the command's parameters
    def parse(**flags: Any) -> ProcessOptions:
        return options_type(**flags)

    @functools.wraps(options_type, updated=())
    def run(**flags: Any) -> None:
        options = parse(**flags)
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # KeyboardInterrupt would wait for the downloads under way
        use_secret_from_environment()
        pkgutil.resolve_name(f"{__package__}.{function}")(options)

    for group, command in (app, run), (_parser, parse):
        group.command(name, cls=ServingCommand, context_settings={"auto_envvar_prefix": "TOKENYARD"})(command)


_add_server("serve", ServeOptions, "serve:serve")
app.command(context_settings={"auto_envvar_prefix": "TOKENYARD"})(check)
for command in (status, chat, connect, drain, reload, key, bench, replay):
    app.command()(command)
_add_server("run-batch", BatchOptions, "batch.command:run_batch")
_add_server("frontend", FrontendOptions, "serve:serve_http")
_add_server("router", RouterOptions, "components:run_router")
_add_server("supervisor", SupervisorOptions, "components:run_supervisor")
_add_server("worker", WorkerOptions, "components:run_worker")


@app.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True})
def node(
    context: typer.Context,
    state_dir: Annotated[
        Path | None,
        typer.Option(
            envvar="TOKENYARD_STATE_DIR",
            help="Where a head keeps the cluster's state, to go on after a restart.",
            show_default="~/.local/state/tokenyard/head",
        ),
    ] = None,
) -> None:
    """Run `ray start` with Tokenyard's settings.

    Its other flags are those of `ray start`: --head on one machine, and --address=HEAD:6379 on the others.
    """
    from .cluster.node import start_node

    start_node(context.args, state_dir)


@app.command()
def secret() -> None:
    """Print a new secret, for TOKENYARD_SECRET or as a key."""
    print(new_secret())


def parse_server_line(words: list[str]) -> ProcessOptions:
    """Parses a serving command's arguments, with its variables and its config file as they are now."""
    try:
        options: ProcessOptions = typer.main.get_command(_parser).main(words, "tokenyard", standalone_mode=False)
    except typer.TyperException as error:
        raise SetupError(error.format_message()) from error
    return options


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a model's name may not fit the locale
    try:
        app(prog_name="tokenyard")
    except SetupError as error:
        sys.exit(f"Error: {' '.join(str(error).splitlines())}")
