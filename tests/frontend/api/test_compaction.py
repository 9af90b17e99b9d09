"""Compaction in the Responses API, as Codex and the openai SDK ask for it."""

import openai
import pytest

from tests.frontend.api.test_responses import TIDE, both_ways
from tests.frontend.families import ASK, ROOMY
from tests.frontend.site import MODEL

RULE = {"role": "developer", "content": "Be brief."}
HISTORY = [
    RULE,
    ASK,
    {"type": "function_call", "call_id": "a", "name": "tide", "arguments": "{}"},
    {"type": "function_call_output", "call_id": "a", "output": "High at 06:10"},
]
TRIGGER = {"type": "compaction_trigger"}
SUMMARY = "The tide was looked up."


def test_a_trigger_is_answered_with_one_item_which_holds_the_models_summary(qwen):
    qwen.say(SUMMARY)
    answer = both_ways(qwen, input=[*HISTORY, TRIGGER], tools=[TIDE], tool_choice="required")
    (item,) = answer.output
    assert (item.type, answer.status, qwen.workers[0].requests[-1].grammar) == ("compaction", "completed", None)
    assert qwen.prompt.index("High at 06:10") < qwen.prompt.index("Write that summary")
    qwen.openai.responses.create(model=MODEL, input=[ASK, item.to_dict()])
    assert qwen.prompt.index(ASK["content"]) < qwen.prompt.index(SUMMARY)


def test_the_output_of_the_compact_route_is_the_next_input(qwen):
    qwen.say(SUMMARY)
    compacted = qwen.openai.responses.compact(model=MODEL, input=HISTORY, instructions="Not kept.")
    assert [item.type for item in compacted.output] == ["message", "message", "compaction"]
    assert (compacted.object, compacted.usage.output_tokens > 0) == ("response.compaction", True)
    qwen.post("/v1/responses", {"input": compacted.to_dict(warnings=False)["output"]})
    words = ["system\nBe brief.", ASK["content"], SUMMARY, "06:10", "Not kept."]
    assert [word in qwen.prompt for word in words] == [True, True, True, False, False]


def test_the_model_is_told_of_a_summary_that_it_cannot_read(qwen):
    qwen.say("")
    qwen.openai.responses.create(model=MODEL, input=[ASK, {"type": "compaction", "encrypted_content": "gAAAAA"}])
    assert "cannot be read here" in qwen.prompt


@pytest.mark.parametrize(
    ("summary", "words", "status", "code"),
    [("", 1, 500, "server_error"), ("So " * 500, ROOMY.max_model_len - 200, 400, "context_length_exceeded")],
    ids=["empty", "out of room"],
)
def test_a_summary_that_would_lose_the_history_is_a_failure(qwen, summary, words, status, code):
    qwen.say(summary, tokens_per_step=100)
    asked = {"model": MODEL, "input": [{"role": "user", "content": "a " * words}, TRIGGER]}
    with pytest.raises(openai.APIStatusError) as failure:
        qwen.openai.responses.create(**asked)
    *_, last = events = list(qwen.openai.responses.create(**asked, stream=True))
    assert (failure.value.status_code, last.type, last.response.error.code) == (status, "response.failed", code)
    assert [event.sequence_number for event in events] == [0, 1, 2]


@pytest.mark.parametrize(("path", "last"), [("/v1/responses", [TRIGGER]), ("/v1/responses/compact", [])])
def test_a_compaction_that_may_generate_nothing_is_refused(qwen, path, last):
    reply = qwen.post(path, {"input": [ASK, *last], "prompt_cache_options": {"prewarm": True}})
    assert (reply.status, reply.json["error"]["param"]) == (400, "prompt_cache_options.prewarm")
