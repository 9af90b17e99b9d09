import json

import pytest

from tokenyard.bench.trace import Request, Trace, read_trace
from tokenyard.protocol.errors import SetupError


def line(timestamp=0, input_length=1000, output_length=5, hash_ids=(1, 2), **more):
    fields = {"timestamp": timestamp, "input_length": input_length, "output_length": output_length}
    return json.dumps(fields | {"hash_ids": hash_ids} | more)


@pytest.fixture
def read(tmp_path):
    def read(text, encoding="utf-8", **options):
        (path := tmp_path / "trace.jsonl").write_bytes(text.encode(encoding))
        return read_trace(path, kv_tokens=10_000, **options)

    return read


@pytest.mark.parametrize(
    "text",
    [
        f"{line(0)}\n{line(7)}\n",
        f"\ufeff{line(0)}\r\n{line(7)}",
        f"\n{line(0)}\n  \n\n {line(7)}\t\n\n",
        f"{line(7)}\n{line(0)}\n",
        f"{line(0.0, 1000.0, '5')}\n{line(7, session='a')}\n",
    ],
    ids=["plain", "from Windows", "blank lines", "unsorted", "other spellings and fields"],
)
def test_a_trace_reads_the_same_however_it_was_saved(read, text):
    assert read(text) == Trace([Request(0, 1000, 5, [1, 2]), Request(7, 1000, 5, [1, 2])], 512)


@pytest.mark.parametrize(
    ("bad", "expected_error"),
    [
        (line()[:-9], "truncated"),
        ('{"timestamp": 0}', "input_length"),
        (line(input_length=0), "input_length"),
        (line(output_length=-1), "output_length"),
        (line(timestamp="noon"), "timestamp"),
        (line(timestamp="nan"), "timestamp"),
        (f"[{line()}]", "one JSON object"),
        (line(hash_ids=[1, 2, 3]), "--block-size"),
        (line(output_length=9000), "--kv-tokens"),
    ],
)
def test_a_bad_line_is_named_with_its_fault(read, bad, expected_error):
    with pytest.raises(SetupError, match=f"^[^\n]*trace.jsonl, line 3: .*{expected_error}.*$"):
        read(f"{line()}\n\n{bad}\n{line()}")


def test_a_file_that_holds_no_trace_is_refused(read, tmp_path):
    with pytest.raises(SetupError, match="no requests"):
        read("\n")
    with pytest.raises(SetupError, match="UTF-8"):
        read(line(), encoding="utf-16")
    with pytest.raises(SetupError, match="Cannot read"):
        read_trace(tmp_path / "missing", kv_tokens=1)


def test_the_block_size_is_the_traces_own_unless_it_is_given(read):
    assert read(line(input_length=100, hash_ids=list(range(7)))).block_size == 16
    assert read(line(input_length=100, hash_ids=[1])).block_size == 512
    assert read(line(input_length=100, hash_ids=list(range(10))), block_size=10).block_size == 10
