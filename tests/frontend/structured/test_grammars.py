"""The grammars that workers are sent, run in llguidance: what a model may write, and how that is parsed."""

import json
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import openai
import pytest

from tests.frontend.families import (
    ASK,
    BREST,
    CALL,
    MARKERS,
    calls_in,
    parse,
    planned,
    tool,
    with_markers,
    with_template,
)
from tests.frontend.site import MODEL
from tests.frontend.structured.request_grammar import DAYS, PATTERNED, SHORT, RequestGrammar, llguidance_tokenizer
from tests.matrix import matrix
from tests.waiting import wait_until
from tokenyard.frontend.core.errors import InvalidRequest
from tokenyard.frontend.structured.grammar import answer, checker
from tokenyard.frontend.structured.parsing.formats import CALL_FORMATS

VARIANTS = [
    (name, call_format) for name, format in CALL_FORMATS.items() for call_format in format if call_format.evidence
]
PLAIN = {
    "type": "object",
    "properties": {
        "port": SHORT,
        "unit": {"$ref": "#/$defs/unit"},
        "note": {"anyOf": [SHORT, {"type": "null"}], "description": "Optional"},
        "days": {"type": "integer", "minimum": 1, "maximum": 9},
        "at": {"type": "array", "items": {"$ref": "#/$defs/unit"}, "maxItems": 2},
    },
    "required": ["port", "days"],
    "additionalProperties": False,
    "$defs": {"unit": {"type": "string", "enum": ["m", "ft"]}},
}
FINAL = "<|channel|>final<|message|>"
AS_DAYS = {"type": "json_schema", "json_schema": {"name": "days", "schema": DAYS}}


@pytest.fixture(params=matrix(["markers as tokens", "markers as text"], quick=["markers as tokens"]))
def tokenizer(request, model):
    return with_markers(model.tokenizer, True) if request.param == "markers as tokens" else model.tokenizer


def model_writing(model, tokenizer, name, call_format):
    """A model that writes its calls in `call_format`, a variant of the parser `name`."""
    format = [call_format, *(other for other in CALL_FORMATS[name] if other is not call_format)]
    return with_template(model, "qwen2_5", tokenizer=tokenizer, call_formats=format)


@pytest.mark.parametrize("special", [True, False])
def test_markers_are_the_tokens_that_llguidance_does_not_take_for_text(model, special):
    tokenizer = with_markers(model.tokenizer, special)
    tokens = map(tokenizer.backend.token_to_id, MARKERS)
    assert [marker in tokenizer.markers for marker in MARKERS] == list(
        map(llguidance_tokenizer(tokenizer).is_special_token, tokens)
    )


@pytest.mark.parametrize(("name", "call_format"), VARIANTS)
def test_whatever_a_forced_model_writes_parses_to_calls_that_fit_their_schemas(model, tokenizer, name, call_format):
    schemas = {"tide": PLAIN, "tide.code": PATTERNED, "now": {}}
    tools = [tool(name, schema, strict=True) for name, schema in schemas.items()]
    grammar = RequestGrammar(model_writing(model, tokenizer, name, call_format), tools=tools, tool_choice="required")
    # A Harmony answer may always reason, and random tokens would hardly ever stop.
    thought = "<|channel|>analysis<|message|>Hm.<|end|>" if call_format.harmony else ""
    for seed in range(12):
        for called, arguments in calls_in(grammar.parser_config, grammar.sample(seed, thought)):
            jsonschema.validate(arguments, schemas[called])
    natural = [("tide", {"port": "Brest", "unit": "m", "note": None, "days": 2, "at": ["ft"]}), ("now", {})]
    assert grammar.accepts(call_format.write(natural[:1]))
    assert grammar.accepts(call_format.write(natural)) == (call_format.separator is not None)
    assert not grammar.accepts("Hello")


@pytest.mark.parametrize(("name", "call_format"), VARIANTS)
def test_a_strict_tool_leaves_text_free_and_holds_calls_to_its_schema(model, tokenizer, name, call_format):
    grammar = RequestGrammar(
        model_writing(model, tokenizer, name, call_format), tools=[tool(strict=True)], parallel_tool_calls=False
    )
    preamble = "Let me see <b>.\n" if call_format.trigger else ""
    assert grammar.accepts((FINAL if call_format.harmony else "") + "It is at <six> {or so}.")
    assert grammar.accepts(preamble + call_format.write([("tide", BREST)]))
    for calls in [("tide", {"days": "two"})], [("wind", BREST)], [("tide", BREST)] * 2:
        assert not grammar.accepts(preamble + call_format.write(calls))


@pytest.mark.parametrize(("name", "call_format"), [each for each in VARIANTS if each[1].trigger])
def test_a_strict_tool_lets_an_answer_quote_a_call(model, tokenizer, name, call_format):
    grammar, call = (
        RequestGrammar(model_writing(model, tokenizer, name, call_format), tools=[tool(strict=True)]),
        call_format.write([("tide", BREST)]),
    )
    answer = f"The log has:\n```\n{call}\nand more\n```\nI did not run it."
    assert grammar.accepts(answer)
    assert parse(grammar.parser_config, answer) == ([("text", answer)], False)
    assert grammar.accepts(f"{answer}\n{call}")
    assert not grammar.accepts(f"The log has:\n{call}\nand more")
    assert not grammar.accepts(answer.replace(call, call_format.write([("tide", {"days": "two"})])))


@pytest.mark.parametrize(("name", "call_format"), VARIANTS)
def test_with_a_format_and_tools_the_model_may_answer_or_call(model, tokenizer, name, call_format):
    grammar = RequestGrammar(
        model_writing(model, tokenizer, name, call_format), tools=[tool()], response_format=AS_DAYS
    )
    header = FINAL if call_format.harmony else ""
    texts = [header + '{"days": 2}', call_format.write([("tide", BREST)]), header + "Two days."]
    assert list(map(grammar.accepts, texts)) == [True, True, False]


def test_a_named_tool_is_called_once_even_with_no_parser_and_a_schema_that_cannot_all_be_enforced(model):
    unique = {"properties": {"at": {"type": "array", "uniqueItems": True}}}
    fields = {
        "tools": [tool(), tool("wind", unique)],
        "tool_choice": {"type": "function", "function": {"name": "wind"}},
    }
    grammar, call = RequestGrammar(with_template(model, "smollm2", "none"), **fields), ("wind", {"at": [1]})
    (call_format,) = grammar.parser_config.call_formats
    assert [grammar.accepts(call_format.write(calls)) for calls in ([call], [call] * 2, [("tide", BREST)])] == [
        True,
        False,
        False,
    ]
    assert calls_in(grammar.parser_config, call_format.write([call])) == [call]


@pytest.mark.parametrize(
    ("name", "fields", "allowed"),
    [
        ("qwen3", {}, ["<think>\nHm {.\n</think>\n\n", ""]),
        ("qwen3_5_think", {}, ["Hm {.\n</think>\n\n", "<think>\nHm {.\n</think>\n\n"]),
        ("qwen3", {"reasoning_effort": "none"}, [""]),
    ],
)
def test_a_model_may_think_before_the_schema_applies(model, tokenizer, name, fields, allowed):
    grammar = RequestGrammar(with_template(model, name, tokenizer=tokenizer), response_format=AS_DAYS, **fields)
    for opening in ["", "Hm {.\n</think>\n\n", "<think>\nHm {.\n</think>\n\n", "<think></think>Well</think>"]:
        assert grammar.accepts(opening + '{"days": 2}') == (opening in allowed)
        assert not grammar.accepts(opening + "Two days.")
    assert parse(grammar.parser_config, allowed[0] + '{"days": 2}')[0][-1] == ("text", '{"days": 2}')


@pytest.mark.parametrize(
    ("name", "thought", "header"),
    [
        ("gemma4", "<|channel>thought\nHm {.\n<channel|>", ""),
        ("mistral_medium_3_5", "[THINK]Hm {.[/THINK]", ""),
        ("gptoss", "<|channel|>analysis<|message|>Hm {.<|end|><|start|>assistant", FINAL),
    ],
)
def test_each_family_may_think_in_its_own_way_before_a_schema_or_a_forced_call(model, tokenizer, name, thought, header):
    model = with_template(model, name, tokenizer=tokenizer)
    answer, forced = (
        RequestGrammar(model, response_format=AS_DAYS),
        RequestGrammar(model, tools=[tool()], tool_choice="required"),
    )
    content, call = header + '{"days": 2}', model.call_formats[0].write([("tide", BREST)])
    for grammar, good, bad, part in (answer, content, call, "text"), (forced, call, content, "tide"):
        assert [grammar.accepts(text) for text in (good, thought + good, thought + bad)] == [True, True, False]
        assert [kind for kind, _ in parse(grammar.parser_config, thought + good)[0]] == ["reasoning", part]


def test_harmony_may_speak_before_a_strict_call_with_either_header(model, tokenizer):
    model = with_template(model, "gptoss", tokenizer=tokenizer)
    grammar, preamble = RequestGrammar(model, tools=[tool(strict=True)]), "<|channel|>commentary<|message|>Wait.<|end|>"
    for call_format in model.call_formats:
        good, bad = (
            f"{preamble}<|start|>assistant{call_format.write([('tide', {'days': days})])}" for days in (2, "two")
        )
        assert (grammar.accepts(good), grammar.accepts(bad)) == (True, False)
        assert parse(grammar.parser_config, good) == ([("text", "Wait."), ("tide", '{"days": 2}')], True)


def test_harmony_with_no_tool_parser_makes_a_forced_call_in_its_final_message(model):
    grammar = RequestGrammar(with_template(model, "gptoss", "none"), tools=[tool()], tool_choice="required")
    assert grammar.accepts(FINAL + CALL)
    assert calls_in(grammar.parser_config, FINAL + CALL) == [("tide", BREST)]


def test_under_a_grammar_the_first_closing_tag_ends_the_reasoning(model):
    grammar, text = RequestGrammar(with_template(model, "qwen3"), guided_regex=".+"), "<think>a `</think>` b"
    assert grammar.accepts(text)
    assert parse(grammar.parser_config, text)[0] == [("reasoning", "a `"), ("text", "` b")]


def test_a_model_may_think_before_a_strict_call_or_a_regex(model, tokenizer):
    model = with_template(model, "qwen3", tokenizer=tokenizer)
    thought, (call_format,) = "<think>\nHm.\n</think>\n\n", model.call_formats
    strict = RequestGrammar(model, tools=[tool(strict=True)])
    assert strict.accepts(thought + call_format.write([("tide", BREST)]))
    assert strict.accepts(thought + "Six.")
    assert not strict.accepts(thought + call_format.write([("tide", {"days": "two"})]))
    assert RequestGrammar(model, guided_regex="[a-z ]+").accepts(thought + " six")


@pytest.mark.parametrize(
    ("kind", "value", "good", "bad"),
    [
        ("json", DAYS, '{"days": 2}', '{"days":  2}'),
        ("json", json.dumps(DAYS), "{}", "[]"),
        ("regex", r"\d+/\d+", "3/4", "3/"),
        ("choice", ["ebb", 'fl"ow', "潮"], 'fl"ow', "ebbs"),
        ("grammar", 'root ::= "a" root? "b"', "aabb", "aab"),
        ("grammar", 'start: "a" start? "b"', "aabb", "aab"),
    ],
)
def test_vllms_fields_work_under_their_old_and_new_names(model, kind, value, good, bad):
    for fields in {f"guided_{kind}": value}, {"structured_outputs": {kind: value}}:
        grammar = RequestGrammar(model, **fields)
        assert (grammar.accepts(good), grammar.accepts(bad)) == (True, False)


def test_json_mode_allows_any_object(model):
    grammar = RequestGrammar(model, response_format={"type": "json_object"})
    assert (grammar.accepts('{"a": [1, {"b": null}]}'), grammar.accepts("[1]")) == (True, False)


def test_a_choice_may_contain_a_markers_text(model):
    assert RequestGrammar(model, guided_choice=["a<|im_start|>b"]).sample(0) == "a<|im_start|>b"


FOLLOW = """
import sys
from llguidance import LLMatcher, LLTokenizer
for grammar in sys.argv[1:]:
    matcher = LLMatcher(LLTokenizer("byte"), grammar)
    for _ in range(9):
        assert matcher.consume_token(matcher.compute_logit_bias().index(200))
"""


def test_a_grammar_that_forces_endless_text_does_not_hang_whatever_options_it_sets(model):
    endless, forcing = 'start: A "a"\nA: /a+/', '%llguidance {"no_forcing": false}\n'
    sources = endless, endless.replace("A", '"Hi" /[a-z]{2}/ A', 1), forcing + endless
    sources += (f"start: %lark {{\n{forcing}{endless}\n}}",)
    grammars = [planned(model, guided_grammar=source).worker_requests[0][0].grammar for source in sources]
    subprocess.run([sys.executable, "-c", FOLLOW, *grammars], check=True, timeout=30)  # a hang takes no signal


def test_a_grammar_that_fails_on_the_way_is_the_requests_fault(site, worker):
    worker.pause_at = 1
    with ThreadPoolExecutor() as pool:
        whole = pool.submit(site.chat)
        wait_until(lambda: worker.runs)
        chunks = site.chat(stream=True)
        events = site.openai.responses.create(model=MODEL, input=[ASK], stream=True)
        site.fail(worker, "Too many items.")
        with pytest.raises(openai.BadRequestError, match="Too many items"):
            whole.result()
    with pytest.raises(openai.APIError, match="Too many items") as failure:
        list(chunks)
    assert (failure.value.type, list(events)[-1].response.error.code) == ("invalid_request_error", "invalid_prompt")


def chain(links):
    return "start: r0\n" + "".join(f'r{n}: "x" r{n + 1}\n' for n in range(links)) + f'r{links}: "y"'


@pytest.mark.parametrize(
    ("fields", "param", "cause"),
    [
        (
            {"response_format": AS_DAYS | {"json_schema": {"schema": {"type": "tidal"}, "strict": True}}},
            "response_format",
            "tidal",
        ),
        (
            {"response_format": AS_DAYS | {"json_schema": {"schema": {"not": {}}, "strict": True}}},
            "response_format",
            "not",
        ),
        ({"structured_outputs": {"regex": "(?=a)"}}, "structured_outputs.regex", "look-around"),
        ({"structured_outputs": {"json_schema": DAYS}}, "structured_outputs", "unknown field `json_schema`"),
        (
            {"structured_outputs": {"json": DAYS, "disable_any_whitespace": True}},
            "structured_outputs.disable_any_whitespace",
            "does not support",
        ),
        ({"guided_grammar": "root = a"}, "guided_grammar", "neither Lark"),
        ({"guided_grammar": chain(20_000)}, "guided_grammar", "nested too deeply"),
        (
            {"guided_choice": ["x" * checker.MAX_GRAMMAR_BYTES]},
            "guided_choice",
            f"limit is {checker.MAX_GRAMMAR_BYTES}",
        ),
        ({"tools": [tool(parameters={"$ref": "#/nowhere"}, strict=True)]}, "tools", "nowhere"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_grammar_that_cannot_be_used_is_refused_with_its_field_and_the_cause(model, fields, param, cause):
    with pytest.raises(InvalidRequest, match=cause) as refusal:
        planned(model, **fields)
    assert refusal.value.param == param


def test_a_grammar_that_compiles_too_slowly_is_refused(model, monkeypatch):
    monkeypatch.setattr(checker, "COMPILE_LIMIT_S", 0)
    with pytest.raises(InvalidRequest, match="to compile"):
        planned(model, guided_regex="slow+")


def test_one_callers_compiled_grammar_is_not_reused_for_another(model, monkeypatch):
    planned(model, guided_choice=["secret", "no"], cache_salt="alice")
    monkeypatch.setattr(checker, "COMPILE_LIMIT_S", 0)
    planned(model, guided_choice=["secret", "no"], cache_salt="alice")
    with pytest.raises(InvalidRequest, match="to compile"):
        planned(model, guided_choice=["secret", "no"], cache_salt="bob")


def test_other_requests_go_on_while_a_grammar_compiles(site, worker, monkeypatch):
    began, released = threading.Event(), threading.Event()

    def held(*arguments):
        began.set()
        assert released.wait(30)
        return checker.checked(*arguments)

    monkeypatch.setattr(answer, "checked", held)
    with ThreadPoolExecutor() as pool:
        constrained = pool.submit(site.complete, ["a", "b"], guided_regex="a+")
        assert began.wait(30)
        assert site.complete().usage.completion_tokens == 16
        released.set()
        constrained.result()
    assert [request.grammar is not None for request in worker.requests] == [False, True, True]


def test_a_choice_among_thousands_of_labels_allows_each_and_no_other(model):
    labels = [f"topic {number}" for number in range(2500)]
    grammar = RequestGrammar(model, guided_choice=[*labels, 'a "b" | c'])
    assert all(map(grammar.accepts, [*labels[::100], "topic 1", "topic 10", "topic 2499", 'a "b" | c']))
    assert not any(map(grammar.accepts, ["topic 2500", "topic ", "topic 1topic 2", ""]))


def test_an_empty_label_may_be_chosen(model):
    grammar = RequestGrammar(model, guided_choice=["", "yes"])
    assert [grammar.accepts(text) for text in ("", "yes", "no")] == [True, True, False]
