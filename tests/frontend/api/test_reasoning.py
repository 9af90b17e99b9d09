"""Reasoning survives a tool loop in every dialect, whichever part of it a client sends back."""

import anthropic
import pytest

from tests.frontend.api.test_messages import ASKING, client_of
from tests.frontend.api.test_messages import TIDE as ANTHROPIC_TIDE
from tests.frontend.api.test_responses import TIDE, both_ways
from tests.frontend.families import ASK, BREST, CALL, THOUGHT, exchange, tool
from tests.frontend.site import MODEL
from tokenyard.frontend.api.opaque import pack, unpack

REASONING = "Tables needed."
IN_THE_PROMPT = f"assistant\n{THOUGHT}{CALL}<|im_end|>"


@pytest.mark.parametrize(("display", "shown"), [(None, REASONING), ("summarized", REASONING), ("omitted", "")])
def test_thinking_is_signed_before_its_block_closes_and_is_read_back(qwen, display, shown):
    qwen.say(THOUGHT + CALL)
    fields = ASKING | {"tools": [ANTHROPIC_TIDE], "thinking": {"type": "adaptive", "display": display}}
    with client_of(qwen) as client:
        with client.messages.stream(**fields) as stream:
            events = [event for event in stream if event.type.startswith("content_block") and event.index == 0]
            thought, call = stream.get_final_message().content
        *_, signed, closed = events
        assert (thought.thinking, signed.delta.signature, closed.type) == (
            shown,
            thought.signature,
            "content_block_stop",
        )
        assert thought.signature
        assert anthropic.types.ThinkingBlock(**thought.to_dict()) == client.messages.create(**fields).content[0]
        result = {"type": "tool_result", "tool_use_id": call.id, "content": "six"}
        history = [ASK, {"role": "assistant", "content": [thought, call]}, {"role": "user", "content": [result]}]
        client.messages.create(**fields | {"messages": history})
    assert IN_THE_PROMPT in qwen.prompt


@pytest.mark.parametrize("kept", ["content", "summary", "encrypted_content"])
def test_any_one_form_of_a_reasoning_item_is_read_back(qwen, kept):
    qwen.say(THOUGHT + CALL)
    thought, call = both_ways(qwen, tools=[TIDE]).output
    item = {"type": "reasoning", "summary": [], "encrypted_content": "gAAAAAnother=="} | {kept: thought.to_dict()[kept]}
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "six"}
    qwen.openai.responses.create(model=MODEL, input=[ASK, item, call, result], tools=[TIDE])
    assert IN_THE_PROMPT in qwen.prompt


@pytest.mark.parametrize(
    ("summary", "streamed"),
    [
        (None, ["reasoning_text", "reasoning_summary_text"]),
        ("auto", ["reasoning_summary_text"]),
        ("none", ["reasoning_text"]),
    ],
)
def test_reasoning_has_a_summary_unless_the_client_declines_it(qwen, summary, streamed):
    qwen.say(f"{THOUGHT}Six.")
    thought = both_ways(qwen, reasoning={"summary": summary}).output[0]
    assert [part.text for part in thought.summary] == ([] if summary == "none" else [REASONING])
    assert [part.text for part in thought.content] == [REASONING]
    with qwen.openai.responses.stream(model=MODEL, input="Hi", reasoning={"summary": summary}) as stream:
        events = [event for event in stream if "reasoning" in event.type]
    texts = {event.type.split(".")[1]: event.text for event in events if event.type.endswith("text.done")}
    assert texts == dict.fromkeys(streamed, REASONING)
    parts = [event.type.rpartition(".")[2] for event in events if "summary_part" in event.type]
    assert parts == ([] if summary == "none" else ["added", "done"])


@pytest.mark.parametrize(
    "form",
    [
        {"reasoning_content": REASONING},
        {"reasoning": REASONING},
        {"reasoning_details": [{"type": "reasoning.text", "text": text} for text in ("Tables ", "needed.")]},
        {"reasoning_details": [{"type": "reasoning.encrypted", "data": "x"}], "reasoning": REASONING},
        {"thinking_blocks": [{"type": "thinking", "thinking": REASONING, "signature": "x"}]},
        {"content": [{"type": "thinking", "thinking": REASONING}]},
        {"content": [{"type": "thinking", "thinking": [{"type": "text", "text": REASONING}]}]},
        {"content": [{"type": "reasoning", "text": REASONING}]},
    ],
)
def test_a_chats_reasoning_is_read_wherever_its_client_puts_it(qwen, form):
    ask, caller, result = exchange(BREST)
    qwen.say("")
    qwen.chat([ask, caller | form, result], tools=[tool()])
    assert IN_THE_PROMPT in qwen.prompt


def test_an_opaque_string_gives_back_only_what_was_packed_here():
    assert unpack("dG9rZW55YXJkLzE6bWFyw6ll") == "marée" == unpack(pack("marée"))
    assert [unpack(other) for other in (None, "", "é", "gAAAAA_-", "RXFRQg==", pack("") + "/w==")] == [None] * 6
