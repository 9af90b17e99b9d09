"""A frontend in a process of its own, as the launcher runs it."""

import contextlib
import os
import subprocess
import sys

from tests.frontend.site import MODEL, Client, listen

_PROGRAM = """
import socket, sys, uvloop
from tokenyard.frontend.server import serve
from tokenyard.frontend.settings import FrontendSettings, ModelSettings

settings = FrontendSettings([ModelSettings(*sys.argv[2:4])], sys.argv[4])
uvloop.run(serve(settings, socket.socket(fileno=int(sys.argv[1]))))
assert not {"torch", "transformers", "ray"} & sys.modules.keys()
"""


@contextlib.contextmanager
def frontend_in_a_process(folder, router_address, **environment):
    with listen() as listening:
        command = [sys.executable, "-c", _PROGRAM, str(listening.fileno()), MODEL, folder, router_address]
        process = subprocess.Popen(command, pass_fds=[listening.fileno()], env=os.environ | environment)
        client = Client(listening.getsockname()[1])
    with process, client.openai:
        try:
            yield process, client
        finally:
            process.kill()
