"""Real chat templates: our prompts against transformers', and calls taken through a template and parsed back."""

import json
import logging
import re

import pytest
from msgspec.structs import replace
from transformers.utils.chat_template_utils import render_jinja_template

from tests.frontend.families import ASK, BREST, SPECIAL_TOKENS, TEMPLATES, calls_in, exchange, tool, with_template
from tests.frontend.inputs.test_prompts import edit_json
from tests.frontend.site import MODEL
from tokenyard.frontend.api.openai.chat import ChatRequest
from tokenyard.frontend.inputs.conversation import render
from tokenyard.frontend.inputs.model import load_model
from tokenyard.frontend.structured.parsing.formats import CALL_FORMATS, REASONING_FORMATS
from tokenyard.frontend.structured.parsing.selection import TOOL_PARSER_OF
from tokenyard.protocol.errors import SetupError

FOR_IMAGES = re.compile("idefics|llava|smolvlm(?!_v2)")  # they take only lists of parts
TEXT_TEMPLATES = [name for name in TEMPLATES if not FOR_IMAGES.match(name)]

PROPERTIES = {
    "zone": {"type": "string", "description": "a<b & l'été"},
    "area": {"type": "integer", "description": "m²"},
}
TOOLS = [tool(parameters={"type": "object", "properties": PROPERTIES, "required": ["zone"]})]
SYSTEM = {"role": "system", "content": "Be brief."}
CHAT = [
    ASK,
    {"role": "assistant", "content": "At six. 潮", "reasoning_content": "Hm."},
    {"role": "user", "content": "Why?"},
]


def rendered(model, messages, **fields):
    (conversation,) = ChatRequest.decode(json.dumps({"messages": messages, **fields}).encode()).request(model).prompts
    return render(conversation, model, "messages")


def theirs(name, messages, **variables):
    """The prompt that transformers renders, or None if the template refuses."""
    try:
        (prompt,), _ = render_jinja_template(
            [messages], chat_template=TEMPLATES[name], add_generation_prompt=True, **SPECIAL_TOKENS, **variables
        )
    except Exception:
        return None
    return prompt


def undated(prompt):
    return re.sub(r"\d+ \w{3} 20\d\d|20\d\d-\d\d-\d\d", "today", prompt)


@pytest.mark.parametrize("name", TEXT_TEMPLATES)
def test_the_prompt_is_transformers_own_wherever_that_loses_nothing(model, name):
    model, compared = with_template(model, name), 0
    cases = [
        ([ASK], [ASK], None, {}, []),
        ([SYSTEM, *CHAT], [SYSTEM, *CHAT], None, {}, []),
        (CHAT, CHAT, None, {"enable_thinking": False}, []),
        ([SYSTEM, ASK], [SYSTEM, ASK], TOOLS, {}, ["Tide tables"]),
        (exchange(BREST), exchange(BREST, encode=dict), TOOLS, {}, ["Tide tables", "Brest", "06:10"]),
    ]
    for sent, decoded, tools, variables, needed in cases:
        expected = theirs(name, decoded, tools=tools, **variables)
        if expected is not None and all(word in expected for word in needed):
            prompt, _ = rendered(model, sent, tools=tools, chat_template_kwargs=variables)
            assert undated(prompt) == undated(expected)
            compared += 1
    assert compared


@pytest.mark.parametrize("name", TEXT_TEMPLATES)
def test_no_template_loses_a_tool_a_call_or_a_result(model, name):
    prompt, _ = rendered(with_template(model, name), exchange(BREST, content=None), tools=TOOLS)
    assert [word for word in ("Tide tables", ASK["content"], "Brest", "06:10") if word not in prompt] == []
    assert '\\"port' not in prompt
    assert "None" not in prompt.partition(ASK["content"])[2]


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "glm4moe", "deepseekv3", "mistral_medium_3_5", "llama3_1"])
def test_developers_parts_and_empty_lists_of_calls_suit_the_fussy_templates(model, name):
    messages = [
        {"role": "system", "content": "A1"},
        {"role": "developer", "content": [{"type": "text", "text": "B2"}]},
        {"role": "user", "content": [{"type": "text", "text": "C3"}]},
        {"role": "assistant", "content": "D4", "tool_calls": [], "refusal": None, "function_call": None},
        {"role": "user", "content": "E5"},
    ]
    prompt, _ = rendered(with_template(model, name), messages)
    assert re.search("A1.*B2.*C3.*D4.*E5", prompt, re.DOTALL)
    assert "'text'" not in prompt


def tool_loop(**fields):
    """Two questions, each followed by a call with reasoning. The loop for the second is still open."""
    ask, caller, result = exchange(BREST, **fields)
    answer = {"role": "assistant", "content": "At six."}
    return [
        ask,
        caller | {"reasoning_content": "Stale."},
        result,
        answer,
        ask,
        caller | {"reasoning_content": "Fresh."},
        result,
    ]


@pytest.mark.parametrize(
    ("name", "turn"),
    [
        ("olmo3_think", "assistant\n<think>Fresh.</think>Wait.\n<function_calls>tide("),
        ("lfm2_v3", "assistant\n<think>Fresh.</think>Wait.\n<tool_call>"),
    ],
)
def test_a_template_with_no_field_for_reasoning_gets_that_of_an_open_tool_loop_in_the_text(model, name, turn):
    prompt, _ = rendered(with_template(model, name), tool_loop(content="Wait."), tools=TOOLS)
    assert turn in prompt and "Stale." not in prompt


LEAVE_REASONING_OUT = ["gemma4_v6", "deepseek_r1_distill", "deepseek_r1_distill_v2"]
LEAVE_REASONING_OUT += ["deepseekv3", "deepseekv3_v2", "deepseekv3_v5", "deepseekv3_v6"]


def test_a_tool_loops_reasoning_reaches_the_prompt_once_unless_the_template_leaves_it_out_by_design(model):
    models = {name: with_template(model, name) for name in TEXT_TEMPLATES if not name.endswith("training")}
    counts = {
        name: rendered(each, tool_loop(), tools=TOOLS, reasoning_effort="high")[0].count("Fresh.")
        for name, each in models.items()
        if each.reasoning_format
    }
    assert {name: count for name, count in counts.items() if count != 1} == dict.fromkeys(LEAVE_REASONING_OUT, 0)


FAMILIES = {
    "qwen3": ["qwen2_5", "qwen3", "qwen3_instruct_2507", "qwen3_thinking_2507"],
    "qwen3_coder": ["qwen3_coder", "qwen3_5_think", "qwen3_5_nothink", "qwen3_6", "nemotron_3_nano"],
    "deepseek_v3": ["deepseekv3", "deepseekv3_v2", "deepseek_r1_distill"],
    "deepseek_v31": ["deepseekv3_v5"],
    "deepseek_v32": ["deepseekv4_1_flash"],
    "glm4": ["glm4moe", "glm4_7", "glm5", "laguna"],
    "llama3_json": ["llama3_1", "llama3_2"],
    "mistral": ["mistral_medium_3_5"],
    "gemma4": ["gemma4", "gemma4_v10"],
    "openai": ["gptoss"],
    "lfm2": ["lfm2_v2", "lfm2_2_5", "lfm2_2_5_v4"],
    "olmo3": ["olmo3_instruct"],
}
TYPES = {"port": "string", "code": "string", "days": "integer", "spring": "boolean", "at": "object", "gap": "null"}
TRICKY = {"port": ' "Brest"\n</b> 潮 ', "code": "007", "days": 2, "spring": True, "at": {"x": [1.5, None]}, "gap": None}


@pytest.mark.parametrize(("parser", "name"), [(parser, name) for parser, names in FAMILIES.items() for name in names])
def test_calls_come_back_from_their_familys_template(model, parser, name):
    model = with_template(model, name)
    tools = [tool(parameters={"type": "object", "properties": {key: {"type": kind} for key, kind in TYPES.items()}})]
    every = [TRICKY] if parser in ("llama3_json", "openai") else [TRICKY, {}, BREST]
    prompt, parser_config = rendered(model, exchange(*every), tools=tools)
    # Llama's call must come first.
    written = prompt.partition(ASK["content"])[2].split("<|end_header_id|>", 1)[-1]
    assert set(model.call_formats) == set(CALL_FORMATS[parser])
    assert calls_in(replace(parser_config, reasoning_state=None), written) == [("tide", each) for each in every]
    # LFM's templates differ in their quotes, and Gemma's sorts the keys.
    arguments = {"days": 2} if parser == "lfm2" else dict(sorted(BREST.items()))
    ours = model.call_formats[parser == "openai"]  # gpt-oss writes another header than its template does
    assert ours.write([("tide", arguments)]).strip() in rendered(model, exchange(arguments), tools=tools)[0]


@pytest.mark.parametrize(
    ("name", "fields", "begun"),
    [
        ("qwen3", {}, False),
        ("qwen3", {"reasoning_effort": "none"}, None),
        ("qwen3", {"reasoning_effort": "none", "chat_template_kwargs": {"enable_thinking": True}}, False),
        ("qwen3_thinking_2507", {}, True),
        ("qwen3_5_think", {}, True),
        ("qwen3_5_nothink", {}, None),
        ("qwen3_5_nothink", {"reasoning_effort": "low"}, True),
        ("deepseek_r1_distill", {}, True),
        ("deepseekv3_v5", {}, None),
        ("deepseekv3_v5", {"reasoning_effort": "high"}, True),
        ("glm4moe", {}, False),
        ("glm4_7", {}, True),
        ("nemotron_3_nano", {"chat_template_kwargs": {"enable_thinking": False}}, None),
        ("qwen2_5", {}, None),
        ("gemma4_v10", {}, None),
        ("gemma4_v10", {"reasoning_effort": "high"}, False),
        ("mistral_medium_3_5", {"reasoning_effort": "high"}, False),
        ("gptoss", {}, False),
    ],
)
def test_the_end_of_the_prompt_says_whether_reasoning_has_begun(model, name, fields, begun):
    _, parser_config = rendered(with_template(model, name), CHAT, **fields)
    assert (parser_config.reasoning_state and parser_config.reasoning_state.begun) is begun


def test_r1_starts_in_its_reasoning_unless_the_template_has_a_way_to_say_so(model):
    assert rendered(with_template(model, "qwen2_5", reasoning_parser="deepseek-r1"), [ASK])[1].reasoning_state.begun
    _, parser_config = rendered(with_template(model, "deepseekv3", reasoning_parser="deepseek-r1"), exchange(BREST))
    assert not parser_config.reasoning_state.begun


def test_the_effort_reaches_a_template_that_knows_it(model):
    assert "effort is set to low" in rendered(with_template(model, "qwen3_8"), [ASK], reasoning_effort="low")[0]


@pytest.mark.parametrize("field", ["reasoning_content", "reasoning"])
def test_earlier_reasoning_reaches_the_template_under_either_name(model, field):
    messages = exchange(BREST)
    messages[1][field] = "Tables needed."
    assert "<think>\nTables needed.\n</think>" in rendered(with_template(model, "qwen3"), messages)[0]


@pytest.mark.parametrize(
    ("model_type", "name", "template", "calls", "reasoning"),
    [
        ("qwen2", MODEL, None, "qwen3", None),
        ("qwen3_moe", MODEL, None, "qwen3", "qwen3"),
        ("deepseek_v3", "DeepSeek-V3", None, "deepseek_v3", None),
        ("deepseek_v32", "deepseek-r1-next", None, "deepseek_v32", "deepseek-r1"),
        ("kimi_k25", MODEL, None, "kimi_k2", None),
        ("glm4", MODEL, None, "glm4", None),
        ("nemotron_h", MODEL, "nemotron_3_nano", "qwen3_coder", "nano-v3"),
        ("qwen3_5", MODEL, "qwen3_5_think", "qwen3_coder", "qwen3"),
        ("deepseek_v3", "DeepSeek-V3.1", "deepseekv3_v5", "deepseek_v31", "qwen3"),
        ("qwen2", MODEL, "deepseek_r1_distill", "deepseek_v3", "qwen3"),
        ("llama", MODEL, None, "qwen3", None),
        ("gemma4", MODEL, "gemma4", "gemma4", "gemma4"),
        ("mistral3", MODEL, "mistral_medium_3_5", "mistral", "mistral"),
        ("gpt_oss", MODEL, "gptoss", "openai", "openai_gptoss"),
        ("lfm2", MODEL, "lfm2", "lfm2", None),
    ],
)
def test_parsers_follow_the_template_and_then_the_model_type(
    folder, caplog, model_type, name, template, calls, reasoning
):
    edit_json(folder / "config.json", model_type=model_type)
    if template:
        (folder / "chat_template.jinja").write_text(TEMPLATES[template], encoding="utf-8")
    with caplog.at_level(logging.INFO, "tokenyard"):
        load_model(name, folder)
    assert f"tool parser is {calls}, because" in caplog.text
    assert f"reasoning parser is {reasoning or 'none'}, because" in caplog.text


def test_a_flag_overrides_the_evidence(model):
    assert with_template(model, "qwen3_5_think", "hermes").call_formats == CALL_FORMATS["qwen3"]
    assert with_template(model, "qwen2_5", reasoning_parser="nano_v3").reasoning_format == REASONING_FORMATS["nano-v3"]
    bare = with_template(model, "qwen3", "none", "none")
    assert (bare.call_formats, bare.reasoning_format) == (None, None)


@pytest.mark.parametrize(
    ("name", "tool_parser", "reasoning_parser"),
    [
        ("qwen3_5_think", "qwen3_xml", "qwen3"),
        ("gptoss", "openai", "openai_gptoss"),
        ("gemma4", "gemma4", "gemma4"),
        ("mistral_medium_3_5", "mistral", "mistral"),
        ("glm4moe", "glm45", "glm45"),
        ("glm4_7", "glm47", "glm45"),
        ("deepseek_r1_distill", "deepseek_v3", "deepseek_r1"),
        ("deepseekv3_v5", "deepseek_v31", "deepseek_v3"),
        ("deepseekv4_1_flash", "deepseek_v41", "deepseek_v4"),
        ("nemotron_3_nano", "qwen3_coder", "nemotron_v3"),
        ("laguna", "poolside_v1", "poolside_v1"),
        ("olmo3_think", "olmo3", "olmo3"),
    ],
)
def test_vllms_names_for_a_model_give_the_formats_that_its_template_shows(model, name, tool_parser, reasoning_parser):
    named, found = with_template(model, name, tool_parser, reasoning_parser), with_template(model, name)
    assert (named.call_formats, named.reasoning_format) == (found.call_formats, found.reasoning_format)


def test_the_log_has_the_name_by_which_a_parser_was_asked_for(model, caplog):
    with caplog.at_level("INFO", "tokenyard"):
        with_template(model, "qwen3", "hermes", "qwen3")
    assert caplog.messages == [
        "The tool parser is qwen3, because hermes was asked for, which is another name for it.",
        "The reasoning parser is qwen3, because qwen3 was asked for.",
    ]


def test_a_parser_that_we_lack_is_refused_with_what_leaving_it_out_would_do(model):
    with pytest.raises(SetupError, match=r"no tool parser 'granite'\. Leave the flag out to get qwen3, because"):
        with_template(model, "qwen3", "granite")
    with pytest.raises(SetupError, match=r"'granite'\. Leave the flag out .* reasoning then comes as content"):
        with_template(model, "qwen2_5", reasoning_parser="granite")


def test_auto_that_finds_nothing_and_an_unknown_name_stop_the_start_with_the_choices(folder):
    with pytest.raises(SetupError, match=r"--tool-parser auto .*'llama'") as refusal:
        load_model(MODEL, folder, tool_parser="auto")
    assert all(name in str(refusal.value) for name in [*TOOL_PARSER_OF, *CALL_FORMATS])
    with pytest.raises(SetupError, match=r"no reasoning parser 'hermes'.*qwen3, deepseek-r1, nano-v3"):
        load_model(MODEL, folder, reasoning_parser="hermes")


@pytest.mark.parametrize("contents", ["{", "[]", '{"model_type": 3}'])
def test_a_malformed_config_is_named(folder, contents):
    (folder / "config.json").write_text(contents)
    with pytest.raises(SetupError, match=r"config\.json is malformed"):
        load_model(MODEL, folder, tool_parser="auto")


@pytest.mark.parametrize("name", TEXT_TEMPLATES)
def test_no_template_loses_or_refuses_what_agents_send_and_no_other_prompt_changes(model, name):
    def bare(key):
        return [{"type": "function", "function": {k: v for k, v in TOOLS[0]["function"].items() if k != key}}]

    def called(*every, content=""):
        return exchange(*every, content=content), exchange(*every, content=content, encode=dict)

    model, late = with_template(model, name), [*CHAT[:2], {"role": "system", "content": "In French."}, CHAT[2]]
    cases = [
        ([SYSTEM, ASK], [SYSTEM, ASK], None, ["Be brief."]),
        (late, late, None, ["In French."]),
        ([SYSTEM, *late], [SYSTEM, *late], None, ["Be brief.", "In French."]),
        ([*late[:2], late[2] | {"role": "developer"}, late[3]], None, None, ["In French."]),
        (*called(BREST, {"port": "Cork"}), TOOLS, ["Tide tables", "Brest", "Cork", "06:10"]),
        (*called(BREST, content="Let me see."), TOOLS, ["Tide tables", "Let me see.", "Brest", "06:10"]),
        ([ASK], [ASK], bare("description"), ["zone"]),
        ([ASK], [ASK], bare("parameters"), ["Tide tables"]),
    ]
    for sent, decoded, tools, needed in cases:
        prompt, _ = rendered(model, sent, tools=tools)
        assert [word for word in needed if word not in prompt] == []
        expected = decoded and theirs(name, decoded, tools=tools)
        if expected and all(word in expected for word in needed):
            assert undated(prompt) == undated(expected)


def test_where_a_message_has_room_for_one_call_each_is_followed_by_its_own_result(model):
    ask, calls, first, second = exchange(BREST, {"port": "Cork"})
    prompt, _ = rendered(
        with_template(model, "llama3_1"), [ask, calls, second | {"content": "07:20"}, first], tools=TOOLS
    )
    assert re.search("Brest.*06:10.*Cork.*07:20", prompt, re.DOTALL)


@pytest.mark.parametrize("name", TEXT_TEMPLATES)
def test_a_past_call_may_have_both_reasoning_and_text(model, name):
    ask, caller, result = exchange(BREST, content="Let me see.")
    prompt, _ = rendered(with_template(model, name), [ask, caller | {"reasoning_content": "Hm."}, result], tools=TOOLS)
    assert "Let me see." in prompt and "Brest" in prompt
    assert name != "gptoss" or "analysis<|message|>Hm.\n\nLet me see.<|end|>" in prompt
