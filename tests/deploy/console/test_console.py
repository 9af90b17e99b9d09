"""`tokenyard status`, `chat` and `drain`, as processes, against a frontend with scripted workers."""

import contextlib
import json
import os
import pty
import re
import select
import signal
import subprocess

import pytest
from msgspec.structs import replace

from tests.e2e.fleet import TOKENYARD
from tests.frontend import site as site_module
from tests.frontend.families import serving, with_markers, with_template
from tests.frontend.images.pictures import SEEING, noise, saved
from tests.frontend.site import ADAPTING, CARD, MODEL, running_site
from tests.waiting import wait_until
from tokenyard.frontend.settings import Access
from tokenyard.protocol.routing import Occupancy

HOSTILE = "\x1b]0;owned\x07\x9b2J[bold red]hi[/nothing] :smile:"
TAMED = r"\x1b]0;owned\x07\x9b2J[bold red]hi[/nothing] :smile:"


def environment(site, **variables):
    return os.environ | {"TOKENYARD_URL": f"http://127.0.0.1:{site.port}", "TERM": "xterm", **variables}


def run(site, *arguments, input="", **variables):
    command, variables = [TOKENYARD, *arguments], environment(site, **variables)
    return subprocess.run(command, input=input, capture_output=True, text=True, env=variables, timeout=60)


class Terminal(contextlib.AbstractContextManager):
    """A command on a pseudo-terminal."""

    def __init__(self, site, *arguments):
        self._keyboard, far_end = pty.openpty()
        streams = dict.fromkeys(["stdin", "stdout", "stderr"], far_end)
        self.process = subprocess.Popen([TOKENYARD, *arguments], env=environment(site, COLUMNS="100"), **streams)
        os.close(far_end)
        self._unread = b""

    def shows(self, text):
        """Waits for `text`, and returns all that has come since the last call, up to its end."""

        def has_come():
            if select.select([self._keyboard], [], [], 0)[0]:
                with contextlib.suppress(OSError):  # the command has ended
                    self._unread += os.read(self._keyboard, 1 << 16)
            return text.encode() in self._unread

        wait_until(has_come)
        before, _, self._unread = self._unread.partition(text.encode())
        return before.decode() + text

    def answer_prompt(self, keys):
        self.shows("> ")
        self.press(keys)

    def press(self, keys):
        os.write(self._keyboard, keys.encode())

    def interrupt(self):
        self.process.send_signal(signal.SIGINT)

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        os.close(self._keyboard)


def test_status_shows_each_workers_load_and_cache_and_its_names_stay_text(site, monkeypatch):
    load = Occupancy(3, 12, blocks_total=1000, blocks_in_use=250, blocks_fetched=7, blocks_cached=500)
    monkeypatch.setattr(site_module, "Occupancy", lambda **_: load)
    site.add_worker(replace(CARD, fallbacks=("attend", HOSTILE)), model=HOSTILE, role="decode")
    wait_until(lambda: all(worker["waiting"] for worker in site.get("/fleet").json["workers"]))
    status = run(site, "status")
    assert status.returncode == 0
    heading, _, row, _, other_heading, _, _, fallbacks = status.stdout.splitlines()
    assert heading == f"{MODEL}: 1 of 1 ready, 3 running, 12 waiting"
    assert row.split() == ["w0", "both", "ready", "localhost", "3", "12", "25.0%", "50.0%", "7"]
    assert other_heading.startswith(TAMED)
    assert fallbacks == f"w1 falls back to plain torch for attend, {TAMED}"
    assert json.loads(run(site, "status", "--json").stdout) == site.get("/fleet").json


def test_status_exits_with_3_for_a_model_with_no_worker_and_1_for_no_server(model):
    with running_site(model) as site:
        status = run(site, "status")
    assert (status.returncode, status.stdout) == (3, f"{MODEL}: no workers\n")
    status = run(site, "status")
    assert status.returncode == 1
    assert re.fullmatch("Error: No server answers at .*\n", status.stderr)


def test_watching_follows_the_fleet_and_outlasts_the_server(model):
    with contextlib.ExitStack() as later:
        with running_site(model) as site:
            terminal = later.enter_context(Terminal(site, "status", "--watch"))
            terminal.shows("no workers")
            site.add_worker()
            terminal.shows("1 of 1 ready")
        terminal.shows("No server answers")
        terminal.interrupt()
        assert terminal.process.wait(30) == 0


def test_piped_input_is_one_message_and_only_the_answer_comes_out_as_text(site):
    site.say(f"{HOSTILE}\r\n\tmore")
    chat = run(site, "chat", "--system", "Be brief.", input="\ufeffTwo\nlines\n")
    assert (chat.returncode, chat.stdout, chat.stderr) == (0, f"{TAMED}\n\tmore\n", "")
    assert re.search("system\nBe brief.*user\nTwo\nlines<", site.prompt, re.DOTALL)


def test_reasoning_and_a_cut_are_told_apart_from_the_answer(model):
    with serving(with_template(model, "qwen3", tokenizer=with_markers(model.tokenizer, True))) as site:
        site.say(f"<think>\n{HOSTILE}\n</think>\n\nOne two three")
        chat = run(site, "chat", "--max-tokens", str(len(site.workers[0].script) - 1), input="Count")
    assert chat.stdout == "One two\n"
    assert chat.stderr.split("\n\n") == [TAMED, "The answer was cut off at the length limit.\n"]


def test_a_conversation_goes_on_after_ctrl_c_and_after_an_error(site):
    [worker] = site.workers
    site.say("One two three")
    worker.pause_at = 2
    with Terminal(site, "chat") as terminal:
        terminal.answer_prompt("Alpha\n")
        terminal.shows("One two")
        terminal.interrupt()
        terminal.shows("Stopped.")
        wait_until(lambda: not worker.runs)
        terminal.answer_prompt("Bravo\n")
        terminal.shows("One two")
        site.fail(worker, HOSTILE)
        terminal.shows(f"Error: {TAMED}")
        worker.pause_at = None
        terminal.answer_prompt("Charlie\n")
        assert "One two three" in terminal.shows("tokens/s")
        assert re.search("Alpha.*One two<.*Bravo.*Charlie", site.prompt, re.DOTALL)
        terminal.answer_prompt("/new\n")
        terminal.answer_prompt("Delta\n")
        terminal.shows("tokens/s")
        assert "Alpha" not in site.prompt
        terminal.answer_prompt("\x04")
        assert terminal.process.wait(30) == 0


def test_a_bracketed_paste_waits_for_enter_and_is_one_message(site):
    site.say("Done.")
    with Terminal(site, "chat") as terminal:
        terminal.shows("\x1b[?2004h")  # which asks the terminal for the brackets
        terminal.answer_prompt("\x1b[200~    if a:\r\r\tb()\r/new\r\x1b[201~")
        terminal.shows("/new")
        terminal.press("Fix this.\r")
        terminal.shows("tokens/s")
    assert "user\n    if a:\n\n\tb()\n/new\nFix this.<" in site.prompt


def test_a_paste_with_no_brackets_is_one_message_too(site):
    site.say("Done.")
    with Terminal(site, "chat") as terminal:
        terminal.answer_prompt("Fix this:\r\rif a:\r\tb()\r")
        terminal.shows("tokens/s")
    assert "user\nFix this:\n\nif a:\n\tb()<" in site.prompt


@pytest.mark.parametrize(
    ("arguments", "input", "expected_error"),
    [
        (["--model", "other"], "Hi", f"is not served here. Ask for: {MODEL}"),
        ([], " \n", "The input is empty"),
        (["--url", "localhost:8000"], "Hi", "is not a URL like"),
        (["--api-key", "clé"], "Hi", "printable ASCII"),
    ],
)
def test_a_mistake_gets_one_line(site, arguments, input, expected_error):
    chat = run(site, "chat", *arguments, input=input)
    [line] = chat.stderr.splitlines()
    assert (chat.returncode, chat.stdout) == (1, "")
    assert expected_error in line


def test_each_command_sends_its_key_and_names_the_flag_when_that_will_not_do(model):
    with running_site(model, access=Access(["user", "other"], ["root"])) as site:
        worker = site.add_worker()
        site.say("Come in.")
        assert "asks for a key. Give it with --api-key" in run(site, "status").stderr
        assert "does not accept this key" in run(site, "chat", "--api-key", "guess", input="Hi").stderr
        assert run(site, "chat", input="Hi", TOKENYARD_API_KEY="user other").stdout == "Come in.\n"
        assert run(site, "status", VLLM_API_KEY="user").returncode == 0
        assert "does not accept" in run(site, "status", VLLM_API_KEY="user", TOKENYARD_API_KEY="guess").stderr
        assert "Give it with --admin-key" in run(site, "drain", "w0").stderr
        assert "admin key" in run(site, "drain", "w0", "--api-key", "user").stderr
        assert not worker.draining
        assert run(site, "drain", "w0", "--admin-key", "root", TOKENYARD_API_KEY="user").returncode == 0
        wait_until(lambda: worker.draining)


def test_chat_attaches_images_by_flag_and_by_command(vision_model, tmp_path):
    files = {tmp_path / "first.png": saved(noise(80, 10, 1)), tmp_path / "Screen Shot.png": saved(noise(80, 10, 2))}
    for path, data in files.items():
        path.write_bytes(data)
    first, second = files
    with running_site(vision_model) as site:
        worker = site.add_worker(SEEING)
        site.say("Noise.")
        with Terminal(site, "chat", "--image", str(first)) as terminal:
            terminal.answer_prompt("/image missing.png\n")
            terminal.shows("Cannot read missing.png: No such file")
            terminal.answer_prompt(f"/image '{second}' \n")
            terminal.shows("next message")
            terminal.answer_prompt("What?\n")
            terminal.shows("Noise.")
        assert [image.data for image in worker.requests[-1].prompt.images] == list(files.values())


def test_chat_picks_an_adapter_by_flag_and_by_command(empty_site):
    worker = empty_site.add_worker(ADAPTING)
    empty_site.serve_adapters(sql="a1", poet="b2")
    empty_site.say("Done.")
    with Terminal(empty_site, "chat", "--model", "sql") as terminal:
        terminal.answer_prompt("First\n")
        terminal.shows("Done.")
        terminal.answer_prompt("/model\n")
        terminal.shows(f"{MODEL}, sql, poet")
        terminal.answer_prompt("/model poet\n")
        terminal.answer_prompt("Second\n")
        terminal.shows("Done.")
    assert [request.prompt.adapter for request in worker.requests] == ["a1", "b2"]
