"""`/v1/messages`, as the anthropic SDK and Claude Code use it."""

import anthropic
import pytest

from tests.frontend.families import ASK, BREST, CALL, PORT_AND_DAYS, ROOMY, THOUGHT, tool
from tests.frontend.site import MODEL

TIDE = {"name": "tide", "description": "Tide tables", "input_schema": PORT_AND_DAYS}
ASKING = {"model": MODEL, "messages": [ASK], "max_tokens": 1000}


def client_of(site):
    return anthropic.Anthropic(base_url=f"http://127.0.0.1:{site.port}", api_key="none", max_retries=0, timeout=30)


@pytest.fixture
def messages(qwen):
    with client_of(qwen) as client:
        yield client.messages


def both_ways(messages, /, **fields):
    def essence(message):
        blocks = [block.model_dump(exclude={"id"}, exclude_none=True) for block in message.content]
        return blocks, message.stop_reason, message.stop_sequence, message.usage

    whole = messages.create(**ASKING | fields)
    anthropic.types.Message.model_validate(whole.to_dict())
    with messages.stream(**ASKING | fields) as stream:
        assert essence(stream.get_final_message()) == essence(whole)
    return whole


def test_thinking_text_and_calls_come_as_blocks_and_go_back_as_the_model_wrote_them(qwen, messages):
    qwen.say(written := f"{THOUGHT}Let me see.\n{CALL}\n{CALL}")
    answer = both_ways(messages, tools=[TIDE], thinking={"type": "enabled", "budget_tokens": 1024})
    thought, text, *calls = answer.content
    assert (thought.thinking, text.text, answer.stop_reason) == ("Tables needed.", "Let me see.", "tool_use")
    assert [(call.name, call.input) for call in calls] == [("tide", BREST)] * 2
    contents = ["six", [{"type": "text", "text": "seven"}]]
    results = [{"type": "tool_result", "tool_use_id": c.id, "content": x} for c, x in zip(calls, contents, strict=True)]
    history = [ASK, {"role": "assistant", "content": answer.content}, {"role": "user", "content": results}]
    messages.create(**ASKING | {"messages": history}, tools=[TIDE])
    assert f"{written}<|im_end|>\n<|im_start|>user\n<tool_response>\nsix\n</tool_response>\n<tool_r" in qwen.prompt


def test_the_prompt_and_its_count_are_those_of_a_chat_completion(qwen, messages):
    qwen.say("Six.")
    chat = qwen.chat([{"role": "system", "content": "Be brief."}, ASK], tools=[tool()], reasoning_effort="none")
    prompt = qwen.prompt
    fields = {"system": "Be brief.", "tools": [TIDE, {"type": "web_search_20250305", "name": "web_search"}]}
    fields |= {"thinking": {"type": "disabled"}}
    qwen.workers[0].cached_tokens = 16
    usage = both_ways(messages, **fields).usage
    qwen.workers[0].cached_tokens = 0
    assert qwen.prompt == prompt
    assert (usage.input_tokens, usage.cache_read_input_tokens) == (chat.usage.prompt_tokens - 16, 16)
    assert messages.count_tokens(model=MODEL, messages=[ASK], **fields).input_tokens == chat.usage.prompt_tokens


def test_what_claude_code_changes_between_requests_leaves_the_prefix_alone(qwen):
    def prompt(header, *more):
        system = [{"type": "text", "text": f"x-anthropic-billing-header: {header}"}, {"type": "text", "text": "Code."}]
        body = {"system": system, "messages": [ASK, *more], "max_tokens": 64_000, "metadata": {"user_id": "u"}}
        assert qwen.post("/v1/messages?beta=true", body).status == 200
        return qwen.prompt

    qwen.say("")
    first = prompt("a")
    later = prompt("b", {"role": "assistant", "content": "Six."}, {"role": "system", "content": "Note."}, ASK)
    assert first.startswith("<|im_start|>system\nCode.<|im_end|>")
    assert later.startswith(first)
    assert f"user\nNote.\n\n{ASK['content']}" in later


@pytest.mark.parametrize(
    ("fields", "text", "reason", "sequence"),
    [
        ({}, "one two three", "end_turn", None),
        ({"max_tokens": 2}, "one two", "max_tokens", None),
        ({"max_tokens": -1}, "one two three", "end_turn", None),
        ({"stop_sequences": [" two"]}, "one", "stop_sequence", " two"),
    ],
)
def test_each_ending_has_its_reason(qwen, messages, fields, text, reason, sequence):
    qwen.say("one two three")
    answer = both_ways(messages, **fields)
    assert (answer.content[0].text, answer.stop_reason, answer.stop_sequence) == (text, reason, sequence)


@pytest.mark.parametrize(
    "fields",
    [
        {"tools": [TIDE], "tool_choice": {"type": "any"}},
        {"tools": [TIDE], "tool_choice": {"type": "tool", "name": "tide"}},
        {"tools": [TIDE | {"strict": True}]},
        {"output_config": {"format": {"type": "json_schema", "schema": PORT_AND_DAYS}}},
    ],
)
def test_a_demand_reaches_the_worker_as_a_grammar(qwen, messages, fields):
    messages.create(**ASKING | fields)
    assert '"days"' in qwen.workers[0].requests[-1].grammar


@pytest.mark.parametrize(
    ("fields", "status", "cause"),
    [
        ({"model": "claude"}, 404, "not served"),
        ({"max_tokens": -2}, 400, "`max_tokens`"),
        ({"messages": [{"role": "user", "content": [{"type": "image"}]}]}, 400, "`messages[0].content[0]`"),
        ({"messages": [{"role": "user", "content": [{"type": "tool_result", "content": 5}]}]}, 400, "[0].content`"),
        ({"top_p": -0.5}, 400, "`top_p`"),
        ({"messages": [{"role": "user", "content": "tide " * 9000}]}, 400, "prompt is too long"),
        ({"tool_choice": {"type": "any"}}, 400, "`tool_choice`"),
        ({"tools": [tool()]}, 400, "`tools[0]` has OpenAI's shape"),
        ({"tools": [TIDE, tool()["function"]]}, 400, "`tools[1]` has OpenAI's shape"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, 400, "web_search_20250305"),
        ({"messages": [{"role": "user", "content": [{"type": "tool_use"}]}]}, 400, "only an assistant's"),
        ({"cache_salt": "x" * 1025}, 400, "`cache_salt`"),
        ({"thinking": {"type": "off"}}, 400, "`thinking.type`"),
    ],
)
def test_an_error_has_anthropics_shape(qwen, fields, status, cause):
    reply = qwen.post("/v1/messages", ASKING | fields)
    anthropic.types.ErrorResponse.model_validate(reply.json)
    assert (reply.status, cause in reply.json["error"]["message"]) == (status, True)


def test_a_failure_in_a_stream_is_an_error_event(site, worker):
    worker.pause_at = 1
    with client_of(site) as client, client.messages.stream(**ASKING) as stream:
        next(stream)
        site.fail(worker)
        with pytest.raises(anthropic.APIStatusError, match="worker failed"):
            stream.until_done()


def test_a_broken_call_is_text_in_a_whole_message(qwen, messages):
    qwen.say(CALL.replace("2", "two"))
    answer = messages.create(**ASKING, tools=[TIDE])
    assert [block.text for block in answer.content] == ['tide {"port": "Brest", "days": two}']
    assert answer.stop_reason == "end_turn"


def test_the_rest_of_a_billed_system_prompt_a_failed_result_and_a_tool_of_no_type_reach_the_model(qwen, messages):
    use = {"type": "tool_use", "id": "a", "name": "tide", "input": BREST}
    result = {"type": "tool_result", "tool_use_id": "a", "content": "No port.", "is_error": True}
    history = [ASK, {"role": "assistant", "content": [use]}, {"role": "user", "content": [result]}]
    qwen.say("")
    system = "x-anthropic-billing-header: a\nBe brief."
    messages.create(**ASKING | {"messages": history}, system=system, tools=[TIDE | {"type": None}])
    assert all(text in qwen.prompt for text in ("system\nBe brief.", "Tide tables", "Error: No port."))


def test_a_tools_examples_reach_the_model(qwen, messages):
    messages.create(**ASKING, tools=[TIDE | {"input_examples": [{"port": "Cork"}]}])
    assert "Cork" in qwen.prompt


def test_the_cache_salt_reaches_the_worker(qwen, messages):
    messages.create(**ASKING, extra_body={"cache_salt": "alice"})
    assert qwen.workers[0].requests[-1].prompt.salt.endswith("alice")


def test_an_answer_that_fills_the_context_says_so(qwen, messages):
    qwen.say("So " * 500, tokens_per_step=100)
    answer = both_ways(messages, messages=[{"role": "user", "content": "a " * (ROOMY.max_model_len - 100)}])
    assert answer.stop_reason == "model_context_window_exceeded"


def test_a_limit_of_no_tokens_only_fills_the_cache(qwen, messages):
    answer = both_ways(messages, max_tokens=0)
    assert (answer.content, answer.stop_reason, answer.usage.output_tokens) == ([], "max_tokens", 0)


def test_a_last_message_of_the_assistants_is_continued(qwen, messages):
    qwen.say(" six.")
    answer = both_ways(messages, messages=[ASK, {"role": "assistant", "content": "At"}])
    assert (qwen.prompt.endswith("\nAt"), answer.content[0].text) == (True, " six.")


def test_minus_one_turns_off_top_p_and_top_k(qwen, messages):
    messages.create(**ASKING, extra_body={"top_p": -1, "top_k": -1})
    sampling = qwen.workers[0].requests[-1].sampling
    assert (sampling.top_p, sampling.top_k) == (1, None)


@pytest.mark.parametrize(
    ("system", "fields", "thinks"),
    [
        ("x-anthropic-billing-header: a", {}, False),
        ("x-anthropic-billing-header: a", {"thinking": {"type": "adaptive"}}, True),
        ("Code.", {}, True),
    ],
)
def test_claude_code_turns_thinking_off_by_sending_only_an_effort(qwen, messages, system, fields, thinks):
    qwen.say("")
    messages.create(**ASKING, system=system, output_config={"effort": "high"}, **fields)
    assert qwen.prompt.endswith("</think>\n\n") != thinks


def test_a_history_that_ends_with_a_call_can_be_counted_and_not_answered(messages):
    history = [ASK, {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "tide", "input": BREST}]}]
    assert messages.count_tokens(model=MODEL, messages=history).input_tokens > 0
    with pytest.raises(anthropic.BadRequestError, match="ends with a `tool_use`"):
        messages.create(**ASKING | {"messages": history})


def test_the_context_management_that_claude_code_sends_with_thinking_is_accepted(qwen, messages):
    qwen.say(f"{THOUGHT}Six.")
    edits = {"context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}}
    answer = messages.create(**ASKING, thinking={"type": "adaptive"}, extra_body=edits)
    assert [block.type for block in answer.content] == ["thinking", "text"]
