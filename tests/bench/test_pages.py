"""The HTML reports."""

import json
import re
from html.parser import HTMLParser

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.bench.server_double import event, healthy, streaming
from tokenyard.bench.loadtest.terminal import LATENCIES
from tokenyard.bench.pages.charts import durations, linear

MARKUP = "</style><script>alert(1)</script><img src=x> {{ 7 * 7 }} &amp;"


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.text = [], set(), ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        self.attributes |= dict(attrs).keys()

    def handle_data(self, data):
        self.text += data


@pytest.mark.parametrize("flags", ["--workload single --runs 2", "--max-concurrency 1 --num-prompts 3"])
def test_a_report_needs_nothing_else_and_a_servers_words_stay_text(serve, bench, tmp_path, flags):
    async def fail_once(request, body):
        return await (streaming(lambda _: [event(error=MARKUP)]) if len(server.prompts) == 1 else healthy)(
            request, body
        )

    server = serve(fail_once, models=[{"id": MARKUP}])
    bench(f"{server.url} {flags} --report {tmp_path}/report.html")
    page = Page(tmp_path / "report.html")
    assert f"serves {MARKUP}" in page.text
    assert f"error event: {MARKUP}" in page.text
    assert "Output tokens/s" in page.text
    assert {"script", "img", "link"}.isdisjoint(page.tags)
    assert {"src", "href"}.isdisjoint(page.attributes)
    assert "url(" not in page.text


def test_a_sweep_has_a_point_for_each_load_and_plots_for_each_stage(serve, bench, tmp_path):
    bench(f"{serve().url} --max-concurrency 1,2,4 --num-prompts 4 --goodput ttft:500 --report {tmp_path}/report.html")
    tags = Page(tmp_path / "report.html").tags
    lines = 2 + 1 + 4 * 2  # requests and goodput, tokens, and two percentiles of each latency
    assert (tags.count("circle"), tags.count("svg")) == (3 * lines, 6 + 3 * 4)


def test_a_sweeps_table_has_each_loads_latencies(serve, bench, tmp_path):
    files = f"--report {tmp_path}/report.html --result-filename {tmp_path}/results.json"
    bench(f"{serve().url} --max-concurrency 1,2 --num-prompts 4 {files}")
    table = (tmp_path / "report.html").read_text().partition("<h2>Figures</h2>")[2].partition("</table>")[0]
    heads, *rows = (re.findall("<t[hd].*?>(.*?)</t[hd]>", row) for row in table.split("<tr>")[1:])
    for row, stage in zip(rows, json.loads((tmp_path / "results.json").read_text())["stages"], strict=True):
        cells = dict(zip(heads, row, strict=True))
        for name, label in LATENCIES.items():
            assert cells[f"{label}, ms<br>p50 / p99"] == "{p50:,.1f} / {p99:,.1f}".format(**stage[f"{name}_ms"])


@pytest.mark.parametrize("axis_for", [linear, durations])
@given(values=st.lists(st.just(0.0) | st.floats(1e-6, 1e9), max_size=5))
def test_an_axis_holds_its_values_and_has_a_few_ticks(axis_for, values):
    axis = axis_for("", values)
    assert all(0 <= axis.place(value) <= 1 + 1e-9 for value in [*values, *axis.ticks])
    assert 2 <= len(axis.ticks) <= 12
