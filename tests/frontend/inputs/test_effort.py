"""Every standard level of effort works with every template."""

import typing

import pytest
from openai.types import ReasoningEffort

from tests.frontend.families import ASK, TEMPLATES, with_template
from tests.frontend.inputs.test_templates import rendered
from tokenyard.frontend.core.errors import InvalidRequest
from tokenyard.frontend.inputs.reshaping.effort import LEVELS


def prompt(model, name, effort):
    return rendered(with_template(model, name), [ASK], reasoning_effort=effort)[0]


@pytest.mark.parametrize("name", [name for name in TEMPLATES if "reasoning_effort" in TEMPLATES[name]])
def test_no_template_refuses_a_level_of_openais(model, name):
    assert typing.get_args(typing.get_args(ReasoningEffort)[0]) == LEVELS
    assert all(ASK["content"] in prompt(model, name, level) for level in LEVELS)


@pytest.mark.parametrize(
    ("name", "asked", "shown"),
    [
        ("qwen3_8", "high", "effort is set to xhigh"),
        ("qwen3_8", "minimal", "effort is set to low"),
        ("qwen3_8", "none", "<think>\n\n</think>"),
        ("qwen3_8", "off", "<think>\n\n</think>"),
        ("mistral_medium_3_5", "medium", '"reasoning_effort": "high"'),
        ("mistral_medium_3_5", "minimal", '"reasoning_effort": "high"'),
        ("mistral_medium_3_5", "none", '"reasoning_effort": "none"'),
        ("mistral_large_4", "none", '"reasoning_effort": "low"'),
        ("mistral_large_4", "default", '"reasoning_effort": "high"'),
        ("deepseekv4_1_flash", "minimal", "50"),
        ("glm5_3", "minimal", "Effort: Low"),
        ("glm5_3", "medium", "Effort: High"),
        ("glm5_3", "xhigh", "Effort: Max"),
    ],
)
def test_a_template_gets_the_nearest_level_that_it_knows(model, name, asked, shown):
    assert shown in prompt(model, name, asked)


def test_a_level_that_is_not_standard_is_left_to_the_template(model):
    with pytest.raises(InvalidRequest, match="Unexpected reasoning effort hihg"):
        prompt(model, "qwen3_8", "hihg")
