"""The previous release's end-to-end tests, unchanged and in its own environment, against this checkout's server."""

from xml.etree import ElementTree

import pytest

from tests.upgrade.test_release import RELEASE

FILES = ["sdk", "agents", "admission", "models", "components", "failover", "scaling"]

LISTED = {
    "test_the_flags_reach_the_frontend": "because --tool-parser says so",  # a log line's words
    "test_infill_gives_transformers_greedy_tokens_under_a_grammar_or_not": "At index 4 diff",  # a Gemma's BOS
}
"""The tests that a change in CHANGELOG.md fails, each with the part of its error that shows the change."""


def test_its_tests_start_this_checkouts_server(previous):
    code = "import os, tests.e2e.fleet as fleet; os.execv(fleet.TOKENYARD, ['tokenyard', '--version'])"
    assert previous.python("-c", code, capture_output=True).stdout == f"tokenyard {RELEASE}\n"


@pytest.mark.parametrize("name", FILES)
def test_only_changes_in_the_changelog_fail_its_tests(previous, name, tmp_path):
    report = tmp_path / "report.xml"
    previous.python("-m", "pytest", "--tb=short", f"--junitxml={report}", f"tests/e2e/test_{name}.py")
    assert_only_listed_tests_fail(report)


def assert_only_listed_tests_fail(report):
    cases = ElementTree.parse(report).findall(".//testcase")
    assert cases
    problems = {
        case.get("name"): each.get("message")
        for case in cases
        for each in case
        if each.tag in ("failure", "error", "skipped")
    }
    expected = {case.get("name") for case in cases} & LISTED.keys()
    assert problems.keys() == expected
    assert [test for test in expected if LISTED[test] not in problems[test]] == []
