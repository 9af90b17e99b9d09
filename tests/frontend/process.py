"""A frontend in a process of its own, as the launcher runs it."""

import contextlib
import subprocess
import sys

from tests.frontend.site import MODEL, Client, listen

_PROGRAM = """
import socket, sys, uvloop
from tokenyard.frontend.server import serve
from tokenyard.frontend.settings import FrontendSettings, ModelSettings
from tokenyard.protocol.shared_counters import SharedCounters

settings = FrontendSettings([ModelSettings(*sys.argv[2:4])], sys.argv[4])
uvloop.run(serve(settings, socket.socket(fileno=int(sys.argv[1])), *map(SharedCounters, map(int, sys.argv[5:]))))
assert not {"torch", "transformers", "ray"} & sys.modules.keys()
"""


@contextlib.contextmanager
def frontend_in_a_process(folder, router_address, counters=None, ulimit=""):
    """Yields the frontend's process and a client. `ulimit` has arguments for the shell's command of that name."""
    with listen() as listening:
        command = [sys.executable, "-c", _PROGRAM, str(listening.fileno()), MODEL, folder, router_address]
        shared = [] if counters is None else [counters]
        command += map(str, shared)
        shell = ["sh", "-c", f'ulimit {ulimit} && exec "$@"', "sh"] if ulimit else []
        process = subprocess.Popen([*shell, *command], pass_fds=[listening.fileno(), *shared])
        client = Client(listening.getsockname()[1])
    with process, client.openai:
        try:
            yield process, client
        finally:
            process.kill()
