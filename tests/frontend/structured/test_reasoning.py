"""Where reasoning starts and ends in each format, and what else is in a Harmony answer."""

import itertools
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from tests.frontend.families import ASK, BREST, CALL, exchange, parse, serving, tool, with_markers, with_template
from tests.frontend.structured.test_parsers import JSON, VARIANTS, cut, either_way, parser_config, work
from tokenyard.frontend.structured.parsing.formats import CALL_FORMATS, REASONING_FORMATS
from tokenyard.frontend.structured.parsing.parser import Parser, ReasoningSplitter, ReasoningState

ANALYSIS, FINAL = "<|channel|>analysis<|message|>", "<|channel|>final<|message|>"
PREAMBLE, NEXT = "<|channel|>commentary<|message|>", "<|end|><|start|>assistant"
HARMONY_CALL = f"<|channel|>commentary to=functions.tide <|constrain|>json<|message|>{JSON}"


def config(reasoning="qwen3", calls="qwen3", begun=True):
    return parser_config(calls, reasoning_state=ReasoningState(REASONING_FORMATS[reasoning], begun))


HARMONY = config("openai_gptoss", "openai", begun=False)


def streamed(parser_config, text):
    """What has been sent of `text` before it is known to have ended."""
    parser = Parser(0, parser_config)
    for character in text:
        parser.push(character)
    return "".join(piece.text for piece in parser.drain())


@pytest.mark.parametrize(
    ("name", "begun", "text", "parts"),
    [
        ("qwen3", False, "<think>\nHm.\n</think>\n\nSix.", [("reasoning", "Hm."), ("text", "Six.")]),
        ("qwen3", False, "\n<think>\n\n</think>\n\n Six.\n", [("text", " Six.\n")]),
        ("qwen3", False, " Six <think>.", [("text", " Six <think>.")]),
        ("deepseek-r1", True, "Hm. </thin", [("reasoning", "Hm. </thin")]),
        ("deepseek-r1", True, "<think>Hm.</think>Six.", [("reasoning", "Hm."), ("text", "Six.")]),
        ("gemma4", False, "<|channel>thought\n<channel|>Six.", [("text", "Six.")]),
        ("mistral", False, "[1] says <think>.", [("text", "[1] says <think>.")]),
    ],
)
def test_reasoning_is_told_from_content(name, begun, text, parts):
    assert either_way(config(name, begun=begun), text)[0] == parts


@pytest.mark.parametrize(("name", "call_format"), [each for each in VARIANTS if each[1].trigger])
def test_calls_end_the_reasoning_unless_they_are_drafts(name, call_format):
    calls, reads = call_format.write([("tide", BREST)] * 2).lstrip(), config(calls=name)
    assert either_way(reads, f"Need tables.\n\n{calls}\n") == (
        [("reasoning", "Need tables."), *[("tide", JSON)] * 2],
        True,
    )
    for draft in f"Hm. {calls}", f"{calls}\nNo, wait.", calls.partition("est")[0]:
        assert either_way(reads, f"{draft}\n</think>Six.") == ([("reasoning", draft), ("text", "Six.")], False)
    assert either_way(reads, f"{calls} No.")[0] == [("reasoning", f"{calls} No.")]


def test_a_call_that_is_cut_off_or_has_no_tools_stays_reasoning():
    assert either_way(config(), CALL[:50])[0] == [("reasoning", CALL[:50])]
    assert either_way(replace(config(), tools=None), CALL)[0] == [("reasoning", CALL)]


@pytest.mark.parametrize("text", [f"{CALL}\nNo, wait", "Write <tool_call> first", "It ends at `</think>`, so"])
def test_reasoning_streams_on_after_a_draft_or_a_quoted_tag(text):
    assert streamed(config(), text) == text


@pytest.mark.parametrize(("name", "format"), REASONING_FORMATS.items())
@pytest.mark.parametrize(
    "thought", ["It ends at `@`.", "See `<x>a@` and ``@ ` b``, and `@`", "It has:\n```xml\nHm.\n@\n\n@\n```\nSo."]
)
def test_a_closing_tag_that_the_reasoning_quotes_does_not_end_it(name, format, thought):
    thought = thought.replace("@", format.closing)
    text = format.opening + thought + format.closing + (f"<|start|>assistant{FINAL}" if format.harmony else "")
    assert either_way(config(name, begun=False), text + "Six.")[0] == [("reasoning", thought), ("text", "Six.")]


@pytest.mark.parametrize(
    ("thought", "answer"),
    [
        ("A stray ` here.", "Use `ls` first."),
        ("A stray ` here.", "`ls` first."),
        ("A stray ` here.", "Six.\nThen a `."),
        ("Use `ls`.", "It ends at `</think>`."),
        ("```\nls\n```", "```\nls\n```\n</think>"),
        ("```\nnever closed", "Run:\n```sh\nls\n```\n</think>"),
        ("```\nnever closed", "Run:\n```\nls\n```"),
    ],
)
def test_a_backtick_or_fence_that_the_reasoning_leaves_open_hides_no_tag(thought, answer):
    assert either_way(config(), f"{thought}</think>{answer}")[0] == [("reasoning", thought), ("text", answer)]


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        (f"{FINAL}4", [("text", "4")]),
        ("<|channel|>final <|constrain|>json<|message|>{}<|end|>", [("text", "{}")]),
        ("<|channel|>final It is 4", [("text", " It is 4")]),
        (f"{ANALYSIS}A.{NEXT}{ANALYSIS}B.{NEXT}<|channel|>fin", [("reasoning", "A.\nB.")]),
        (
            f"{ANALYSIS}Hm.{NEXT}{PREAMBLE}Wait.{NEXT}{HARMONY_CALL}",
            [("reasoning", "Hm."), ("text", "Wait."), ("tide", JSON)],
        ),
        (f"{PREAMBLE}Wait.{NEXT}{FINAL}4", [("text", "Wait.\n\n4")]),
        (f"{HARMONY_CALL}{NEXT}{HARMONY_CALL}<|call|>{FINAL}Made up.", [("tide", JSON)] * 2),
        ("<|channel|>analysis to=python code<|message|>print(4)", [("reasoning", "print(4)")]),
        ("<|channel|>commentary to=browser.open<|message|>{}", [("text", "{}")]),
        (f"{FINAL}Log:\n```\n{NEXT}{HARMONY_CALL}\n```", [("text", f"Log:\n```\n{NEXT}{HARMONY_CALL}\n```")]),
        (f"{PREAMBLE}```\nls{NEXT}{HARMONY_CALL}", [("text", "```\nls"), ("tide", JSON)]),
    ],
)
def test_harmonys_messages_go_by_their_headers(text, parts):
    assert either_way(HARMONY, text)[0] == parts


@pytest.mark.parametrize("name", REASONING_FORMATS)
@given(data=st.data())
def test_any_split_gives_the_same_parts_and_the_same_text_for_stop_strings(name, data):
    format = REASONING_FORMATS[name]
    reads = HARMONY if format.harmony else config(name, begun=False)
    marks = [format.closing, format.closing[:4], "`", "\n```\n", "\n", " a", CALL, CALL[:40]]
    marks += [NEXT, ANALYSIS, FINAL, PREAMBLE, HARMONY_CALL, "to="] if format.harmony else []
    text = format.opening + "".join(data.draw(st.lists(st.sampled_from(marks), max_size=10)))
    pieces = cut(text, data.draw(st.lists(st.integers(0, len(text)), max_size=12)))
    assert parse(reads, *pieces) == parse(reads, text)
    splitter = ReasoningSplitter(reads)
    splits = [*map(splitter.split, pieces), splitter.split("", last=True)]
    assert tuple(map("".join, zip(*splits, strict=True))) == ReasoningSplitter(reads).split(text, last=True)
    assert "".join(itertools.chain(*splits)) == text


@pytest.mark.parametrize("rest", [[CALL], ["\n", "</think>", "\n\n", "Six", "."]])
def test_tokens_that_only_showed_where_the_reasoning_ends_are_not_counted_in_it(rest):
    parser = Parser(0, config())
    for token in ["A", " `", "stray", *rest]:
        parser.push(token)
    parser.close()
    assert parser.reasoning_tokens == (3 if rest == [CALL] else 5)


@pytest.mark.parametrize("shape", [CALL + " a", CALL, "<tool_call>", "`</think>` ", "</think>\n"])
def test_twice_the_reasoning_is_twice_the_work(shape):
    short, long = (work(config(), f"```\n{shape * count}\n```\n</think>") for count in (40, 80))
    assert long < 2.2 * short


@pytest.mark.parametrize("special", [True, False])
@pytest.mark.parametrize(
    ("name", "before", "after", "header"),
    [
        ("gemma4_v10", "<|channel>thought\n", "\n<channel|>", ""),
        ("mistral_medium_3_5", "[THINK]", "[/THINK]", ""),
        ("gptoss", ANALYSIS, NEXT, FINAL),
    ],
)
def test_a_familys_reasoning_is_served_and_reaches_the_next_prompt(model, special, name, before, after, header):
    model, thought = with_template(model, name, tokenizer=with_markers(model.tokenizer, special)), f"Add them.{after}"
    fields = {"tools": [tool()], "reasoning_effort": "high", "stop": ["Add", "final"]}
    with serving(model) as site:
        site.say(before + thought + model.call_formats[0].write([("tide", BREST)]))
        caller = site.chat([ASK], **fields).choices[0].message
        (call,) = caller.tool_calls
        assert (caller.reasoning, caller.content, json.loads(call.function.arguments)) == ("Add them.", None, BREST)
        # After a result, Gemma's template opens the reasoning itself.
        site.say(("" if name == "gemma4_v10" else before) + thought + header + "4")
        history = [ASK, caller.to_dict(), exchange(BREST)[2] | {"tool_call_id": call.id}]
        deltas = [chunk.choices[0].delta.to_dict() for chunk in site.chat(history, stream=True, **fields)]
        assert ["".join(delta.get(key) or "" for delta in deltas) for key in ("reasoning", "content")] == [
            "Add them.",
            "4",
        ]
        assert before + thought in site.prompt


def test_a_call_with_no_closing_tag_before_it_is_served(model):
    with serving(with_template(model, "qwen3_5_think")) as site:
        site.say("Need tables.\n" + CALL_FORMATS["qwen3_coder"][0].write([("tide", BREST)]))
        (choice,) = site.chat(tools=[tool()]).choices
    assert (choice.message.reasoning, choice.finish_reason) == ("Need tables.", "tool_calls")
