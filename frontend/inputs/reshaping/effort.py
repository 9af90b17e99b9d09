"""Maps a standard level of reasoning effort to the nearest that a template knows. Each template knows its own few."""

import functools
import re
from typing import Any

from ...core.errors import InvalidRequest
from ...text.chat_template import ChatMessage, ChatTemplate

LEVELS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
"""The levels that OpenAI and Anthropic define, from the least to the most."""


def with_known_effort(variables: dict[str, Any], template: ChatTemplate) -> dict[str, Any]:
    """Replaces a standard `reasoning_effort` that the template does not know with the nearest that it does.

    Of two that are as near, the higher wins. A request for some reasoning never gets `none`.
    """
    if (wanted := variables.get("reasoning_effort")) not in LEVELS:
        return variables
    known = [level for level in reversed(_known_levels(template)) if level != "none" or wanted == "none"]
    nearest = min(known, key=lambda level: abs(LEVELS.index(level) - LEVELS.index(wanted)), default=wanted)
    return variables | {"reasoning_effort": nearest}


@functools.lru_cache(maxsize=64)  # bounded, since each reload may bring new templates
def _known_levels(template: ChatTemplate) -> list[str]:
    """The levels that a template neither refuses nor replaces with its default, as it would a meaningless word."""

    def prompt(level: str) -> str:
        variables = {"add_generation_prompt": True, "enable_thinking": True, "thinking": True}
        try:
            return template.render([ChatMessage("user", "Hi")], variables | {"reasoning_effort": level})
        except InvalidRequest:
            return ""

    default = prompt("meaningless")
    named = re.findall(r"\w+", default.lower())
    return [level for level in LEVELS if prompt(level) not in ("", default) or level in named]
