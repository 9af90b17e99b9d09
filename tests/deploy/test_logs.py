import contextlib
import json
import os
import re
import select
import socket
import subprocess
import sys

import pytest

PROGRAM = """
import logging, sys
from tokenyard.deploy.logs import LogStyle, log_as
log_as("worker-1", LogStyle(sys.argv[1]))
log = logging.getLogger("tokenyard.test")
log.debug("Hidden")
try:
    1 / 0
except ZeroDivisionError:
    log.exception("Said %s", '"two\\nlines"', extra={"request_id": "r1"})
"""


def logged(form):
    return subprocess.run([sys.executable, "-c", PROGRAM, form], capture_output=True, text=True).stderr.splitlines()


def test_a_record_is_one_line_of_json_with_its_request_and_traceback():
    [line] = map(json.loads, logged("json"))
    assert (line["level"], line["process"], line["request_id"]) == ("error", "worker-1", "r1")
    assert line["message"] == 'Said "two\nlines"'
    assert line["traceback"].endswith("division by zero")


def test_text_names_the_process_and_the_request():
    assert " ERROR worker-1 [r1]: Said " in logged("text")[0]


REQUEST = """
import logging
from tokenyard.deploy.logs import LogStyle, log_as
from tokenyard.frontend.asgi.request_line import RequestLine
log_as("frontend", LogStyle("json"))
line = RequestLine("POST", "/v1/completions", 429, "search", 1.5, error="OverLimit")
logging.getLogger("tokenyard.test").info(line, extra={"request_id": "r1"})
"""


def test_a_requests_figures_are_fields_of_its_json_line():
    line = json.loads(subprocess.run([sys.executable, "-c", REQUEST], capture_output=True).stderr)
    assert line["message"] == "POST /v1/completions status=429 key=search error=OverLimit total_ms=1.5"
    assert {"request_id": "r1", "key": "search", "status": 429, "total_ms": 1.5}.items() <= line.items()


FLOOD = """
import logging, sys
from tokenyard.deploy.logs import LogStyle, log_as
log_as("frontend", LogStyle())
for number in range(3000):
    logging.getLogger("tokenyard.test").info("%d %s", number, "x" * 1000)
print("Not through the log", file=sys.stderr)
print("done", flush=True)
sys.stdin.read()
"""


@contextlib.contextmanager
def flooding(kind):
    """A process that has logged 3 MB to a reader that has yet to read any, and that reader's end."""
    pairs = {"pipe": os.pipe, "terminal": os.openpty, "socket": lambda: [end.detach() for end in socket.socketpair()]}
    ours, theirs = pairs[kind]()
    command = [sys.executable, "-c", FLOOD]
    with (
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=theirs) as process,
        os.fdopen(ours) as log,
    ):
        try:
            assert select.select([process.stdout], [], [], 60)[0] and process.stdout.readline() == b"done\n"
            assert os.get_blocking(theirs)  # as the other programs that write there expect
            yield process, log
        finally:
            os.close(theirs)
            process.kill()


@pytest.mark.parametrize("kind", ["pipe", "socket", "terminal"])
def test_a_reader_that_stalls_holds_nothing_up_and_is_told_how_many_lines_it_lost(kind):
    with flooding(kind) as (_, log):
        numbers = []
        while not (lost := re.search(r"(\d+) lines of this log were lost", line := log.readline())):
            numbers.append(int(re.fullmatch(r"\S+ INFO frontend: (\d+) x{1000}\n", line)[1]))
    assert numbers == list(range(3001 - int(lost[1])))


def test_a_process_exits_though_its_log_is_never_read():
    with flooding("pipe") as (process, _):
        process.stdin.close()
        assert process.wait(30) == 0
