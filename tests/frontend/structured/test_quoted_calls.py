"""A call that an answer only quotes, in a code fence or a code span, is text and is never run."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from tests.frontend.families import ASK, BREST, CALL, PORT_AND_DAYS, parse, tool
from tests.frontend.structured.test_parsers import JSON, VARIANTS, cut, either_way, parser_config, work
from tokenyard.frontend.structured.parsing.formats import CALL_FORMATS, REASONING_FORMATS
from tokenyard.frontend.structured.parsing.parser import Parser, ReasoningSplitter, ReasoningState

TRIGGERED = [(name, call_format) for name, call_format in VARIANTS if call_format.trigger]
README = {"port": "Run `tide`:\n```sh\ntide\n```\n\n~~~\nor ` not\n```"}
QUOTATIONS = [
    "The log has:\n```\n@\n```\nI did not run it.",
    "```xml\n@\n```",
    "```\r\n@\r\n```\r\n",
    "~~~\n```\n@\n~~~~ \n",
    "````md\n```\n@\n````\n",
    "```\nfirst:\n@\n\nsecond:\n@\n```",
    "1. See:\n\n     ```\n     @\n     ```\n",
    "- ```\n  @\n  ```\n",
    "> ```\n> @\n> ```\n",
    "```md\n```sh\nls\n```\n@\n```",
    "```py\n    ```\n@\n```",
    "```\nls```\nThen:\n```\n@\n```",
    "```\n@```",
    "```\n@\n``` was all.",
    "The log has: ```\n@\n```\nAnd:\n```\n@\n```",
    "Fences start with ``` like this:\n```\n@\n```",
    "~~~ never closed\n```\n@\n```",
    "It wrote `@`, and ``a ` @``.",
    "```@```",
    "Run this: ```sh\nls\n```\nThe log has:\n```\n@\n```\nI did not run it.",
    "Run ```sh and so on\nls\n```\nThe log has:\n```\n@\n```",
    "```markdown\n# Log\n```\n@\n```\n```",
    "Write \\` for a backtick. It wrote `@` and I did not run it.",
    "In `C:\\` it wrote `@`.",
    "A stray ` here.\n\nThen `@`.",
]


def calls_and_text(name, text):
    parts, _ = either_way(parser_config(name), text)
    calls = [json.loads(text) for kind, text in parts if kind != "text"]
    return calls, "".join(text for kind, text in parts if kind == "text")


@pytest.mark.parametrize(("name", "call_format"), VARIANTS)
def test_a_quoted_call_is_text_and_a_call_after_it_is_run(name, call_format):
    for quotation in QUOTATIONS:
        for arguments in BREST, README:
            text = quotation.replace("@", call_format.write([("tide", arguments)]))
            assert calls_and_text(name, text) == ([], text)
        if call_format.trigger:
            assert calls_and_text(name, f"{text}\n{call_format.write([('tide', README)])}") == ([README], text.rstrip())


@pytest.mark.parametrize(("name", "call_format"), TRIGGERED)
@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("```python\nx = 1", ""),
        ("````", "\n```"),
        ("~~~", "\n```"),
        ("A stray ` here.", ""),
        ("A stray ` here.", "\n\nAnd `ls`."),
        ("```\nx = '```'\n```", "\n```\nls\n```"),
        ("Run this: ```sh\nls\n```", "\nThen:\n```sh\npwd\n```"),
        ("Run `ls` and ```pwd```.", "\nThen `ls`."),
    ],
)
def test_what_is_never_closed_or_is_closed_already_hides_nothing(name, call_format, before, after):
    first, second = (call_format.write([("tide", each)]) for each in (README, BREST))
    assert calls_and_text(name, f"{before}\n{first}\n{second}{after}") == ([README, BREST], before + after)


@pytest.mark.parametrize(("name", "call_format"), TRIGGERED)
def test_a_fence_in_a_calls_arguments_opens_nothing(name, call_format):
    call = call_format.write([("tide", opener := {"port": "a\n```\nb"})])
    quoted = f"\n```\n{call}\n```"
    assert calls_and_text(name, f"{call}\n{call}{quoted}") == ([opener, opener], quoted)


@pytest.mark.parametrize(("name", "call_format"), TRIGGERED)
def test_a_quoted_fragment_of_a_call_does_not_swallow_a_real_one(name, call_format):
    call = call_format.write([("tide", BREST)])
    for end in range(len(call)):
        quoted = f"```\n{call[:end]}\n```"
        assert parse(parser_config(name), f"{quoted}\n{call}") == ([("text", quoted), ("tide", JSON)], True)


def test_after_a_fence_that_is_never_closed_calls_keep_their_other_rules():
    assert either_way(parser_config(parallel=False), f"```\n{CALL}\n{CALL}") == (
        [("text", "```"), ("tide", JSON)],
        True,
    )
    cut_off = CALL.partition("est")[0]
    assert either_way(parser_config(), f"```\n{cut_off}") == ([("text", "```"), ("tide", '{"port": "Br')], False)


def test_a_forced_call_is_always_a_call():
    config = replace(parser_config(), tools=replace(parser_config().tools, forced=True))
    assert ("tide", JSON) in either_way(config, f"```\n{CALL}\n```")[0]


@pytest.mark.parametrize("text", ["```\nls -l\nmore", "Use `ls", f"```\n{CALL}\n```\nNot run", f"`{CALL}`\nNot run"])
def test_text_streams_unless_it_follows_a_call_that_is_in_doubt(text):
    parser = Parser(0, parser_config())
    for character in text:
        parser.push(character)
    assert "".join(piece.text for piece in parser.drain()) == text


def test_a_fence_that_the_reasoning_opens_ends_with_it():
    config = parser_config(reasoning_state=ReasoningState(REASONING_FORMATS["qwen3"], True))
    assert either_way(config, f"```\nls</think>{CALL}\n```")[0][:2] == [("reasoning", "```\nls"), ("tide", JSON)]


def test_a_call_that_the_reasoning_quotes_does_not_end_it():
    call = CALL_FORMATS["qwen3_coder"][0].write([("tide", BREST)])
    config = parser_config("qwen3_coder", reasoning_state=ReasoningState(REASONING_FORMATS["nano-v3"], True))
    thought = f"It has:\n```\n{call}\n```\nand `<tool_call>`."
    assert either_way(config, f"{thought}\n</think>No.") == ([("reasoning", thought), ("text", "No.")], False)
    assert either_way(config, thought) == ([("reasoning", thought)], False)
    assert either_way(config, thought + call) == ([("reasoning", thought), ("tide", JSON)], True)
    assert either_way(config, f"```\n{call}") == ([("reasoning", "```"), ("tide", JSON)], True)
    assert ReasoningSplitter(config).split(f"{thought}</think>No.") == (f"{thought}</think>", "No.")


@pytest.mark.parametrize("name", CALL_FORMATS)
@settings(max_examples=60)
@given(data=st.data(), begun=st.booleans())
def test_any_split_of_any_quoting_gives_the_same_parts(name, data, begun):
    calls = st.sampled_from(
        [call_format.write([("tide", each)]) for call_format in CALL_FORMATS[name] for each in (BREST, README)]
    )
    fragments = st.builds(lambda call, end: call[:end], calls, st.integers(0, 90))
    marks = st.sampled_from(["`", "``", "\n```\n", "```", "\n~~~\n", "\n", "\n\n", " a", "\n</think>"])
    text = "".join(data.draw(st.lists(calls | fragments | marks | marks, max_size=10)))
    config = parser_config(name, reasoning_state=ReasoningState(REASONING_FORMATS["nano-v3"], begun))
    assert parse(config, *cut(text, data.draw(st.lists(st.integers(0, len(text)), max_size=12)))) == either_way(
        config, text
    )


@pytest.mark.parametrize("shape", ["```a\n@\n", "```\n@\n```\n", "`@", "```\n<function=tide><parameter=port>\n```\n"])
def test_twice_the_quoting_is_twice_the_work(shape):
    text = shape.replace("@", CALL_FORMATS["qwen3_coder"][0].write([("tide", BREST)]))
    assert work(parser_config("qwen3_coder"), text * 40) < 2.2 * work(parser_config("qwen3_coder"), text * 20)


@pytest.mark.parametrize("stream", [False, True])
def test_no_dialect_runs_a_quoted_call(qwen, stream):
    qwen.say(text := QUOTATIONS[0].replace("@", CALL))
    chat = qwen.chat(tools=[tool()], stream=stream)
    messages = [chunk.choices[0].delta for chunk in chat] if stream else [chat.choices[0].message]
    assert "".join(message.content or "" for message in messages) == text
    assert not any(message.tool_calls for message in messages)
    bodies = {
        "/v1/responses": {"input": [ASK], "tools": [{"type": "function", **tool()["function"]}]},
        "/v1/messages": {"messages": [ASK], "tools": [{"name": "tide", "input_schema": PORT_AND_DAYS}]},
    }
    for path, body in bodies.items():
        answer = qwen.post(path, body | {"stream": stream}).text
        assert ("Brest" in answer, "function_call" in answer, "tool_use" in answer) == (True, False, False)
