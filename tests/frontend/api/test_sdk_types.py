"""What becomes of every item, block, part, tool, field and stop reason that the openai and anthropic SDKs define.

The tables here say it, and the tests hold them to both the SDKs and the server. In a table of types, the value lists
the members whose text reaches the prompt.
"""

import json
import re
import typing

import anthropic.types
import openai.types.responses
import pytest
from anthropic.types import beta
from msgspec.structs import replace
from openai.types.beta import BetaResponseInputItemParam
from openai.types.chat import ChatCompletionMessageParam
from openai.types.responses import ResponseInputItemParam, ToolParam, response_compact_params, response_create_params

from tests.frontend.api.sdk_examples import by_type, examples, members, records
from tests.frontend.api.test_messages import ASKING, client_of
from tests.frontend.families import ASK, BREST, CALL, PORT_AND_DAYS, ROOMY, THOUGHT, with_template
from tests.frontend.site import MODEL
from tokenyard.frontend.api.anthropic.request import MessagesRequest
from tokenyard.frontend.api.anthropic.writer import StopReason
from tokenyard.frontend.api.openai.chat import ChatRequest
from tokenyard.frontend.api.openai.responses import ResponsesRequest
from tokenyard.frontend.core.errors import InvalidRequest
from tokenyard.frontend.inputs.chat_prompt import chat_prompt
from tokenyard.frontend.inputs.planning import plan

LEFT_OUT, NOTED, REFUSED = "left out", "a note in its place", "refused"

ITEMS = {
    "message": "content",
    "agent_message": "content",
    "reasoning": "content",
    "function_call": "arguments name namespace",
    "function_call_output": "output",
    "custom_tool_call": "input name namespace",
    "custom_tool_call_output": "output",
    "compaction": "",  # another provider's; see test_compaction.py for one of ours
    "current_time_reminder": "current_time",
    "additional_tools": "tools",
    "configuration_update": "tools",
    "apply_patch_call": "operation",
    "apply_patch_call_output": "output",
    "clock_call": "",
    "clock_call_output": "output",
    "computer_call": "action actions",
    "computer_call_output": "output",
    "local_shell_call": "action",
    "local_shell_call_output": "output",
    "multi_agent_call": "arguments",
    "multi_agent_call_output": "output",
    "program": "code",
    "program_output": "result",
    "shell_call": "action",
    "shell_call_output": "output",
    "tool_search_call": "arguments",
    "tool_search_output": "tools",
    "video_metadata_call": "",
    "video_metadata_call_output": "output",
    "video_read_call": "",
    "video_read_call_output": "output",
    "code_interpreter_call": "code outputs",
    "file_search_call": "queries results",
    "image_generation_call": "revised_prompt",
    "mcp_call": "arguments error name output",
    "web_search_call": "action results",
    "mcp_approval_request": LEFT_OUT,
    "mcp_approval_response": LEFT_OUT,
    "mcp_list_tools": LEFT_OUT,
    "reasoning_deadline": LEFT_OUT,
    "item_reference": REFUSED,
    "compaction_trigger": REFUSED,  # anywhere but last
}
BLOCKS = {
    "text": "text",
    "thinking": "thinking",
    "tool_use": "input name",
    "tool_result": "content",
    "document": "context source title",  # one that is not text gets a note
    "search_result": "content source title",
    "compaction": "content tool_changes",
    "tool_addition": "tool",
    "server_tool_use": "input",
    "mcp_tool_use": "input name",
    "advisor_tool_result": "content",
    "bash_code_execution_tool_result": "content",
    "code_execution_tool_result": "content",
    "mcp_tool_result": "content",
    "text_editor_code_execution_tool_result": "content",
    "tool_search_tool_result": "content",
    "web_fetch_tool_result": "content",
    "web_search_tool_result": "content",
    "image": NOTED,
    "container_upload": NOTED,
    "redacted_thinking": LEFT_OUT,
    "fallback": LEFT_OUT,
    "mcp_tool_listing": LEFT_OUT,
    "tool_removal": LEFT_OUT,  # it acts only on a tool that the request has
}
CHAT_ROLES = {
    "system": "content",
    "developer": "content",
    "user": "content",
    "assistant": "content refusal tool_calls",
    "tool": "content",
    "function": "content",
}
CHAT_PARTS = {"text": "text", "refusal": "refusal", "image_url": NOTED, "input_audio": NOTED, "file": NOTED}
RESPONSES_TOOLS = {"function": "description name parameters", "custom": "description format name"}
RESPONSES_TOOLS |= {"namespace": "description name tools"}
ANTHROPIC_TOOLS = {"custom": "description input_examples input_schema name"}

TIDE = {"type": "function", "name": "tide", "parameters": PORT_AND_DAYS}
ANTHROPIC_TIDE = {"name": "tide", "input_schema": PORT_AND_DAYS}
SCHEMA = {"type": "json_schema", "schema": PORT_AND_DAYS}
BODIES = {
    ResponsesRequest: {"input": "Hi", "tools": [TIDE], "seed": 1},
    MessagesRequest: {"messages": [ASK], "tools": [ANTHROPIC_TIDE], "thinking": {"type": "enabled"}},
}

RESPONSES_HONOURED = {
    "input": "Ho",
    "instructions": "Be brief.",
    "max_output_tokens": 5,
    "metadata": {"a": "b"},
    "parallel_tool_calls": False,
    "prompt_cache_options.prewarm": True,
    "reasoning.effort": "none",
    "reasoning.summary": "auto",
    "reasoning.generate_summary": "auto",
    "stream": True,
    "temperature": 0.5,
    "text.format": SCHEMA,
    "tool_choice": "required",
    "tools": [],
    "top_p": 0.5,
}
RESPONSES_DROPPED = """
    access_programs background_options image max_tool_calls prompt_cache_key prompt_cache_retention safety_identifier
    prompt_cache_options.comparison_response_id prompt_cache_options.mode prompt_cache_options.ttl reasoning.context
    reasoning.experimental reasoning.mode service_tier storage_routing store stream_options text.verbosity user
"""
RESPONSES_REFUSED = {
    "background": True,
    "context_management": [{"type": "compaction"}],
    "conversation": "conv_1",
    "include": ["message.output_text.logprobs"],  # its other values ask for what is always there, or never
    "moderation": {"model": "omni"},
    "previous_response_id": "resp_1",
    "prompt": {"id": "p"},
    "top_logprobs": 1,
    "truncation": "auto",
}
MESSAGES_HONOURED = {
    "max_tokens": 0,
    "messages": [ASK, ASK],
    "output_config.effort": "low",
    "output_config.format": SCHEMA,
    "stop_sequences": ["."],
    "stream": True,
    "system": "Be brief.",
    "thinking.budget_tokens": 1024,
    "thinking.display": "omitted",
    "thinking.type": "disabled",
    "tool_choice.disable_parallel_tool_use": True,
    "tool_choice.type": "any",
    "tool_choice.name": "tide",
    "tools": [],
}
MESSAGES_DROPPED = """
    betas billing_policy cache_control diagnostics fallback_credit_token fallbacks inference_geo metadata
    output_config.task_budget server_timeout_minutes service_tier speed thinking.block_binding user_profile_id
    workspace_id
"""
MESSAGES_REFUSED = {
    "compaction": {"type": "summarize"},
    "container": "c",
    "context_management": {"edits": [{"type": "clear_tool_uses_20250919"}]},  # all edits but `clear_thinking`
    "mcp_servers": [{"type": "url", "name": "a", "url": "b"}],
    "resumption": {"type": "enabled"},
    "thread": {"type": "create"},
}
MESSAGES_PARAMS = [module.message_create_params.MessageCreateParamsStreaming for module in (anthropic.types, beta)]
FIELDS = {
    ResponsesRequest: (
        [response_create_params.ResponseCreateParamsStreaming],
        *(RESPONSES_HONOURED, RESPONSES_DROPPED, RESPONSES_REFUSED),
    ),
    MessagesRequest: (MESSAGES_PARAMS, MESSAGES_HONOURED, MESSAGES_DROPPED, MESSAGES_REFUSED),
}

ABSENT_FROM_ANSWERS = {
    "Response": """
        access_programs background completed_at conversation image input_transformations max_tool_calls moderation
        previous_response_id prompt prompt_cache_diagnostics prompt_cache_key prompt_cache_options
        prompt_cache_retention safety_identifier service_tier tool_usage top_logprobs truncation user
    """,
    "ResponseUsage": "",
    "ResponseReasoningItem": "",
    "ResponseOutputMessage": "phase",
    "ResponseOutputText": "logprobs",
    "ResponseFunctionToolCall": "async_ caller namespace",  # a namespace's tool has the last
    "Message": "container diagnostics stop_details",
    "Usage": "cache_creation inference_geo server_tool_use service_tier speed",
    "ThinkingBlock": "",
    "TextBlock": "citations",
    "ToolUseBlock": "caller toolset_name",
}
"""The members of the SDKs' response types that are never given. All are optional."""

SDK_ITEMS = by_type(BetaResponseInputItemParam) | by_type(ResponseInputItemParam)
SDK_BLOCKS = by_type(
    *(members(message)["content"] for each in MESSAGES_PARAMS for message in records(members(each)["messages"]))
)
SDK_CHAT = {examples(members(each)["role"])[0]: each for each in records(ChatCompletionMessageParam)}
SDK_PARTS = by_type(*(members(message)["content"] for message in SDK_CHAT.values()))
SDK_TOOLS = {
    ResponsesRequest: by_type(ToolParam),
    MessagesRequest: by_type(*(members(each)["tools"] for each in MESSAGES_PARAMS)),
}


@pytest.fixture(scope="module")
def qwen3(model):
    return with_template(model, "qwen3_8")


def decoded(dialect, fields):
    return dialect.decode(json.dumps(BODIES.get(dialect, {}) | fields).encode())


def prompt_of(model, dialect, **fields):
    return chat_prompt(decoded(dialect, fields).conversation(model), model, "messages").text


def fate(shapes, prompt_with):
    """Sends every example of the types, and describes the outcome as the tables do."""
    try:
        prompts = {prompt_with([example]) for shape in shapes for example in examples(shape)}
    except InvalidRequest as error:
        assert f"`{error.param}`" in str(error)
        return REFUSED
    if prompts == {prompt_with([])}:
        return LEFT_OUT
    shown = " ".join(sorted(set(re.findall(r"zq_([a-z_]+)_", " ".join(prompts)))))
    return NOTED if not shown and all("is left out here" in prompt for prompt in prompts) else shown


def test_the_tables_have_every_type_of_the_sdks_and_no_other():
    for table, defined in (ITEMS, SDK_ITEMS), (BLOCKS, SDK_BLOCKS), (CHAT_ROLES, SDK_CHAT), (CHAT_PARTS, SDK_PARTS):
        assert table.keys() == defined.keys()


@pytest.mark.parametrize("kind", ITEMS)
def test_an_item_in_a_history(qwen3, kind):
    loop = [{"type": "function_call", "call_id": "a", "name": "tide"}, {"type": "function_call_output", "call_id": "a"}]
    prompt_with = lambda items: prompt_of(qwen3, ResponsesRequest, input=[ASK, *items, *loop])  # noqa: E731
    assert fate(SDK_ITEMS[kind], prompt_with) == ITEMS[kind]


@pytest.mark.parametrize("kind", BLOCKS)
def test_a_block_in_a_history(qwen3, kind):
    def prompt_with(blocks):
        call = {"type": "tool_use", "id": "a", "name": "tide", "input": BREST}
        result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a"}]}
        return prompt_of(
            qwen3, MessagesRequest, messages=[ASK, {"role": "assistant", "content": [*blocks, call]}, result]
        )

    assert fate(SDK_BLOCKS[kind], prompt_with) == BLOCKS[kind]


@pytest.mark.parametrize("role", CHAT_ROLES)
def test_a_message_in_a_chats_history(qwen3, role):
    assert (
        fate([SDK_CHAT[role]], lambda sent: prompt_of(qwen3, ChatRequest, messages=[ASK, *sent, ASK]))
        == CHAT_ROLES[role]
    )


@pytest.mark.parametrize("kind", CHAT_PARTS)
def test_a_part_in_a_chats_history(qwen3, kind):
    def prompt_with(parts):
        return prompt_of(qwen3, ChatRequest, messages=[{"role": "user", "content": parts}, ASK])

    assert fate(SDK_PARTS[kind], prompt_with) == CHAT_PARTS[kind]


@pytest.mark.parametrize(
    ("dialect", "table"), [(ResponsesRequest, RESPONSES_TOOLS), (MessagesRequest, ANTHROPIC_TOOLS)]
)
def test_a_built_in_tool_is_left_out_beside_a_function_and_is_refused_alone(qwen3, dialect, table):
    assert table.keys() < SDK_TOOLS[dialect].keys()
    for kind, shapes in SDK_TOOLS[dialect].items():
        beside = fate(shapes, lambda tools: prompt_of(qwen3, dialect, tools=BODIES[dialect]["tools"] + tools))
        alone = fate(shapes, lambda tools: prompt_of(qwen3, dialect, tools=tools))
        assert (kind, beside, alone) == (kind, table.get(kind, LEFT_OUT), table.get(kind, REFUSED))


def test_a_tool_choice_that_names_a_built_in_tool_is_refused(qwen3):
    choices = by_type(members(response_create_params.ResponseCreateParamsBase)["tool_choice"])
    for kind in choices.keys() - {"function", "custom", "allowed_tools"}:
        with pytest.raises(InvalidRequest, match=f"`tool_choice` asks for the built-in tool {kind}"):
            prompt_of(qwen3, ResponsesRequest, tool_choice={"type": kind})


def with_field(dialect, path, value):
    """Sets a field, or a member of one, beside whatever else that field needs."""
    name, _, member = path.partition(".")
    needed = {"type": "tool"} if path == "tool_choice.name" else BODIES[dialect].get(name, {})
    return {name: needed | {member: value} if member else value}


def effect(model, dialect, fields):
    """All that a request's fields decide: what the worker is asked, and how the answer is read and written."""
    body = decoded(dialect, fields)
    planned = plan(replace(body.request(model), seed=1), model, ROOMY)
    settings = {key: value for key, value in vars(body.writer(model, "")).items() if isinstance(value, bool)}
    stops = planned.request.stop_strings
    return planned.worker_requests, planned.parser_config, stops, settings, body.stream, getattr(body, "metadata", None)


def field_type(shapes, path):
    for name in path.split("."):
        shapes = [members(record)[name] for shape in shapes for record in records(shape) if name in members(record)]
    return shapes


@pytest.mark.parametrize("dialect", FIELDS)
def test_the_tables_have_every_field_of_the_sdks_and_no_other(dialect):
    shapes, honoured, dropped, refused = FIELDS[dialect]
    listed = {"model", *honoured, *dropped.split(), *refused}
    opened = {path.partition(".")[0] for path in listed if "." in path}
    defined = {name for shape in shapes for name in members(shape)} - opened
    for name in opened:
        inner = (record for shape in field_type(shapes, name) for record in records(shape))
        defined |= {f"{name}.{member}" for record in inner for member in members(record)}
    assert listed == defined


def test_compacting_takes_the_same_fields_as_a_response():
    assert (
        members(response_compact_params.ResponseCompactParams).keys() < members(FIELDS[ResponsesRequest][0][0]).keys()
    )


@pytest.mark.parametrize(("dialect", "path"), [(dialect, path) for dialect in FIELDS for path in FIELDS[dialect][1]])
def test_a_field_that_is_honoured_has_an_effect(qwen3, dialect, path):
    fields = with_field(dialect, path, FIELDS[dialect][1][path])
    assert effect(qwen3, dialect, fields) != effect(qwen3, dialect, {})


@pytest.mark.parametrize("dialect", FIELDS)
def test_a_field_that_is_dropped_takes_any_value_and_has_no_effect(qwen3, dialect):
    shapes, _, dropped, _ = FIELDS[dialect]
    plain = effect(qwen3, dialect, {})
    for path in dropped.split():
        values = [value for shape in field_type(shapes, path) for value in examples(shape)[:4]]
        assert values
        assert all(effect(qwen3, dialect, with_field(dialect, path, value)) == plain for value in values), path


@pytest.mark.parametrize(("dialect", "name"), [(dialect, name) for dialect in FIELDS for name in FIELDS[dialect][3]])
def test_a_field_that_is_refused_is_named(qwen3, dialect, name):
    with pytest.raises(InvalidRequest, match=f"`{name}`") as refusal:
        effect(qwen3, dialect, {name: FIELDS[dialect][3][name]})
    assert refusal.value.param == name


def test_an_answer_has_every_member_of_the_sdks_types_but_those_listed(qwen):
    qwen.say(f"{THOUGHT}Well.\n{CALL}")
    response = qwen.openai.responses.create(model=MODEL, input="Hi", tools=[TIDE])
    with client_of(qwen) as client:
        message = client.messages.create(**ASKING, tools=[ANTHROPIC_TIDE])
    given = [response, response.usage, *response.output, *response.output[1].content]
    given += [message, message.usage, *message.content]
    absent = {type(each).__name__: type(each).model_fields.keys() - each.model_fields_set for each in given}
    assert absent == {name: set(listed.split()) for name, listed in ABSENT_FROM_ANSWERS.items()}
    for whole in response, message:
        type(whole).model_validate(whole.to_dict())


def test_every_stop_reason_is_given_or_has_no_cause_here():
    """The reasons that are given each have a test of their own, in test_messages.py and test_responses.py."""
    of_refused_features = {"pause_turn", "compaction", "server_timeout"}
    prevented_by_grammars = {"schema_enforcement_failed"}
    defined = {*typing.get_args(anthropic.types.StopReason), *typing.get_args(beta.BetaStopReason)}
    assert defined == {*typing.get_args(StopReason), *of_refused_features, *prevented_by_grammars}
    incomplete = openai.types.responses.response.IncompleteDetails.model_fields["reason"].annotation
    of_hosted_features = {"max_messages", "reasoning_deadline_exceeded", "steered"}
    assert set(examples(incomplete)) == {"max_output_tokens", "content_filter", *of_hosted_features}
