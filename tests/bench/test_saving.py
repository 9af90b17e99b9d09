"""No finished measurement is lost, and no file that the user already has."""

import json
import os
import pty
import resource
import signal
import stat

import pytest

from tests.bench.process import bench_process
from tests.bench.server_double import healthy, overloaded, silent
from tests.waiting import until, wait_until
from tokenyard.protocol.errors import SetupError

MODES = ["--workload single", "--num-prompts 2"]


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def contents(folder):
    return {path.name: path.read_text() for path in folder.iterdir()}


def stalling(serve, answers):
    async def answer(request, body):
        return await (healthy if len(server.prompts) <= answers else silent)(request, body)

    return (server := serve(answer))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_an_interrupted_comparison_reports_its_finished_runs(serve, tmp_path, number):
    server = stalling(serve, answers=2 * 8)
    files = "--result-filename out.json --report out.html"
    with bench_process(f"{server.url} --workload single --runs 50 {files}", text=True) as process:
        wait_until(lambda: len(server.prompts) > 2 * 8)
        process.send_signal(number)
        table = process.communicate(timeout=30)[0]
    results = json.loads((tmp_path / "out.json").read_text())
    assert (process.returncode, len(results["runs"]), results["whole"]) == (1, 2, False)
    assert "Medians of 2 runs" in table
    assert "first 2 of its 50 runs" in (tmp_path / "out.html").read_text()


def test_a_sweep_keeps_its_stages_however_often_it_is_told_to_stop(serve, tmp_path):
    def has_saved():
        process.terminate()
        return (tmp_path / "out.json").exists()

    server = stalling(serve, answers=4)
    with bench_process(f"{server.url} --max-concurrency 1,2,3 --num-prompts 2 --result-filename out.json") as process:
        wait_until(lambda: len(server.prompts) > 4)
        wait_until(has_saved, poll_s=0.001)
    results = json.loads((tmp_path / "out.json").read_text())
    assert ([stage["completed"] for stage in results["stages"]], results["whole"]) == ([2, 2, 0], False)


def test_under_nohup_a_hangup_ends_nothing(serve):
    async def hang_up(request, body):
        await until(lambda: processes)
        processes[0].send_signal(signal.SIGHUP)
        return await healthy(request, body)

    def ignore_hangups():
        signal.signal(signal.SIGHUP, signal.SIG_IGN)

    processes = []
    with bench_process(f"{serve(hang_up).url} --workload single", preexec_fn=ignore_hangups) as process:
        processes.append(process)
        assert process.wait(30) == 0


@pytest.mark.parametrize(("mode", "open_output"), [(MODES[0], os.pipe), (MODES[1], os.pipe), (MODES[1], pty.openpty)])
def test_the_files_are_written_when_nobody_reads_the_output(serve, tmp_path, mode, open_output):
    reader, writer = open_output()
    os.close(reader)
    files = "--result-filename out.json --report out.html"
    with bench_process(f"{serve().url} {mode} {files}", stdout=writer, stderr=writer) as process:
        os.close(writer)
        assert process.wait(30) == 0
    assert json.loads((tmp_path / "out.json").read_text())["whole"]
    assert "Output tokens/s" in (tmp_path / "out.html").read_text()


@pytest.mark.parametrize("mode", MODES)
def test_a_rerun_that_fails_keeps_the_results_that_it_replaces(serve, bench, tmp_path, mode):
    flags = f"{mode} --result-filename out.json --report out.html"
    bench(f"{serve().url} {flags}")
    bench(f"{serve().url} {flags}")
    good = contents(tmp_path)
    assert good.keys() == {"out.json", "out.html"}
    assert "replaced is kept as out.1.json" in bench(f"{serve(overloaded).url} {flags}").stderr
    bench(f"{serve(overloaded).url} {flags}")
    now = contents(tmp_path)
    assert (now["out.1.json"], now["out.1.html"]) == (good["out.json"], good["out.html"])
    assert "Too busy" in now["out.json"]


@pytest.mark.parametrize(
    "flags",
    [
        "--trace old --result-filename old",
        "--trace old --report link",
        "--result-filename new --report ../{folder}/new",
    ],
)
def test_two_flags_may_not_name_one_file(serve, bench, tmp_path, flags):
    server = serve()
    (tmp_path / "old").write_text("Mine")
    (tmp_path / "link").hardlink_to("old")
    with pytest.raises(SetupError, match="both name"):
        bench(f"{server.url} {flags.format(folder=tmp_path.name)}")
    assert not server.bodies


def test_a_write_that_stops_halfway_leaves_the_old_file_and_prints_the_results(serve, tmp_path):
    def allow_only_short_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))

    (tmp_path / "out.json").write_text("Old")
    arguments = f"{serve().url} --num-prompts 2 --result-filename out.json --json"
    variables = os.environ | {"PYTHONDONTWRITEBYTECODE": "1"}  # or the limit would cut those files short too
    with bench_process(arguments, preexec_fn=allow_only_short_files, env=variables) as process:
        assert json.loads(process.communicate(timeout=30)[0])["completed"] == 2
    assert (process.returncode, contents(tmp_path)) == (1, {"out.json": "Old"})


def test_a_file_keeps_its_permissions_and_links_and_a_pipe_stays_a_pipe(serve, bench, tmp_path):
    (private := tmp_path / "private").touch(0o600)
    (tmp_path / "link").symlink_to(private)
    os.mkfifo("pipe")
    with os.fdopen(os.open("pipe", os.O_RDONLY | os.O_NONBLOCK)) as pipe:
        bench(f"{serve().url} --num-prompts 2 --result-filename pipe --report link")
        assert json.load(pipe)["completed"] == 2
    assert ("Output tokens/s" in private.read_text(), stat.S_IMODE(private.stat().st_mode)) == (True, 0o600)
