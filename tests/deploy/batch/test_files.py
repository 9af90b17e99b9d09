"""What is taken as an input, and what an output that is already there is trusted to say."""

import contextlib
import json
import os

import msgspec
import pytest

from tests.deploy.batch.files import completion, custom_ids, results, write
from tokenyard.deploy.batch.input_file import InputFile
from tokenyard.deploy.batch.output_file import OutputFile, Response, Result
from tokenyard.protocol.errors import SetupError

REQUESTS = [completion(0), completion(1, prompt="é\u2028🦀"), completion(2)]


@pytest.fixture
def source(tmp_path):
    return InputFile(write(tmp_path / "in.jsonl", REQUESTS))


@pytest.fixture
def path(tmp_path, source):
    """An output with the results of r1, which is an error, and then of r0."""
    path = tmp_path / "out.jsonl"
    first, second, _ = source.requests(without=())
    with opened(path, source) as output:
        output.append(result_of(second, {"message": "é"}))
        output.append(result_of(first))
    return path


def opened(*arguments, **options):
    return contextlib.closing(OutputFile(*arguments, **options))


def result_of(request, error=None):
    return Result(request.result_id, request.custom_id, Response(200, "", msgspec.Raw(b"{}")), error)


def test_an_input_is_the_same_however_it_was_saved(source, tmp_path):
    lines = [json.dumps(request, ensure_ascii=False, separators=(",", ":")) for request in REQUESTS]
    (tmp_path / "saved").write_bytes(("\ufeff" + "\r\n \r\n\ufeff".join(lines)).encode())
    assert list(InputFile(tmp_path / "saved").requests(without=())) == list(source.requests(without=()))


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ('{"custom_id": "a",', "one whole JSON object"),
        ('{"custom_id": "a", "body": ' + '{"a":' * 100_000, "one whole JSON object"),
        ([completion(5)], "Expected `object`, got `array`"),
        (completion(5)["body"], "missing required field `custom_id`"),
        (completion(5) | {"custom_id": 5}, r"Expected `str`, got `int` - at `\$.custom_id`"),
        (completion(5) | {"body": "{}"}, r"got `str` - at `\$.body`"),
        (completion(5) | {"method": "GET"}, "'GET', and must be POST"),
        (completion(5) | {"url": "/fleet/w0/drain"}, "must be one of /v1/chat/completions"),
        (completion(5, stream=True), "leave out `stream`"),
        (completion(0, seed=7), "line 1 has the custom_id 'r0' too"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_line_is_named_with_its_fault(tmp_path, line, words):
    (tmp_path / "in").write_text(
        f"{json.dumps(completion(0))}\n\n{line if isinstance(line, str) else json.dumps(line)}"
    )
    with pytest.raises(SetupError, match=f"Line 3: .*{words}"):
        InputFile(tmp_path / "in")


@pytest.mark.parametrize(
    ("contents", "words"),
    [(b"\n", "no requests"), ("{}".encode("utf-16"), "not UTF-8"), (b"x\n" * 1005, r"Line 5: .*And 1,000 more\.$")],
    ids=["empty", "utf-16", "text"],
)
def test_a_file_that_is_no_batch_is_refused(tmp_path, contents, words):
    (tmp_path / "in").write_bytes(contents)
    with pytest.raises(SetupError, match=words):
        InputFile(tmp_path / "in")


@pytest.mark.parametrize("requests", [REQUESTS[:2], REQUESTS[::-1], [*REQUESTS[:2], completion(2, seed=9)]])
def test_an_input_that_changes_during_the_run_stops_it(source, requests):
    write(source.path, requests)
    with pytest.raises(SetupError, match="changed during the run"):
        list(source.requests(without=()))


def test_an_output_cut_at_any_byte_keeps_its_whole_results_and_ends_with_each_once(source, path):
    whole = path.read_bytes()
    for length in range(len(whole) + 1):
        path.write_bytes(whole[:length])
        with opened(path, source) as output:
            assert len(output.done) == whole[: length + 1].count(b"\n")
            for request in source.requests(without=output.done):
                output.append(result_of(request))
        assert sorted(custom_ids(results(path))) == ["r0", "r1", "r2"]


def test_the_zeros_that_a_loss_of_power_leaves_are_cut_off(source, path):
    whole = path.read_bytes()
    path.write_bytes(whole + whole[:5] + bytes(4096))
    OutputFile(path, source).close()
    assert path.read_bytes() == whole


def test_an_edited_output_is_sorted_in_place_behind_its_link_and_with_its_mode(source, path, tmp_path):
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n\r\n"))
    path.chmod(0o600)
    (link := tmp_path / "link").symlink_to(path)
    with opened(link, source) as output:
        output.append(result_of(*source.requests(without=output.done)))
        output.sort()
    assert custom_ids(results(path)) == ["r0", "r1", "r2"]
    assert (link.is_symlink(), path.stat().st_mode & 0o777) == (True, 0o600)
    assert sorted(os.listdir(tmp_path)) == ["in.jsonl", "link", "out.jsonl"]  # noqa: PTH208


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda _: b"my notes", "line 1 is not a result"),
        (lambda _: json.dumps(completion(0)).encode(), "line 1 is not a result"),
        (lambda ours: ours[:50] + b"\n" + ours, "line 1 is not a result"),
        (lambda ours: ours.replace(b"batch_req_1_", b"vllm-"), "another program or release"),
        (lambda ours: ours.replace(b'"r0"', b'"other"') + ours[:50], "line 2 answers the custom_id 'other'"),
        (lambda ours: ours.replace(b'"r0"', b'"r2"'), "line 2 answers another request than 'r2' is on line 3"),
        (lambda ours: ours * 2, "Line 3 .* is a second result for 'r1'"),
    ],
)
def test_an_output_that_is_not_this_inputs_is_refused_and_left_as_it_is(source, path, change, words):
    path.write_bytes(contents := change(path.read_bytes()))
    with pytest.raises(SetupError, match=words):
        OutputFile(path, source, retry_failed="second" not in words)
    assert path.read_bytes() == contents


def test_a_request_that_failed_may_be_mended_and_sent_again(source, path):
    mended = InputFile(write(source.path, [completion(0), completion(1), completion(2)]))
    with pytest.raises(SetupError, match="add --retry-failed"):
        OutputFile(path, mended)
    with opened(path, mended, retry_failed=True) as output:
        assert [request.custom_id for request in mended.requests(without=output.done)] == ["r1", "r2"]
    assert custom_ids(results(path)) == ["r0"]


def test_the_input_under_any_name_is_no_output(source, tmp_path):
    (tmp_path / "soft").symlink_to(source.path)
    (tmp_path / "hard").hardlink_to(source.path)
    for name in ("in.jsonl", "soft", "hard"):
        with pytest.raises(SetupError, match="is the input"):
            OutputFile(tmp_path / name, source)
    assert results(source.path) == REQUESTS


def test_a_pipe_or_a_missing_folder_is_refused(source, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    for path, words in [(pipe, "not a regular file"), (tmp_path / "no/file", "No such file")]:
        with pytest.raises(SetupError, match=words):
            InputFile(path)
        with pytest.raises(SetupError, match=words):
            OutputFile(path, source)


@pytest.mark.parametrize("retry_failed", [False, True], ids=["as it was", "replaced"])
def test_two_runs_cannot_share_an_output(source, path, retry_failed):
    with opened(path, source, retry_failed), pytest.raises(SetupError, match="Another run-batch"):
        OutputFile(path, source)
