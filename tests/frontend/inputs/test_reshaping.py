"""Nothing that a client sent is lost or mispaired on its way into the prompt, whatever the template."""

import json
import re

import pytest

from tests.frontend.families import ASK, BREST, TEMPLATES, exchange, tool, with_template
from tests.frontend.inputs.conversations import ORDERS, TOOLS, conversation, random_order
from tests.frontend.inputs.test_templates import TEXT_TEMPLATES, rendered, theirs, undated
from tokenyard.frontend.api.anthropic.request import MessagesRequest
from tokenyard.frontend.api.openai.responses import ResponsesRequest
from tokenyard.frontend.core.errors import InvalidRequest
from tokenyard.frontend.inputs.conversation import render
from tokenyard.frontend.text.chat_template import ChatTemplate

FOR_INFERENCE = [name for name in TEMPLATES if not name.endswith("_training")]


def prompt_of(model, name, messages, tools=TOOLS):
    return rendered(with_template(model, name), messages, tools=tools)[0]


def as_responses(messages):
    items = []
    for message in messages:
        if thought := message.get("reasoning_content"):
            items.append({"type": "reasoning", "content": [{"type": "reasoning_text", "text": thought}]})
        if message["role"] == "tool":
            items.append(
                {"type": "function_call_output", "call_id": message["tool_call_id"], "output": message["content"]}
            )
        elif message["content"] is not None:
            items.append({"role": message["role"], "content": message["content"]})
        for call in message.get("tool_calls", ()):
            items.append({"type": "function_call", "call_id": call["id"], **call["function"]})
    tools = [{"type": "function", **each["function"]} for each in TOOLS]
    return ResponsesRequest.decode(json.dumps({"input": items, "tools": tools}).encode())


def as_anthropic(messages):
    def blocks(message):
        if thought := message.get("reasoning_content"):
            yield {"type": "thinking", "thinking": thought}
        if message["role"] == "tool":
            yield {"type": "tool_result", "tool_use_id": message["tool_call_id"], "content": message["content"]}
        elif message["content"]:
            yield {"type": "text", "text": message["content"]}
        for call in message.get("tool_calls", ()):
            name, arguments = call["function"].values()
            yield {"type": "tool_use", "id": call["id"], "name": name, "input": json.loads(arguments)}

    roles = {"tool": "user", "developer": "system"}
    sent = [{"role": roles.get(each["role"], each["role"]), "content": list(blocks(each))} for each in messages]
    tools = [{"name": each["function"]["name"], "description": "Tide tables"} for each in TOOLS]
    return MessagesRequest.decode(json.dumps({"messages": sent, "tools": tools}).encode())


def in_every_dialect(model, messages):
    yield rendered(model, messages, tools=TOOLS)[0]
    yield render(as_responses(messages).request(model).prompts[0], model, "input")[0]
    yield render(as_anthropic(messages).conversation(model), model, "messages")[0]


def assert_whole(prompt, words):
    assert [word for word in words if prompt.count(word) != 1] == []
    results = [int(number) for number in re.findall(r"result(\d+)_", prompt)]
    assert results == sorted(results)
    assert all(prompt.index(f"arg{number}_") < prompt.index(f"result{number}_") for number in results)


@pytest.mark.parametrize("name", TEMPLATES)
def test_any_order_of_roles_reaches_any_template_whole(model, name):
    model = with_template(model, name)
    for order in () if re.search(r"_v\d+$|_training$", name) else ORDERS:  # variants get only the random ones
        messages, words = conversation(order)
        assert_whole(rendered(model, messages, tools=TOOLS if len(order) % 2 else [])[0], words)
    for seed in f"{name}1", f"{name}2":
        messages, words = conversation(random_order(seed), seed)
        for prompt in in_every_dialect(model, messages):
            assert_whole(prompt, words)
            assert all(word in prompt for word in ("tide", "wind", "Tide tables"))


@pytest.mark.parametrize("name", [name for name in TEXT_TEMPLATES if name in FOR_INFERENCE])
def test_an_unusual_order_that_a_template_shows_whole_is_left_as_it_is(model, name):
    orders = [conversation(order) for order in ("suau", "uu", "sau", "s", "uaau", "usu", "ueu")]
    whole = [
        (sent, prompt) for sent, words in orders if (prompt := theirs(name, sent)) and all(map(prompt.count, words))
    ]
    assert whole or not with_template(model, name).chat_template.caps.system
    for messages, expected in whole:
        assert undated(prompt_of(model, name, messages, [])) == undated(expected)


@pytest.mark.parametrize("name", ["gemma3", "mistral", "cohere", "llama3_1", "qwen2_5"])
@pytest.mark.parametrize("order", ["uu", "sau", "au", "sc", "suC", "uhu"])
def test_a_reshaped_conversation_keeps_its_prefix_as_it_grows(model, name, order):
    earlier, later = (prompt_of(model, name, conversation(each)[0]) for each in (order, f"{order}au"))
    assert later.startswith(earlier)


def call(id, port, name="tide"):
    return {"id": id, "function": {"name": name, "arguments": json.dumps({"port": port})}}


def result(id, text):
    return {"role": "tool", "tool_call_id": id, "content": text}


def calling(*calls):
    return {"role": "assistant", "tool_calls": calls}


BOTH = calling(call("a", "Brest"), call("b", "Cork"))


@pytest.mark.parametrize(
    ("messages", "shown"),
    [
        ([BOTH, result("b", "B!"), result("a", "A!")], "Brest Cork A! B!"),
        ([BOTH, result("b", "B!")], "Brest Cork (no result) B!"),
        ([calling(call("a", "Brest")), calling(call("b", "Cork")), result("b", "B!")], "Brest (no result) Cork B!"),
        ([BOTH, result("a", "A!")], "Brest Cork A!"),
        ([BOTH, result(None, "A!"), result(None, "B!")], "Brest Cork A! B!"),
        ([BOTH, result("b", "B!"), result(None, "A!")], "Brest Cork A! B!"),
        ([BOTH, result("x", "X!"), result("b", "B!"), result("a", "A!")], "Brest Cork A! B! X!"),
        ([BOTH, result("a", "A!"), result("b", "B!"), result("a", "C!")], "Brest Cork A!\n\nC! B!"),
        (
            [calling(call("a", "Brest")), calling(call("b", "Cork")), result("b", "B!"), result("a", "A!")],
            "Brest A! Cork B!",
        ),
        (
            [calling(call("a", "Brest")), result("a", "A!"), calling(call("a", "Cork")), result("a", "B!")],
            "Brest A! Cork B!",
        ),
    ],
)
def test_each_result_stands_in_the_place_of_its_call(model, messages, shown):
    prompt = prompt_of(model, "qwen3", [ASK, *messages])
    assert " ".join(re.findall(r"Brest|Cork|\(no result\)|\w!(?:\n\n\w!)?", prompt)) == shown


@pytest.mark.parametrize("id", [None, "", "same"])
def test_results_whose_ids_tell_nothing_go_to_their_calls_in_order(model, id):
    messages = [ASK, calling(call(id, "Brest"), call(id, "Cork", "wind")), result(id, "A!"), result(id, "B!")]
    assert re.search("response:tide.*A!.*response:wind.*B!", prompt_of(model, "gemma4_v10", messages))


@pytest.mark.parametrize("name", FOR_INFERENCE)
def test_a_result_that_is_late_or_has_no_call_is_shown_too(model, name):
    late = [ASK, calling(call("a", "Brest")), {"role": "user", "content": "Well?"}, result("a", "A!")]
    assert re.search("Brest.*Well.*A!", prompt_of(model, name, late), re.DOTALL)
    assert "X!" in prompt_of(model, name, [ASK, result("x", "X!")])
    assert "X!" in prompt_of(model, name, [result("x", "X!"), BOTH, result("b", "B!")])


@pytest.mark.parametrize("name", FOR_INFERENCE)
def test_a_reminder_after_a_result_keeps_the_reasoning_before_it(model, name):
    model, (ask, caller, answer) = with_template(model, name), exchange(BREST)
    loop = [ask, caller | {"reasoning_content": "Ask Brest first."}, answer]
    reminded = in_every_dialect(model, [*loop, {"role": "system", "content": "Be brief."}])
    for without, prompt in zip(in_every_dialect(model, loop), reminded, strict=True):
        assert ("Be brief." in prompt, "Ask Brest first." in prompt) == (True, "Ask Brest first." in without)


def test_mistral_nemo_has_the_system_message_in_the_last_user_message_and_its_own_form_of_calls(model):
    messages, _ = conversation("suautauc")
    prompt = prompt_of(model, "strict_mistral", messages)
    assert re.search(
        r"\[INST\]text1_\[/INST\].*\[/AVAILABLE_TOOLS\]\[INST\]text0_\n\ntext7_\[/INST\]\[TOOL_C", prompt, re.S
    )
    calls, results = (re.findall(f'"{key}": "([a-zA-Z0-9]{{9}})"', prompt) for key in ("id", "call_id"))
    assert calls == results and len(set(calls)) == 2
    assert f'"id": "{calls[0]}"' in prompt_of(model, "strict_mistral", conversation("suaut")[0])


def test_llama_does_not_take_a_greeting_for_the_users_words(model):
    assert "assistant<|end_header_id|>\n\ntext1_" in prompt_of(model, "llama3_1", conversation("sau")[0])


def test_speakers_are_named_where_a_role_has_several(model):
    ada, bo = ({"role": "user", "name": name, "content": "Hi"} for name in ("Ada", "Bo"))
    assert "Ada: Hi\n\nBo: Hi" in prompt_of(model, "gemma3", [ada, bo])
    assert re.search("Ada: Hi.*Bo: Hi", prompt_of(model, "qwen3", [ada, bo]), re.DOTALL)
    assert prompt_of(model, "qwen3", [ada]) == prompt_of(model, "qwen3", [{"role": "user", "content": "Hi"}])


def test_refusals_and_the_former_form_of_calls_reach_the_prompt(model):
    messages = [
        *(ASK, {"role": "assistant", "content": None, "refusal": "A!"}),
        *(ASK, {"role": "assistant", "content": [{"type": "refusal", "refusal": "B!"}]}),
        *(ASK, {"role": "assistant", "function_call": call(None, "Brest")["function"]}),
        {"role": "function", "name": "tide", "content": "C!"},
    ]
    assert re.search("A!.*B!.*Brest.*<tool_response>\nC!", prompt_of(model, "qwen3", messages), re.DOTALL)


@pytest.mark.parametrize(
    ("message", "cause"),
    [({"role": "assistant", "audio": {"id": "a"}}, "of type 'audio'"), (BOTH | ASK, "only an assistant's")],
)
def test_what_no_template_can_show_is_refused(model, message, cause):
    with pytest.raises(InvalidRequest, match=cause):
        prompt_of(model, "qwen3", [ASK, message])


def test_a_template_that_drops_messages_in_any_form_refuses_them(model):
    model = with_template(model, "qwen2", chat_template=ChatTemplate("{{ messages[-1].content }}", "a test", {}))
    assert rendered(model, conversation("su")[0])[0] == "text0_\n\ntext1_"
    with pytest.raises(InvalidRequest, match="leave out a part of the `messages`"):
        rendered(model, conversation("uau")[0])


SCHEMAS = [
    {"type": ["string", "null"], "enum": ["north_", "south_", None]},
    {"type": ["string", "null"], "enum": ["north_", None], "default": None},
    {"anyOf": [{"type": "string", "enum": ["north_"]}, {"type": "null"}], "description": "side_"},
    {"anyOf": [{"const": "north_", "description": "inner_"}, {"type": "null"}], "description": "side_"},
    {"type": "integer", "enum": [7001, 7002], "default": 7001},
    {"enum": ["north_", 7001]},
    {"const": "north_"},
    {"type": "array", "items": {"type": "string", "enum": ["north_"], "description": "side_"}},
    {"type": "object", "properties": {"inner_": {"type": "string", "description": "side_"}, "free_": True}},
    {"oneOf": [{"type": "object", "properties": {"inner_": {"const": "north_"}}}, {"type": "number"}], "default": 1},
    True,
]
ROOTS = [
    *({"type": "object", "properties": {"x_": schema}, "required": ["x_"]} for schema in SCHEMAS),
    {"type": "object", "properties": {"x_": {"$ref": "#/$defs/a"}}, "$defs": {"a": {"enum": ["north_"]}}},
    {"anyOf": [{"properties": {"x_": {"type": "string"}}}], "description": "side_"},
    {"type": "object", "properties": {"description": {"type": "string", "description": "side_"}}},
]


@pytest.mark.parametrize("name", FOR_INFERENCE)
def test_every_name_description_and_allowed_value_of_a_tool_reaches_any_template(model, name):
    for root in ROOTS:
        prompt = prompt_of(model, name, [ASK], [tool("wind"), tool(parameters=root)])
        assert [word for word in re.findall(r"\w+_\b|700\d", json.dumps(root)) if word not in prompt] == [], root


@pytest.mark.parametrize(
    ("name", "shown"), [("gemma4", 'enum:[<|"|>north_<|"|>,<|"|>south_<|"|>]'), ("gptoss", 'x_: "north_" | "south_"')]
)
def test_a_nullable_enum_is_shown_as_that_of_a_plain_string(model, name, shown):
    prompt = prompt_of(model, name, [ASK], [tool(parameters=ROOTS[0])])
    assert (shown in prompt, "May be null." in prompt, "NULL" in prompt) == (True, True, False)


def test_a_result_with_an_unknown_id_does_not_stand_in_a_calls_place(model):
    ask, caller, _, second = exchange(BREST, {"port": "Cork"})
    stray = {"role": "tool", "content": "Stray", "tool_call_id": "zzz"}
    prompt = prompt_of(model, "qwen3", [ask, caller, stray, second])
    assert prompt == prompt_of(model, "qwen3", [ask, caller, second, stray])
    assert prompt.index("(no result)") < prompt.index("High at 06:10") < prompt.index("Stray")
