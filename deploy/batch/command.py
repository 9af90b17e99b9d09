"""`tokenyard run-batch`: checks both files, finds or starts a server, and runs the batch on it."""

import contextlib
import dataclasses
import logging
import os
import signal
from pathlib import Path

from ...protocol.descriptors import allow_all_descriptors
from ...protocol.errors import SetupError
from ...protocol.secret import new_secret
from ..console.api_endpoint import ApiEndpoint, key_from_environment
from ..flags.options import ProcessOptions, ServeOptions
from ..signals import run_until_signalled
from .client import BatchClient
from .input_file import InputFile
from .options import BatchOptions
from .output_file import OutputFile
from .progress import showing_progress
from .runner import Runner

log = logging.getLogger(__name__)


def run_batch(options: BatchOptions) -> None:
    """Returns once every request has a result. Otherwise raises `SetupError`, and the results so far stay."""
    url = _running_server(options)
    source = InputFile(_local_path(options.input_file, "Download it first."))
    path = _local_path(options.output_file, "Upload the file afterwards.")
    with contextlib.closing(OutputFile(path, source, options.retry_failed)) as output:
        total = len(source.entries)
        if output.done:
            log.info("%s has results for %s of the %s requests.", path, f"{len(output.done):,}", f"{total:,}")
        if len(output.done) < total:
            _answer(options, url, source, output)
        try:
            output.sort()
        except SetupError as error:
            log.warning("The results are whole, but not in the input's order. %s", error)
        output.sync()
        advice = " --retry-failed sends those again." if output.failed else ""
        print(
            f"{path} is complete: {total - len(output.failed):,} succeeded and {len(output.failed):,} failed.{advice}"
        )


def _answer(options: BatchOptions, url: str | None, source: InputFile, output: OutputFile) -> None:
    """Gets the missing results, from the server at `url` or else from one that lasts only as long as that takes."""

    async def run(address: str, key: str | None) -> None:
        async with contextlib.aclosing(BatchClient(address, key, is_own=url is None)) as client:
            with showing_progress(output, len(source.entries)) as progress:
                await Runner(source, output, client, options.max_inflight).run(progress)

    allow_all_descriptors()
    cause = "Interrupted."
    try:
        if url is None:
            from ..serve import serve

            serve(_for_own_server(options), run)
        else:
            key = options.api_key[0] if options.api_key else key_from_environment(url)
            run_until_signalled(run(url, key), signal.SIGINT, signal.SIGTERM)
    except SetupError as error:
        if not output.done:
            raise
        cause = str(error)
    if len(output.done) < len(source.entries):
        done = f"{len(output.done):,} of the {len(source.entries):,} results"
        raise SetupError(f"{cause} {output.path} has {done}. Run the same command to carry on.")


def _running_server(options: BatchOptions) -> str | None:
    """The URL of the server to use, or None to start one."""
    names_a_model = options.model is not None or bool(options.config and options.config.models)
    if options.url is None and names_a_model:
        return None
    if not (url := options.url or os.environ.get("TOKENYARD_URL")):
        raise SetupError("Give --model to start a server for the batch, or --url to use one that is running.")
    if options.config is not None:
        raise SetupError("--config describes a server to start, and this batch goes to a running one. Leave it out.")
    ApiEndpoint.parse(url)  # so that a bad one is refused before the input is read
    if flags := _server_flags(options):
        log.warning("The batch goes to a running server, so these do not apply: %s", ", ".join(flags))
    return url


def _server_flags(options: BatchOptions) -> list[str]:
    """The flags that were set, of those that only a server of the batch's own has a use for."""
    usual = BatchOptions(input_file="", output_file="")
    names = [field.name for field in dataclasses.fields(ServeOptions) if not hasattr(ProcessOptions, field.name)]
    changed = [name for name in names if name != "api_key" and getattr(options, name) != getattr(usual, name)]
    return [f"--{name.replace('_', '-')}" for name in changed]


def _for_own_server(options: BatchOptions) -> BatchOptions:
    """The options with a key that only this process knows, and without a log line for every request."""
    level = "warning" if options.log_level == "info" else options.log_level
    return dataclasses.replace(options, api_key=[new_secret(), *(options.api_key or ())], log_level=level)


def _local_path(name: str, advice: str) -> Path:
    if name.startswith(("http://", "https://")):
        raise SetupError(f"run-batch takes local files, and not URLs, so that it can carry on. {advice}")
    return Path(name).expanduser()
