"""Renders a conversation with a model's chat template, after reshaping whatever the template would drop or refuse."""

from collections.abc import Sequence
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from ..core.errors import InvalidRequest
from ..core.tools import Toolset
from ..images.loading import Image, ImageUrl
from ..structured.parsing.formats import HERMES
from ..structured.parsing.parser import ParserConfig, ReasoningState
from ..text.chat_template import ChatMessage, ChatTemplate, sentinel
from .model import Model
from .reshaping.effort import with_known_effort
from .reshaping.reasoning import with_inline_reasoning
from .reshaping.repairs import fit_to_template
from .reshaping.tool_specs import tool_specs

_EFFORT_SYNONYMS = {"off": "none", "disabled": "none", "auto": None, "default": None}


class Conversation(Struct, frozen=True):
    """The messages, tools and template variables of a chat request, in any dialect."""

    messages: list[ChatMessage]
    variables: dict[str, Any]  # for the template
    tools: Toolset | None = None
    continues: bool = False  # the prompt ends inside the last message, for the answer to carry it on
    image_urls: Sequence[ImageUrl] = ()  # by the numbers of their marks in the messages
    images: Sequence[Image] = ()  # the same, once they are loaded


def thinking_switches(on: bool) -> dict[str, Any]:
    """The template variables that turn reasoning on or off. Templates use one of two names for the switch."""
    return {"enable_thinking": on, "thinking": on}


def template_variables(effort: str | None, given: dict[str, Any]) -> dict[str, Any]:
    """The variables for a template: those `given`, over those that follow from the reasoning `effort`.

    Most templates know no levels of effort, so the effort also sets the switch for reasoning.
    """
    effort = _EFFORT_SYNONYMS.get(effort or "", effort)
    switches = {"reasoning_effort": effort, **thinking_switches(effort != "none")} if effort else {}
    return {"add_generation_prompt": True, **switches, **given}


def cap_if_off(conversation: Conversation, given: dict[str, Any]) -> int | None:
    """A cap of 0 on reasoning if the request turns it off, since some templates have no switch.

    There is no cap if the client has `given` the switch as a template variable, which is only for the template.
    """
    return 0 if conversation.variables.get("enable_thinking") is False and "enable_thinking" not in given else None


def render(conversation: Conversation, model: Model, field: str) -> tuple[str, ParserConfig]:
    """Returns the prompt's text, and the settings for parsing the answer to it."""
    if (template := model.template_for(conversation.tools is not None)) is None:
        raise InvalidRequest(
            f"{model.name} has no chat template. Use /v1/completions, or serve it with --chat-template.", field
        )
    call_formats, tools = model.call_formats or [HERMES], conversation.tools
    variables = with_known_effort(model.template_variables | conversation.variables, template)
    messages = conversation.messages
    if model.reasoning_format:
        messages = with_inline_reasoning(messages, template, call_formats[0], model.reasoning_format)
    messages = fit_to_template(messages, tools.offered if tools else [], template, call_formats[0], field)
    past_calls = sum(len(message.tool_calls or ()) for message in conversation.messages)
    if tools and template.caps.tools:
        variables = variables | {"tools": tool_specs(tools.offered, template)}
    if conversation.continues:
        prompt, begun = render_open(template, messages, variables, field), messages[-1].content
    else:
        prompt, begun = template.render(messages, variables, field), ""
    reasoning_state = _reasoning_state(prompt, variables, model)
    if reasoning_state and begun.strip():  # the answer has begun, and can reason only if that is what it began with
        format = reasoning_state.format
        thinking = begun.lstrip().startswith(format.opening) and format.closing not in begun
        reasoning_state = replace(reasoning_state, begun=True) if thinking else None
    parsed = tools if tools and (model.call_formats or tools.constrained) else None
    return prompt, ParserConfig(reasoning_state, parsed, call_formats, past_calls)


def render_open(template: ChatTemplate, messages: list[ChatMessage], variables: dict[str, Any], field: str) -> str:
    """Renders the messages up to the end of the last one's text, which it finds by putting a mark there.

    The mark ends with a space. If the template trims that, it would have trimmed the text's own trailing space too.
    """
    *earlier, last = messages
    mark = str(sentinel(1))
    marked = [*earlier, replace(last, content=f"{last.content}{mark} ")]
    prompt, found, rest = template.render(marked, variables | {"add_generation_prompt": False}, field).rpartition(mark)
    if last.tool_calls or not found:
        why = "it has calls" if last.tool_calls else "the model's chat template leaves out its text"
        raise InvalidRequest(f"The last of the `{field}` cannot be continued, because {why}.", field)
    return prompt if rest.startswith(" ") else prompt.rstrip()


def _reasoning_state(prompt: str, variables: dict[str, Any], model: Model) -> ReasoningState | None:
    """Whether the answer starts inside its reasoning, by how the prompt ends. None if it can have no reasoning.

    It starts in reasoning after an opening tag, and in content after a closing tag. After neither, there is reasoning
    only if the model opens with its tag, unless the format `starts_inside`.
    """
    ending = prompt.rstrip()
    if (format := model.reasoning_format) is None or ending.endswith(format.closing):
        return None
    opened = ending.endswith(format.opening.rstrip())
    begun = opened or (format.starts_inside and variables.get("enable_thinking") is not False)
    return ReasoningState(format, begun, fills_blank_content=variables.get("force_nonempty_content") is True)
