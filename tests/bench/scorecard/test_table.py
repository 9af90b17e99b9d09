"""The scorecard's table, from given samples."""

import pytest

from tokenyard.bench.scorecard import samples
from tokenyard.bench.scorecard.rows import ROW_GROUPS, ROWS, Probe, turns
from tokenyard.bench.scorecard.samples import Machine, Sample
from tokenyard.bench.scorecard.table import markdown
from tokenyard.protocol.errors import SetupError

OURS, THEIRS = Probe("plain", "single"), Probe("llama-f16", "single")
X = "\N{MULTIPLICATION SIGN}"


def cells(row, entries, peers=()):
    headings, _, line, *_ = (line.strip("|").split(" | ") for line in markdown([ROWS[row]], entries, peers).split("\n"))
    return {heading.strip(): cell.strip() for heading, cell in zip(headings, line, strict=True)}


def series(probe, *values, demand=None):
    return [Sample(probe, run, value, demand) for run, value in enumerate(values)]


def test_a_row_has_the_medians_their_ratio_and_the_shares():
    runs = series(OURS, 75, 120, 82.5, demand=7e9) + series(THEIRS, 50, 60, 55, demand=5e9)
    assert cells("single", [Machine(8e9, 1e11), *runs, Machine(1e10, 1e11)]) == {
        "Work": "`single`",
        "Tokenyard": "82.5",
        "Against": "55.0 (llama.cpp, F16)",
        "Ratio": f"1.50{X}",
        "Each run": "1.50, 2.00, 1.50",
        "Bar": f"≥ 1.4{X}",
        "Verdict": "met",
        "Share of the machine": "70% and 50% of bandwidth",
    }


@pytest.mark.parametrize(
    ("row", "ours", "verdict"),
    [("batch", 199, "**missed**"), ("token-cpu", 69, "met"), ("token-cpu", 71, "**missed**"), ("start", 19, "met")],
)
def test_a_rate_has_to_reach_its_bar_and_a_cost_to_stay_under_it(row, ours, verdict):
    assert cells(row, series(ROWS[row].ours, ours) + series(ROWS[row].against, 100))["Verdict"] == verdict


def test_a_row_of_gaps_reads_them_from_the_runs_that_gave_the_rates():
    ours, theirs = ROWS["mixed"].ours, ROWS["mixed"].against
    runs = [Machine(1e10, 1e11), Sample(ours, 0, 90, gap_p99_ms=150), Sample(theirs, 0, 30, gap_p99_ms=100)]
    gaps, rates = cells("gap-mixed", runs), cells("mixed", runs)
    assert (gaps["Tokenyard"], gaps["Ratio"], gaps["Verdict"]) == ("150.0 ms", f"1.50{X}", "**missed**")
    assert (rates["Ratio"], rates["Verdict"], rates["Share of the machine"]) == (f"3.00{X}", "met", "")


def test_only_runs_that_both_sides_finished_are_compared():
    row = cells("single", [*series(OURS, 60, 1000, 2000), *series(THEIRS, 30), Sample(THEIRS, 1, failure="broke")])
    assert (row["Ratio"], row["Verdict"]) == (f"2.00{X}", "met; 1 failed")


def test_a_row_without_figures_says_why():
    assert cells("single", series(OURS, 60))["Verdict"] == "skipped: no `--llama-f16`"
    assert cells("single", [], peers=["llama-f16"])["Verdict"] == "not run"
    assert cells("single", [Sample(THEIRS, 0, failure="<b>|*")])["Verdict"] == r"failed: \<b\>\|\*"


def test_rows_share_their_runs_and_each_workload_is_done_with_before_the_next():
    probes = turns(ROW_GROUPS[0])
    works = ["single"] * 3 + ["batch"] * 4 + ["prefix"] * 3 + ["mixed"] * 2 + ["rewrite"] * 2
    assert [probe.work for probe in probes] == works
    assert len(set(probes)) == len(probes)


def test_samples_come_back_from_their_file(tmp_path):
    entries = [Machine(2e10, 1e11), Sample(OURS, 1, 60.5, 0.7), Sample(THEIRS, 1, failure="broke")]
    for entry in entries:
        samples.append(tmp_path / "results", entry)
    assert samples.read(tmp_path / "results") == entries


def test_a_file_of_something_else_is_refused(tmp_path):
    (tmp_path / "notes.md").write_text("# Notes\n")
    with pytest.raises(SetupError, match="does not hold this command's results"):
        samples.read(tmp_path / "notes.md")
