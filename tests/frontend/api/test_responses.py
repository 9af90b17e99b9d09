"""`/v1/responses`, as the openai SDK and Codex use it."""

import json

import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from tests.frontend.families import ASK, BREST, CALL, PORT_AND_DAYS, THOUGHT, tool
from tests.frontend.site import MODEL
from tokenyard.frontend.structured.parsing.formats import HERMES

TIDE = {"type": "function", "strict": False, **tool()["function"]}
EVENT = pydantic.TypeAdapter(ResponseStreamEvent)


def both_ways(site, **fields):
    """Asks for a response whole and streamed, checks that the stream is valid and agrees, and returns the whole."""

    def essence(item):
        return item.model_dump(exclude={"id", "call_id", "parsed_arguments"}, exclude_none=True)

    fields = {"model": MODEL, "input": [ASK]} | fields
    whole = Response.model_validate(site.openai.responses.create(**fields).to_dict())
    events = [EVENT.validate_python(event.to_dict()) for event in site.openai.responses.create(**fields, stream=True)]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert (events[0].type, events[-1].type) == ("response.created", f"response.{whole.status}")
    items = [event.item for event in events if event.type == "response.output_item.done"]
    assert items == events[-1].response.output
    assert list(map(essence, items)) == list(map(essence, whole.output))
    for item in items:
        deltas = [event for event in events if event.type.endswith(".delta") and event.item_id == item.id]
        for kind in {event.type for event in deltas}:
            text = "".join(event.delta for event in deltas if event.type == kind)
            assert json.dumps(text) in json.dumps(item.to_dict())
    assert events[-1].response.usage == whole.usage
    return whole


def test_reasoning_text_and_calls_come_as_items_and_go_back_as_the_model_wrote_them(qwen):
    qwen.say(written := f"{THOUGHT}Let me see.\n{CALL}\n{CALL}")
    answer = both_ways(qwen, tools=[TIDE])
    thought, _, *calls = answer.output
    assert (thought.content[0].text, answer.output_text, answer.status) == (
        "Tables needed.",
        "Let me see.",
        "completed",
    )
    assert [(call.name, json.loads(call.arguments)) for call in calls] == [("tide", BREST)] * 2
    assert 0 < answer.usage.output_tokens_details.reasoning_tokens < answer.usage.output_tokens
    results = [{"type": "function_call_output", "call_id": call.call_id, "output": "six"} for call in calls]
    with qwen.openai.responses.stream(model=MODEL, input=[ASK, *answer.output, *results], tools=[TIDE]) as stream:
        assert stream.get_final_response().output_text == "Let me see."
    assert f"{written}<|im_end|>\n<|im_start|>user\n<tool_response>\nsix\n</tool_response>\n<tool_r" in qwen.prompt


def test_the_prompt_is_that_of_a_chat_completion(qwen):
    qwen.say("Six.")
    qwen.chat([{"role": "system", "content": "A1\n\nB2"}, ASK], tools=[tool()], reasoning_effort="none")
    prompt, developer = qwen.prompt, {"role": "developer", "content": [{"type": "input_text", "text": "B2"}]}
    both_ways(qwen, instructions="A1", input=[developer, ASK], tools=[TIDE], reasoning={"effort": "none"})
    assert qwen.prompt == prompt


def test_codexs_tools_are_shown_to_the_model_and_called_by_their_own_names(qwen):
    patch = {
        "type": "custom",
        "name": "patch",
        "format": {"type": "grammar", "syntax": "lark", "definition": "start: X"},
    }
    tools = [
        TIDE,
        patch,
        {"type": "web_search"},
        {"type": "namespace", "name": "sea", "description": "Salt water.", "tools": [TIDE]},
    ]
    qwen.say(written := HERMES.write([("sea.tide", BREST), ("patch", {"input": "+ a\n"})]))
    inner, custom = both_ways(qwen, tools=tools, store=False, include=["reasoning.encrypted_content"]).output
    assert all(text in qwen.prompt for text in ('"tide"', '"sea.tide"', '"patch"', "start: X", "Salt water."))
    assert (inner.namespace, inner.name, custom.type, custom.input) == ("sea", "tide", "custom_tool_call", "+ a\n")
    result = {"type": "custom_tool_call_output", "call_id": custom.call_id, "output": "done"}
    qwen.openai.responses.create(model=MODEL, input=[ASK, inner, custom, result], tools=tools)
    assert written in qwen.prompt


def test_a_call_that_the_limit_cuts_off_is_incomplete(qwen):
    qwen.say(CALL)
    answer = both_ways(qwen, tools=[TIDE], max_output_tokens=len(qwen.workers[0].script) - 6)
    assert (answer.incomplete_details.reason, answer.output[0].status) == ("max_output_tokens", "incomplete")


@pytest.mark.parametrize(
    "fields",
    [
        {"tools": [TIDE], "tool_choice": "required"},
        {"tools": [TIDE], "tool_choice": {"type": "function", "name": "tide"}},
        {"text": {"format": {"type": "json_schema", "name": "tide", "schema": PORT_AND_DAYS}}},
    ],
)
def test_a_demand_reaches_the_worker_as_a_grammar(qwen, fields):
    qwen.say("")
    both_ways(qwen, input="Hi", **fields)
    assert '"days"' in qwen.workers[0].requests[-1].grammar


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"response_format": {"type": "json_object"}}, "response_format"),
        ({"guided_regex": "a"}, "guided_regex"),
        ({"input": [{"type": "item_reference", "id": "item_1"}]}, "input[0]"),
        ({"input": [{"role": "user"}]}, "input[0]"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input[0].content[0]"),
        ({"tools": [{"type": "function", "name": 5}]}, "tools[0].name"),
        ({"tools": [{"type": "web_search"}]}, "tools"),
        ({"cache_salt": "x" * 1025}, "cache_salt"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(qwen, fields, param):
    reply = qwen.post("/v1/responses", {"input": "Hi"} | fields)
    assert (reply.status, reply.json["error"]["param"]) == (400, param)


@pytest.mark.parametrize("tokens", [0, 1])
def test_a_failure_in_a_stream_is_a_failed_response(site, worker, tokens):
    worker.pause_at = tokens
    stream = site.openai.responses.create(model=MODEL, input="Hi", stream=True)
    seen = [next(stream)] if tokens else []
    site.fail(worker)
    first, *_, last = [*seen, *stream]
    assert (first.type, last.type, last.response.error.code) == ("response.created", "response.failed", "server_error")


def test_the_cache_salt_reaches_the_worker(qwen):
    qwen.openai.responses.create(model=MODEL, input="Hi", extra_body={"cache_salt": "alice"})
    assert qwen.workers[0].requests[-1].prompt.salt.endswith("alice")


def test_vllms_fields_and_the_values_for_off_and_any_mean_what_they_do_in_a_chat(qwen):
    qwen.say(f"{THOUGHT}At six. Or so.")
    fields = {"top_k": 3, "repetition_penalty": 1.5, "stop": [" Or"], "seed": 1, "thinking_token_budget": 50}
    fields |= {"include_reasoning": False}
    qwen.chat([ASK], **fields)
    answer = both_ways(qwen, max_output_tokens=-1, extra_body=fields | {"request_id": "mine"})
    chat, _, response = qwen.workers[0].requests[-3:]
    assert (chat.sampling, chat.stopping, chat.restrictions) == (
        response.sampling,
        response.stopping,
        response.restrictions,
    )
    assert (answer.id, len(answer.output), answer.output_text) == ("mine", 1, "At six.")
    assert both_ways(qwen, tools=[TIDE], tool_choice="any").tool_choice == "required"
    assert '"days"' in qwen.workers[0].requests[-1].grammar
