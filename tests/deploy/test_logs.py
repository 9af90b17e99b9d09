import json
import subprocess
import sys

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
