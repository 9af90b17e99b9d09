"""Removes the partial files of this process's downloads, however the process ends.

The Hub's client gives each try a file of its own, never resumes one, and removes it only on an exception. A signal
raises none, and Ray ends a worker with no signal at all. So a separate process, the cleaner, notes which partial files
this one has open, and removes them when its standard input closes. Other processes' downloads are left alone.
"""

import contextlib
import os
import select
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

_SIGNALS = signal.SIGINT, signal.SIGTERM, signal.SIGHUP
_POLL_S = 0.1


@contextlib.contextmanager
def removing_partial_files() -> Iterator[None]:
    """Runs a download with a cleaner beside it. Use it on the main thread, where signals can be handled.

    A signal still ends the process, once the cleaner has finished.
    """
    command = sys.executable, "-P", "-m", __name__, str(os.getpid())
    cleaner = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True)

    def clean_up() -> None:
        assert cleaner.stdin is not None and cleaner.stdout is not None
        cleaner.stdin.close()
        os.read(cleaner.stdout.fileno(), 1)  # returns when the cleaner exits

    def end(number: int, _: object) -> None:
        # The download's threads run on. Let them begin no more files, and give them time to rename the finished ones.
        sys.addaudithook(_block_new_partial_files)
        time.sleep(_POLL_S)
        clean_up()
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)
        os._exit(128 + number)  # a container's first process is immune to the signal

    with cleaner:
        heeded = [number for number in _SIGNALS if signal.getsignal(number) != signal.SIG_IGN]  # as under nohup
        handlers = {number: signal.signal(number, end) for number in heeded}
        try:
            yield
        finally:
            for number, handler in handlers.items():
                signal.signal(number, handler or signal.SIG_DFL)
            clean_up()


def _block_new_partial_files(event: str, arguments: tuple[object, ...]) -> None:
    """An audit hook that stops, for good, any thread that is about to open a partial file."""
    if event == "open" and str(arguments[0]).endswith(".incomplete"):
        threading.Event().wait()


def _run_cleaner(downloader_pid: int) -> None:
    """Notes the downloader's open files until standard input closes, and then removes the partial ones."""
    for number in _SIGNALS:
        signal.signal(number, signal.SIG_IGN)  # a service manager sends its signal to every process
    if os.fork():
        return  # Ray kills a worker's children with it, and so must not find the cleaner among them
    seen: set[str] = set()
    ended = False
    while not ended:
        ended = bool(select.select([sys.stdin], [], [], _POLL_S)[0])
        with contextlib.suppress(psutil.Error):
            seen |= {file.path for file in psutil.Process(downloader_pid).open_files()}
    for path in map(Path, seen):
        if path.suffix == ".incomplete":
            path.unlink(missing_ok=True)  # a finished file has been renamed


if __name__ == "__main__":
    _run_cleaner(int(sys.argv[1]))
    os._exit(0)
