"""The parsers on their own: text in, parts out."""

# ruff: noqa: RUF001 (DeepSeek's markers have a full-width bar)

import itertools
import json
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.frontend.families import BREST, PORT_AND_DAYS, calls_in, parse
from tokenyard.frontend.core.tools import Tool, offer
from tokenyard.frontend.structured.parsing.formats import CALL_FORMATS, REASONING_FORMATS
from tokenyard.frontend.structured.parsing.parser import Parser, ParserConfig, ReasoningState

JSON = json.dumps(BREST)
XML = "<function=tide>\n<parameter=port>\nBrest\n</parameter>\n<parameter=days>\n2\n</parameter>\n</function>"
DSML = '<｜DSML｜function_calls>\n<｜DSML｜invoke name="tide">\n{}\n</｜DSML｜invoke>\n</｜DSML｜function_calls>'
DEEPSEEK = "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>{}<｜tool▁call▁end｜><｜tool▁calls▁end｜>"
KIMI = "<|tool_calls_section_begin|><|tool_call_begin|>{}<|tool_call_argument_begin|>{}<|tool_call_end|>"
GLM = ["<arg_key>port</arg_key>", "<arg_value>Brest</arg_value>", "<arg_key>days</arg_key>", "<arg_value>2</arg_value>"]

EXAMPLES = [
    ("qwen3", f'<tool_call>\n{{"name": "tide", "arguments": {JSON}}}\n</tool_call>'),
    ("qwen3", f'<tool_call>{{"arguments":{JSON},"name":"tide"}}</tool_call>\n'),
    ("qwen3", f'<tool_call>{{"name": "tide", "arguments": {json.dumps(JSON)}}}'),
    ("qwen3_coder", f"<tool_call>\n{XML}\n</tool_call>"),
    ("qwen3_coder", f"{XML}\n</tool_call>"),
    ("deepseek_v3", DEEPSEEK.format(f"function<｜tool▁sep｜>tide\n```json\n{JSON}\n```")),
    ("deepseek_v31", DEEPSEEK.format(f"tide<｜tool▁sep｜>{JSON}")),
    ("deepseek_v32", DSML.format(JSON)),
    (
        "deepseek_v32",
        "\n\n"
        + DSML.format(
            '<｜DSML｜parameter name="port" string="true">Brest</｜DSML｜parameter>\n'
            '<｜DSML｜parameter name="days" string="false">2</｜DSML｜parameter>'
        ),
    ),
    ("kimi_k2", KIMI.format("functions.tide:0", JSON) + "<|tool_calls_section_end|>"),
    ("kimi_k2", KIMI.format(" tide:12 ", f" {JSON} ")),
    ("glm4", "\n".join(["<tool_call>tide", *GLM, "</tool_call>"])),
    ("glm4", "".join(["<tool_call>tide", *GLM, "</tool_call>"])),
    ("llama3_json", f'{{"name": "tide", "parameters": {JSON}}}'),
    ("llama3_json", f'<|python_tag|>{{"type": "function", "name": "tide", "arguments": {JSON}}}'),
    ("mistral", f'[TOOL_CALLS] [{{"name": "tide", "arguments": {JSON}, "id": "k3Xq81mZa"}}]'),
    ("mistral", f"[TOOL_CALLS]tide[CALL_ID]k3Xq81mZa[ARGS]{JSON}"),
    ("mistral", f"[TOOL_CALLS]tide[ARGS]{JSON}"),
    (
        "minimax_m2",
        '<minimax:tool_call><invoke name="tide">\n<parameter name="port">Brest</parameter>\n'
        '<parameter name="days">2</parameter>\n</invoke></minimax:tool_call>',
    ),
    (
        "seed_oss",
        "<seed:tool_call>\n<function=tide>\n<parameter=port>Brest</parameter>\n"
        "<parameter=days>2</parameter>\n</function>\n</seed:tool_call>",
    ),
    ("gemma4", '<|tool_call>call:tide{port:<|"|>Brest<|"|>,days:2}<tool_call|>'),
    ("gemma4", '<|tool_call>call:tide{ <|"|>port<|"|>: "Brest", days: 2, }\n<tool_call|>'),
    ("openai", f"<|channel|>commentary to=functions.tide <|constrain|>json<|message|>{JSON}<|call|>"),
    ("openai", f" to=functions.tide<|channel|>commentary json<|message|>{JSON}"),
    ("openai", f"<|channel|>analysis to=tide code<|message|>{JSON}<|call|><|start|>functions.tide to=assistant"),
    ("lfm2", '<|tool_call_start|>[tide(port="Brest", days=2)]<|tool_call_end|>'),
    ("lfm2", "<|tool_call_start|>[\n  tide(port = 'Brest',days=2,),\n] <|tool_call_end|>"),
    ("olmo3", '<function_calls>tide(port="Brest", days=2)</function_calls>'),
    ("pythonic", "[tide(port='Brest', days=2)]"),
    ("pythonic", f"<|python_start|>[tide(**{JSON})]<|python_end|>"),
]
VARIANTS = [(name, call_format) for name, format in CALL_FORMATS.items() for call_format in format]

WORDS = st.text(st.sampled_from('ab \n\\"<>/{}潮🦀'), max_size=8)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | WORDS,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(WORDS, inner, max_size=2),
    max_leaves=4,
)
ARGUMENTS = st.fixed_dictionaries({}, optional={"port": WORDS, "days": VALUES.filter(lambda v: not isinstance(v, str))})


def parser_config(name="qwen3", parameters=PORT_AND_DAYS, parallel=True, reasoning_state=None):
    return ParserConfig(
        reasoning_state, offer([Tool.of("tide", "", parameters, False)], False, None, parallel), CALL_FORMATS[name]
    )


def cut(text, points):
    return [text[start:end] for start, end in itertools.pairwise([0, *sorted(points), len(text)])]


@pytest.mark.parametrize(("name", "text"), EXAMPLES)
def test_a_call_is_read_whole_or_a_character_at_a_time(name, text):
    assert parse(parser_config(name), text) == parse(parser_config(name), *text) == ([("tide", JSON)], True)


@pytest.mark.parametrize(("name", "call_format"), VARIANTS)
@settings(max_examples=30)
@given(every=st.lists(ARGUMENTS, min_size=1, max_size=3))
def test_written_calls_are_read_back(name, call_format, every):
    calls = [("tide", arguments) for arguments in (every[:1] if call_format.separator is None else every)]
    assert calls_in(parser_config(name), call_format.write(calls)) == calls


@pytest.mark.parametrize("name", CALL_FORMATS)
@settings(max_examples=60)
@given(data=st.data(), reasoning_format=st.sampled_from(list(REASONING_FORMATS.values())), begun=st.booleans())
def test_any_split_of_any_output_gives_the_same_parts(name, data, reasoning_format, begun):
    examples = st.sampled_from([text for format, text in EXAMPLES if format == name])
    written = st.builds(
        lambda call_format, each: call_format.write([("tide", each)]), st.sampled_from(CALL_FORMATS[name]), ARGUMENTS
    )
    scraps = st.builds(lambda text, start, end: text[start:end], examples, st.integers(0, 60), st.integers(-60, 60))
    opening, closing = reasoning_format.opening, reasoning_format.closing
    tags = st.sampled_from([opening, f"\n{closing}\n\n", closing[:5]])
    text = "".join(data.draw(st.lists(examples | written | scraps | tags | WORDS, max_size=6)))
    points = data.draw(st.lists(st.integers(0, len(text)), max_size=12))
    config = parser_config(name, reasoning_state=ReasoningState(reasoning_format, begun))
    assert parse(config, *cut(text, points)) == parse(config, *text) == parse(config, text)


@pytest.mark.parametrize("name", [name for name in CALL_FORMATS if name != "openai"])  # whose headers are no content
@given(data=st.data())
def test_output_in_which_no_call_begins_is_all_content(name, data):
    examples = st.sampled_from([text for format, text in EXAMPLES if format == name])
    starts = st.builds(lambda text, end: text[:end], examples, st.integers(0, 50))
    text = "".join(data.draw(st.lists(starts | WORDS, min_size=1, max_size=5))) + "."
    parts, _ = parse(parser_config(name), *text)
    assert parts == [("text", text)] or any(kind != "text" for kind, _ in parts)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("qwen3", "see <tool_"),
        ("qwen3", "Write <tool_call> and then JSON. \n"),
        ("qwen3", '<tool_call>\n{"name": "tide", "arguments": {oops}}\n</tool_call>'),
        ("qwen3", f"<tool_call>\n{XML}\n</tool_call>"),
        ("glm4", "<tool_call>is a tag</tool_call>"),
        ("llama3_json", f'{{"name": "Ada", "parameters": {JSON}}}'),
        ("llama3_json", '{"name": "tide", "height": 4}'),
        ("llama3_json", '{"name": "tide", "type": "physical", "id": 3}'),
        ("llama3_json", '<|python_tag|>search.call(query="tide")'),
        ("gemma4", "<|tool_call>call:tide{as you like}<tool_call|>"),
        ("lfm2", '<|tool_call_start|>[tide("Brest")]<|tool_call_end|>'),
        ("pythonic", "[range(stop=3)]"),
        ("pythonic", "[tide](tables.html) and [tide(port='Brest')]"),
    ],
)
def test_what_is_not_a_call_is_content(name, text):
    assert parse(parser_config(name), *text) == ([("text", text)], False)


def test_content_around_calls_is_kept_less_the_whitespace_that_sets_them_off():
    call = EXAMPLES[0][1]
    parts = [("text", "Let me see."), ("tide", JSON), ("tide", JSON), ("text", "\nDone.")]
    assert parse(parser_config(), f"Let me see.\n{call}\n{call}\nDone.\n") == (parts, True)
    assert parse(parser_config(parallel=False), f"{call}\n{call}") == ([("tide", JSON)], True)


@pytest.mark.parametrize(("name", "call_format"), VARIANTS)
def test_arguments_leave_as_they_come(name, call_format):
    parser = Parser(0, parser_config(name))
    parser.push(call_format.write([("tide", BREST)]).partition("Brest")[0] + "Bre")
    assert "".join(piece.text for piece in parser.drain()) == '{"port": "Bre'


@pytest.mark.parametrize(("name", "call_format"), VARIANTS)
def test_a_call_with_no_arguments_has_an_empty_object(name, call_format):
    assert parse(parser_config(name), *call_format.write([("tide", {})])) == ([("tide", "{}")], True)


@pytest.mark.parametrize(("name", "call_format"), VARIANTS)
def test_a_string_may_hold_the_markers_that_end_it(name, call_format):
    arguments = {"port": f"a{call_format.parameters.end if call_format.parameters else call_format.end}b"}
    assert calls_in(parser_config(name), call_format.write([("tide", arguments)])) == [("tide", arguments)]


def test_broken_arguments_are_passed_on_but_do_not_count_as_a_call():
    text = '<tool_call>{"name": "tide", "arguments": {"port": "Brest",\n</tool_call> Sorry.'
    assert parse(parser_config(), text) == ([("tide", '{"port": "Brest",\n'), ("text", " Sorry.")], False)


def test_a_line_break_in_a_json_string_is_escaped():
    text = '<tool_call>{"name": "tide", "arguments": {"port": "a\nb"}}'
    assert calls_in(parser_config(), text) == [("tide", {"port": "a\nb"})]


@pytest.mark.parametrize("name", ["qwen3_coder", "glm4"])
@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        *(({"type": "string"}, text, text) for text in ["  x = 1\n", "\n", "10_000", "007", "null", "true", '"a"', ""]),
        ({"type": "integer"}, "7", 7),
        ({"type": "integer"}, "007", "007"),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "boolean"}, "True", True),
        ({"type": ["string", "null"]}, "None", None),
        ({"type": ["string", "null"]}, "7", "7"),
        ({"anyOf": [{"type": "array"}, {"type": "string"}]}, "[1]", [1]),
        ({"type": "array"}, "['Brest', 'Cork']", ["Brest", "Cork"]),
        ({"type": "array"}, "('a', \"it's\", .5, 1_000,)", ["a", "it's", 0.5, 1000]),
        ({"type": "array"}, """["a", 'b', (None,)]""", ["a", "b", [None]]),
        ({"type": "object"}, "{'deep': True, 1: {}}", {"deep": True, "1": {}}),
        ({"type": "object"}, '{"deep": True, "x": None, "y": "None"}', {"deep": True, "x": None, "y": "None"}),
        ({"type": "array"}, "[it's Brest]", "[it's Brest]"),
        ({"type": "array"}, "['a'] + ['b']", "['a'] + ['b']"),
        ({"type": "string"}, "['a']", "['a']"),
        ({}, "(1)", "(1)"),
        ({"type": "array"}, '["a\nb"]', ["a\nb"]),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"$ref": "#/$defs/code"}, "1", "1"),
        ({"$ref": "#/properties/x"}, "1", 1),
        ({"type": 5, "anyOf": 5}, "{}", {}),
    ],
)
def test_a_raw_value_takes_its_type_from_the_schema(name, schema, text, value):
    config = parser_config(name, {"properties": {"x": schema}, "$defs": {"code": {"type": "string"}}})
    written = CALL_FORMATS[name][0].write([("tide", {"x": text})])
    assert either_way(config, written) == ([("tide", json.dumps({"x": value}))], True)


def either_way(config, text):
    """Parses `text` whole and a character at a time, checks that the results agree, and returns them."""
    assert parse(config, text) == parse(config, *text)
    return parse(config, text)


def test_escapes_that_json_lacks_are_repaired():
    text = r'<tool_call>{"name": "tide", "arguments": {"port": "it\'s \d C:\users \u00e9\\d\n\""}}'
    [(_, arguments)], called = either_way(parser_config(), text)
    assert (json.loads(arguments), called) == ({"port": "it's \\d C:\\users é\\d\n\""}, True)


@pytest.mark.parametrize(
    ("rest", "parts", "called"),
    [
        ("\n<parameter=days>\n2\n</parameter>\n</function>\n</tool_call>", [("tide", JSON)], True),
        (f"\n</function>\n</tool_call>\n<tool_call>\n{XML}", [("tide", '{"port": "Brest"}'), ("tide", JSON)], True),
        ("\n</parameter>\n</tool_call>\nDone", [("tide", '{"port": "Brest"}'), ("text", "\nDone")], True),
        ("\n</parameter>\n", [("tide", '{"port": "Brest"')], False),
        ("\n</parameter>\n</func", [("tide", '{"port": "Brest"')], False),
    ],
)
def test_a_value_ends_though_the_model_leaves_out_a_closing_tag(rest, parts, called):
    text = f"<tool_call>\n<function=tide>\n<parameter=port>\nBrest{rest}"
    assert either_way(parser_config("qwen3_coder"), text) == (parts, called)


def test_a_value_may_hold_tags_that_open_no_missing_parameter_and_end_no_call():
    calls = [("tide", {"port": "a\n<parameter=port>\n<parameter=wind>\nb <parameter=days>\n</function>\nc"})]
    assert calls_in(parser_config("qwen3_coder"), CALL_FORMATS["qwen3_coder"][0].write(calls)) == calls


@pytest.mark.parametrize("name", ["qwen3_coder", "glm4", "deepseek_v32"])
@pytest.mark.parametrize(
    ("kind", "value"), [("array", ["a", "Brest"]), ("object", {"a": "Brest"}), (["string", "null"], "null in Brest")]
)
def test_arrays_objects_and_optional_strings_leave_as_they_come(name, kind, value):
    config, text = (
        parser_config(name, {"properties": {"x": {"type": kind}}}),
        CALL_FORMATS[name][0].write([("tide", {"x": value})]),
    )
    parser = Parser(0, config)
    parser.push(text.partition("Brest")[0] + "Bre")
    assert "".join(piece.text for piece in parser.drain()) == json.dumps({"x": value}).partition("st")[0]
    assert either_way(config, text) == ([("tide", json.dumps({"x": value}))], True)


@pytest.mark.parametrize(
    "root",
    [
        {"$ref": "#/$defs/port", "$defs": {"port": PORT_AND_DAYS}},
        {"anyOf": [{"properties": {}}, PORT_AND_DAYS]},
        {"additionalProperties": {"type": "string"}},
    ],
)
def test_a_string_stays_one_wherever_the_tool_declares_it(root):
    calls = [("tide", {"port": "123"})]
    assert calls_in(parser_config("qwen3_coder", root), CALL_FORMATS["qwen3_coder"][0].write(calls)) == calls


@pytest.mark.parametrize(
    ("rest", "content"),
    [
        (', "days": 2, "id": 1}\n</tool_call>', ', "days": 2'),
        (', "Sorry, no.', ', "Sorry, no.'),
        (", or not", ", or not"),
    ],
)
def test_what_follows_the_arguments_is_content(rest, content):
    text = f'<tool_call>{{"name": "tide", "arguments": {JSON}{rest}'
    assert either_way(parser_config(), text)[0] == [("tide", JSON), ("text", content)]


@pytest.mark.parametrize("tag", ["", "<|python_tag|>"])
@pytest.mark.parametrize(("between", "after"), [("; ", ""), (";", ";\n"), ("\n", ""), ("; <|python_tag|>", "")])
def test_llama_may_make_several_calls(tag, between, after):
    call = f'{{"name": "tide", "parameters": {JSON}}}'
    if tag or "<" not in between:
        text = tag + call + between + call + after
        assert either_way(parser_config("llama3_json"), text) == ([("tide", JSON)] * 2, True)
    assert either_way(parser_config("llama3_json"), f"{tag}{call}; or not")[0] == [("tide", JSON), ("text", "; or not")]


@given(
    value=st.recursive(st.text() | st.floats(allow_nan=False, allow_infinity=False) | VALUES, st.lists, max_leaves=4)
)
def test_whatever_python_prints_is_read_back(value):
    for spell in repr, ascii:
        assert calls_in(parser_config("pythonic"), f"[tide(x={spell(value)})]") == [("tide", {"x": value})]


def test_a_python_string_may_have_triple_quotes_and_escapes_that_mean_nothing():
    text = "[tide(a='''it's\n\"x\"''', b='C:\\xampp\\Users \\d', c='a\\\nb', d='')]"
    arguments = {"a": 'it\'s\n"x"', "b": "C:\\xampp\\Users \\d", "c": "ab", "d": ""}
    assert either_way(parser_config("pythonic"), text) == ([("tide", json.dumps(arguments))], True)


@pytest.mark.parametrize(
    ("name", "text", "arguments"),
    [
        ("lfm2", "<|tool_call_start|>[tide(days=1 + 1)]<|tool_call_end|>", '{"days": 1 + 1)]'),
        ("gemma4", "<|tool_call>call:tide{port:Brest}<tool_call|>", '{"port": Brest}'),
        ("gemma4", '<|tool_call>call:tide{port:<|"|>Bre', '{"port": "Bre'),
    ],
)
def test_arguments_that_are_no_literals_are_passed_on_but_do_not_count_as_a_call(name, text, arguments):
    assert either_way(parser_config(name), text) == ([("tide", arguments)], False)


def test_a_value_may_be_nested_deeper_than_python_can_recurse():
    nested = "[" * 5000 + "]" * 5000
    assert parse(parser_config("pythonic"), f"[tide(x={nested})]")[0] == [("tide", f'{{"x": {nested}}}')]


@pytest.mark.parametrize(("name", "call_format"), VARIANTS)
def test_a_name_that_only_one_namespace_has_is_resolved(name, call_format):
    def called(*offered):
        tools = offer([Tool.of(each, "", PORT_AND_DAYS, False) for each in offered], False, None, True)
        return parse(ParserConfig(None, tools, CALL_FORMATS[name]), call_format.write([("tide", {"port": "12"})]))[0]

    assert called("sea.tide", "sea.riptide") == [("sea.tide", '{"port": "12"}')]
    assert called("sea.tide", "tide") == [("tide", '{"port": "12"}')]
    assert called("sea.tide", "river.tide")[0][0] == ("text" if call_format.unmarked else "tide")


def work(config, text):
    """The cost of parsing: the function calls made, plus the characters that the cursor holds after each piece."""
    parser, counter, held = Parser(0, config), itertools.count(), 0
    sys.setprofile(lambda *_: next(counter))
    try:
        for start in range(0, len(text), 4):
            parser.push(text[start : start + 4])
            held += len(parser._cursor._text)
            if parser.done:
                break
        parser.close()
    finally:
        sys.setprofile(None)
    return next(counter) + held


@pytest.mark.parametrize(("name", "text"), EXAMPLES)
def test_twice_the_text_is_twice_the_work(name, text):
    head = text.partition("Brest")[0]
    for shape in (lambda n: head + "Brest " * n, lambda n: head * (n // 10), lambda n: text[:12] + " " * 6 * n):
        work(parser_config(name), shape(200))  # compiles the format's patterns, unless an earlier test has
        assert work(parser_config(name), shape(400)) < 2.2 * work(parser_config(name), shape(200))
