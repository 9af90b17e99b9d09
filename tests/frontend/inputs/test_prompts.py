"""Chat prompts against transformers', and the files that they come from.

Texts are compared, not ids: transformers rebuilds some tokenizers, while the frontend uses `tokenizer.json` as it is.
"""

import json

import pytest
from transformers import AutoTokenizer

from tests.frontend.families import TEMPLATES
from tests.frontend.site import CARD, MODEL
from tokenyard.frontend.api.openai.chat import ChatRequest
from tokenyard.frontend.core.errors import InvalidRequest
from tokenyard.frontend.inputs.model import load_model
from tokenyard.frontend.inputs.planning import plan
from tokenyard.protocol.errors import SetupError

DEMANDING_TEMPLATE = """\
{{- bos_token }}{{ strftime_now("%%") }}
{% if tools is not none %}
    {{ tools | tojson }} {{ tools[0] | tojson(indent=2) }}
{% endif %}
{% for message in messages %}
    {% if message.content == "skip" %}{% continue %}{% endif %}
    {% if message.content == "boom" %}{{ raise_exception("No explosives.") }}{% endif %}
  [{{ message.role }}{{ " " + message.name if message.name is defined }}]{{ message.reasoning_content }}
    {% if "tool_calls" in message %}
{{ message.tool_calls[0].function | tojson }}
    {% endif %}
    {% generation %}{{ message.content | trim }}{{ eos_token }}{% endgeneration %}

{% endfor %}
{% if add_generation_prompt and enable_thinking is not false %}<think>{% endif %}
"""
WITH_TOOLS = TEMPLATES["qwen2_5"]
TOOL = {"name": "tide", "description": "a<b & l'été", "properties": {"zone": {}, "area": {}}}
CALL = {"name": "tide", "arguments": {"zone": "<é>", "area": 1}}
CONVERSATIONS = [
    [{"role": "user", "content": "What is 1234 + 5678?"}],
    [
        {"role": "system", "content": " 潮🦀 \n"},
        {"role": "user", "content": "skip"},
        {"role": "assistant", "content": "{{ 1 }}<|im_end|>", "reasoning_content": "Hmm."},
        {"role": "user", "content": "", "name": "Ada"},
    ],
]


def ours(model, messages, **fields):
    request = ChatRequest.decode(json.dumps({"messages": messages, **fields}).encode()).request(model)
    return model.tokenizer.backend.decode(
        plan(request, model, CARD).worker_requests[0][0].prompt.tokens, skip_special_tokens=False
    )


def theirs(folder, messages, **options):
    options = {"add_generation_prompt": True, "tokenize": False} | options
    return AutoTokenizer.from_pretrained(folder).apply_chat_template(messages, **options)


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.fixture
def demanding(folder):
    (folder / "chat_template.jinja").write_text(DEMANDING_TEMPLATE)
    return load_model(MODEL, folder)


@pytest.mark.parametrize("messages", CONVERSATIONS)
def test_the_real_template_gives_the_same_bytes(model, smollm2, messages):
    assert ours(model, messages) == theirs(smollm2, messages)


def test_a_template_that_uses_all_that_transformers_offers_gives_the_same_bytes(demanding, folder):
    messages, variables = CONVERSATIONS[1], {"tools": [TOOL], "enable_thinking": False}
    assert ours(demanding, messages, chat_template_kwargs=variables) == theirs(folder, messages, **variables)
    unprompted = {"add_generation_prompt": False}
    assert ours(demanding, messages, **unprompted) == theirs(folder, messages, **unprompted)


def test_past_calls_are_not_encoded_twice_and_an_empty_list_of_them_is_a_plain_message(demanding, folder):
    plain, called = {"role": "assistant", "content": "ok"}, {"role": "assistant", "content": ""}
    sent = [
        plain | {"tool_calls": [], "refusal": None, "function_call": None},
        called | {"content": None, "tool_calls": [{"function": CALL | {"arguments": json.dumps(CALL["arguments"])}}]},
    ]
    assert ours(demanding, sent) == theirs(folder, [plain, called | {"tool_calls": [{"function": CALL}]}])


def test_a_template_that_rejects_the_messages_says_why(demanding):
    with pytest.raises(InvalidRequest, match="No explosives") as refusal:
        ours(demanding, [{"role": "user", "content": "boom"}])
    assert refusal.value.param == "messages"


def test_a_template_that_knows_developers_is_shown_them(folder):
    (folder / "chat_template.jinja").write_text("{{ messages[0].role == 'developer' }} {{ messages[0].content }}")
    assert ours(load_model(MODEL, folder), [{"role": "developer", "content": "Hi"}]) == "True Hi"


def test_the_flags_template_comes_before_the_files_and_that_before_the_configs(folder, tmp_path):
    named = [{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "config"}]
    edit_json(folder / "tokenizer_config.json", chat_template=named)
    assert ours(load_model(MODEL, folder), CONVERSATIONS[0]) == "config"
    (folder / "chat_template.jinja").write_text("file")
    assert ours(load_model(MODEL, folder), CONVERSATIONS[0]) == "file"
    (tmp_path / "notepad.jinja").write_bytes("\ufefffrom\r\nflag\r\n".encode())
    assert ours(load_model(MODEL, folder, tmp_path / "notepad.jinja"), CONVERSATIONS[0]) == "from\nflag"


def store_in_the_config(folder):
    named = [
        {"name": "default", "template": "plain{{ messages[0].content }}"},
        {"name": "tool_use", "template": WITH_TOOLS},
    ]
    edit_json(folder / "tokenizer_config.json", chat_template=named)


def store_in_files(folder):
    store_in_the_config(folder)
    AutoTokenizer.from_pretrained(folder).save_pretrained(folder)
    assert (folder / "additional_chat_templates/tool_use.jinja").exists()


@pytest.mark.parametrize("store", [store_in_the_config, store_in_files])
def test_a_request_with_tools_gets_the_template_for_tools(folder, store):
    store(folder)
    model, messages, tools = load_model(MODEL, folder), CONVERSATIONS[0], [{"type": "function", "function": TOOL}]
    assert ours(model, messages) == theirs(folder, messages) == f"plain{messages[0]['content']}"
    assert ours(model, messages, tools=tools) == theirs(folder, messages, tools=tools)
    assert model.call_formats is not None


def test_a_template_that_only_a_processor_would_read_is_found(model, folder):
    edit_json(folder / "tokenizer_config.json", chat_template=None)
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": model.chat_template.source}))
    assert ours(load_model(MODEL, folder), CONVERSATIONS[0]) == ours(model, CONVERSATIONS[0])


def test_a_model_with_no_template_refuses_chats(folder):
    edit_json(folder / "tokenizer_config.json", chat_template=None)
    with pytest.raises(InvalidRequest, match="no chat template"):
        ours(load_model(MODEL, folder), CONVERSATIONS[0])


@pytest.mark.parametrize(
    ("name", "contents", "cause"),
    [
        ("chat_template.jinja", b"one\n{% if %}", "line 2"),
        ("chat_template.jinja", b" \n", "empty"),
        ("chat_template.jinja", "{{ messages }}".encode("utf-16"), "not UTF-8"),
        ("tokenizer.json", b"{}", "not a tokenizer"),
        ("generation_config.json", b'{"temperature": "hot"}', "temperature"),
        ("generation_config.json", b'{"top_p": 7}', "top_p"),
        ("generation_config.json", b'{"repetition_penalty": 0}', "repetition_penalty"),
    ],
)
def test_a_bad_file_stops_the_start_and_is_named(folder, name, contents, cause):
    (folder / name).write_bytes(contents)
    with pytest.raises(SetupError, match=f"{name}.*{cause}"):
        load_model(MODEL, folder)
