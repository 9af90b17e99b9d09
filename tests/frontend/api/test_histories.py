"""A history that the API's owner accepts is accepted, since one refused item would fail every later turn too."""

import json

import pytest

from tests.frontend.api.test_messages import TIDE as ANTHROPIC_TIDE
from tests.frontend.api.test_responses import TIDE
from tests.frontend.families import ASK, BREST, PORT_AND_DAYS, exchange, tool, with_template
from tests.frontend.inputs.test_reshaping import FOR_INFERENCE
from tests.frontend.inputs.test_templates import rendered

CHAT, MESSAGES, RESPONSES = "/v1/chat/completions", "/v1/messages", "/v1/responses"
PIXELS = "iVBORw0KGgo"
IMAGES = {
    CHAT: {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{PIXELS}"}},
    MESSAGES: {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": PIXELS}},
    RESPONSES: {"type": "input_image", "image_url": f"data:image/png;base64,{PIXELS}"},
}
NOTE = "is left out here"
USE = {"type": "tool_use", "id": "a", "name": "tide", "input": BREST}
WIND = TIDE | {"name": "wind"}


@pytest.fixture(autouse=True)
def silent(qwen):
    qwen.say("")


def send(site, path, history, **fields):
    return site.post(path, {"input" if path == RESPONSES else "messages": history} | fields)


def prompt_of(site, path, history, **fields):
    reply = send(site, path, history, **fields)
    assert reply.status == 200, reply.text
    return site.prompt


def user(*content):
    return {"role": "user", "content": list(content)}


def assistant(*content):
    return {"role": "assistant", "content": list(content)}


def text(words):
    return {"type": "text", "text": words}


def tool_loop(path, *content):
    """A question, a call, and a result with this content."""
    if path == MESSAGES:
        return [ASK, assistant(USE), user({"type": "tool_result", "tool_use_id": "a", "content": content})]
    if path == RESPONSES:
        call = {"type": "function_call", "call_id": "a", "name": "tide", "arguments": "{}"}
        return [ASK, call, {"type": "function_call_output", "call_id": "a", "output": content}]
    ask, caller, result = exchange(BREST)
    return [ask, caller, result | {"content": content}]


@pytest.mark.parametrize("path", IMAGES)
def test_a_users_image_is_refused_when_it_is_new_and_is_a_note_from_then_on(qwen, path):
    picture = user(text("Look."), IMAGES[path])
    for after in [], [{"role": "system", "content": "Be brief."}]:
        reply = send(qwen, path, [picture, *after])
        assert (reply.status, "[0].content[1]` is of type" in reply.json["error"]["message"]) == (400, True)
    prompt = prompt_of(qwen, path, [picture, ASK])
    assert ("Look.\n[Content of type" in prompt, NOTE in prompt, PIXELS in prompt) == (True, True, False)


@pytest.mark.parametrize("path", IMAGES)
def test_an_image_in_a_result_is_a_note(qwen, path):
    history = tool_loop(path, text("A chart:"), IMAGES[path])
    assert f"A chart:\n[Content of type {IMAGES[path]['type']} {NOTE}" in prompt_of(qwen, path, history)
    assert path != MESSAGES or send(qwen, f"{path}/count_tokens", history).json["input_tokens"] > 0


@pytest.mark.parametrize("path", IMAGES)
def test_an_image_that_an_agent_attaches_after_a_result_is_a_note(qwen, path):
    *history, result = tool_loop(path, text("Opened."))
    attached = [user(*result["content"], IMAGES[path])] if path == MESSAGES else [result, user(IMAGES[path])]
    assert NOTE in prompt_of(qwen, path, [*history, *attached])


@pytest.mark.parametrize(
    "block",
    [
        {"type": "search_result", "source": "almanac", "title": "Brest", "content": [text("High water 06:10")]},
        {"type": "document", "source": {"type": "text", "media_type": "text/plain", "data": "High water 06:10"}},
        {"type": "document", "source": {"type": "content", "content": [text("High water 06:10")]}},
    ],
)
def test_a_block_that_holds_only_text_is_text_even_when_it_is_new(qwen, block):
    assert "High water 06:10<|im_end|>" in prompt_of(qwen, MESSAGES, [user(block)])
    assert "High water 06:10\n</tool_response>" in prompt_of(qwen, MESSAGES, tool_loop(MESSAGES, block))


@pytest.mark.parametrize("reference", [{"type": "item_reference", "id": "item_1"}, {"id": "item_1"}])
def test_a_reference_is_refused_with_the_setting_that_avoids_it(qwen, reference):
    error = send(qwen, RESPONSES, [ASK, reference, ASK]).json["error"]
    assert (error["param"], "`store: false`" in error["message"]) == ("input[1]", True)


def test_an_item_of_an_unknown_type_is_refused_only_when_it_is_new(qwen):
    assert send(qwen, RESPONSES, [ASK, {"type": "tidal"}]).json["error"]["param"] == "input[1]"
    assert f"tidal {NOTE}" in prompt_of(qwen, RESPONSES, [ASK, {"type": "tidal"}, ASK])


def test_a_search_that_the_provider_ran_is_a_call_and_its_result(qwen):
    found = {"type": "web_search_result", "title": "Almanac", "url": "u", "encrypted_content": "Eq0C"}
    answer = assistant(
        {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {"query": "tides"}},
        {"type": "web_search_tool_result", "tool_use_id": "s", "content": [found]},
        text("At six."),
    )
    prompt = prompt_of(qwen, MESSAGES, [ASK, answer, ASK])
    order = [prompt.index(each) for each in ('{"query": "tides"}', "<tool_response>", "Almanac", "assistant\nAt six.")]
    assert (order, "Eq0C" in prompt) == (sorted(order), False)
    search = {"type": "web_search_call", "status": "completed", "action": {"type": "search", "query": "tides"}}
    prompt = prompt_of(qwen, RESPONSES, [ASK, search, {"role": "assistant", "content": "At six."}, ASK])
    assert prompt.index('"query": "tides"') < prompt.index("<tool_response>") < prompt.index("assistant\nAt six.")


def test_no_binary_data_of_a_built_in_tool_reaches_the_prompt(qwen):
    screenshot = {"type": "computer_screenshot", "image_url": IMAGES[RESPONSES]["image_url"]}
    items = [
        {"type": "image_generation_call", "result": PIXELS},
        {"type": "computer_call_output", "output": screenshot},
    ]
    assert PIXELS not in prompt_of(qwen, RESPONSES, [ASK, *items])
    page = {"type": "web_fetch_tool_result", "content": {"content": {"source": IMAGES[MESSAGES]["source"]}}}
    assert PIXELS not in prompt_of(qwen, MESSAGES, [ASK, assistant(page), ASK])


@pytest.mark.parametrize("name", FOR_INFERENCE)
def test_nothing_in_past_arguments_is_fatal(model, name):
    def prompt(arguments):
        return rendered(with_template(model, name), exchange(arguments, encode=lambda same: same), tools=[tool()])[0]

    assert len({prompt(nothing) for nothing in ("{}", "", " ", "null", '""', "[]", None)}) == 1
    for odd in '["Brest"]', '"Brest"', '{"Brest', '{"Brest": "\\ud83d"}', {"port": "Brest"}, '{"Brest": [null, {}]}':
        assert "Brest" in prompt(odd)
    assert "Brest" in prompt('{"a":' * 500 + '"Brest"' + "}" * 500)


@pytest.mark.parametrize("path", IMAGES)
def test_a_system_message_after_a_result_keeps_the_loops_reasoning(qwen, path):
    ask, caller, result = tool_loop(path, text("Six."))
    thought = {"type": "thinking", "thinking": "Ask Brest first."}
    turn = {
        CHAT: [caller | {"content": [thought]}],
        MESSAGES: [assistant(thought, USE)],
        RESPONSES: [{"type": "reasoning", "summary": [text("Ask Brest first.")]}, caller],
    }
    prompt = prompt_of(qwen, path, [ask, *turn[path], result, {"role": "system", "content": "Be brief."}])
    assert prompt.index("Ask Brest first.") < prompt.index("Six.") < prompt.index("Be brief.")


def test_a_reminder_beside_a_result_keeps_the_loops_reasoning_and_a_question_does_not(qwen):
    def prompt(words):
        caller = assistant({"type": "thinking", "thinking": "Ask Brest first."}, USE)
        return prompt_of(qwen, MESSAGES, [ASK, caller, user({"type": "tool_result", "tool_use_id": "a"}, text(words))])

    reminded = prompt("<system-reminder>Be brief.</system-reminder>")
    assert ("Ask Brest first." in reminded, "Be brief." in reminded) == (True, True)
    assert "user\nAnd Cork?<|im_end|>" in prompt("And Cork?")


def test_a_system_message_lasts_as_long_as_it_says_and_may_set_the_effort(qwen):
    passing = {"role": "system", "content": "Be brief.", "clear_at": "next_user_message"}
    assert "Be brief." in prompt_of(qwen, MESSAGES, [ASK, passing])
    assert "Be brief." not in prompt_of(qwen, MESSAGES, [ASK, passing, assistant(text("Six.")), ASK])
    effortless = {"role": "system", "output_config": {"effort": "none"}}
    assert prompt_of(qwen, MESSAGES, [ASK, effortless]) == prompt_of(qwen, CHAT, [ASK], reasoning_effort="none")


def test_anthropics_compaction_block_replaces_all_before_it(qwen):
    def prompt(summary):
        compacted = assistant(text("Hm."), {"type": "compaction", "content": summary}, text("Six."))
        return prompt_of(qwen, MESSAGES, [user(text("Ahoy.")), compacted, ASK], system="Be brief.")

    words = ["Be brief.", "Ahoy.", "Hm.", "They sail.", "Six."]
    assert [word for word in words if word in prompt("They sail.")] == ["Be brief.", "They sail.", "Six."]
    assert [word for word in words if word in prompt(None)] == ["Be brief.", "Ahoy.", "Hm.", "Six."]


def offered(prompt):
    return [json.loads(line)["function"]["name"] for line in prompt.splitlines() if line.startswith('{"type": "func')]


def test_anthropics_messages_add_and_remove_tools(qwen):
    def after(*changes):
        blocks = [{"type": f"tool_{verb}", "tool": tool} for verb, tool in changes]
        return offered(prompt_of(qwen, MESSAGES, [ASK, {"role": "system", "content": blocks}], tools=[ANTHROPIC_TIDE]))

    tide, wind = {"type": "tool_reference", "name": "tide"}, {"type": "tool_definition", "definition": {"name": "wind"}}
    assert after(("addition", wind)) == ["tide", "wind"]
    assert after(("removal", tide), ("addition", wind)) == ["wind"]
    assert after(("removal", tide), ("addition", tide)) == ["tide"]


SEA = {"type": "namespace", "name": "sea"}


@pytest.mark.parametrize(
    ("updates", "names"),
    [
        ([{"add": [{"definition": WIND}]}], ["tide", "sea.tide", "wind"]),
        ([{"remove": [{"type": "function", "name": "tide"}]}], ["sea.tide"]),
        ([{"remove": [SEA, {"type": "web_search"}]}], ["tide"]),
        ([{"remove": [SEA]}, {"add": [{"reference": SEA}]}], ["tide", "sea.tide"]),
        ([{"replace": [{"definition": WIND}, {"reference": SEA}]}], ["sea.tide", "wind"]),
        ([{"replace": []}], []),
    ],
)
def test_a_configuration_update_changes_the_tools(qwen, updates, names):
    items = [{"type": "configuration_update", "tools": update} for update in updates]
    assert offered(prompt_of(qwen, RESPONSES, [*items, ASK], tools=[TIDE, SEA | {"tools": [TIDE]}])) == names


def test_a_configuration_update_changes_the_effort_and_the_format(qwen):
    format = {"type": "json_schema", "schema": PORT_AND_DAYS}
    update = {"type": "configuration_update", "reasoning": {"effort": "none"}, "text": {"format": format}}
    assert prompt_of(qwen, RESPONSES, [update, ASK], reasoning={"effort": "high"}).endswith("</think>\n\n")
    assert '"days"' in qwen.workers[0].requests[-1].grammar


def test_only_the_allowed_tools_can_be_called(qwen):
    choice = {"type": "allowed_tools", "mode": "required", "tools": [{"type": "function", "name": "wind"}]}
    assert offered(prompt_of(qwen, RESPONSES, [ASK], tools=[TIDE, WIND], tool_choice=choice)) == ["tide", "wind"]
    grammar = qwen.workers[0].requests[-1].grammar
    assert ("wind" in grammar, "tide" in grammar) == (True, False)


@pytest.mark.parametrize(
    ("path", "history"),
    [(RESPONSES, [{"type": "mcp_list_tools"}]), (MESSAGES, [{"role": "system", "output_config": {"effort": "low"}}])],
)
def test_a_history_with_nothing_to_read_is_refused(qwen, path, history):
    assert "for the model to read" in send(qwen, path, history).json["error"]["message"]
