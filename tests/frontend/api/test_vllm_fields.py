"""What the fields that vLLM adds to chat and text completions do, streamed and whole."""

import json

import openai
import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from tests.frontend.families import ASK, SPECIAL_TOKENS, TEMPLATES, THOUGHT, planned, tool, with_markers, with_template
from tests.frontend.scripted import EOS, WORDS
from tests.frontend.site import CARD, running_site
from tests.waiting import wait_until
from tokenyard.frontend.api.openai.chat import ChatRequest
from tokenyard.frontend.core.errors import InvalidRequest
from tokenyard.frontend.inputs.chat_prompt import chat_prompt
from tokenyard.frontend.inputs.model import Model
from tokenyard.frontend.text.blocklist import Blocklist
from tokenyard.frontend.text.tokenizer import Tokenizer
from tokenyard.protocol.generation import Restrictions, ThinkingBudget

both_routes = pytest.mark.parametrize("route", ["complete", "chat"])
both_ways = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


def pieces(site, route, stream=False, **fields):
    """The response as plain data: a list of its chunks, or of itself alone."""
    response = getattr(site, route)(stream=stream, **fields)
    return [each.to_dict(warnings=False) for each in (response if stream else [response])]


def choices(responses, index=0):
    return [choice for each in responses for choice in each["choices"] if choice["index"] == index]


def texts(responses, key="content"):
    return [c.get("text") or (c.get("message") or c.get("delta") or {}).get(key) or "" for c in choices(responses)]


def token_ids(responses, index=0):
    return [token for choice in choices(responses, index) for token in choice.get("token_ids", ())]


def prompt_field(responses, route, name, index=0):
    """The value of a field about the prompt, which must be in the first piece, and in no other."""
    first, *others = responses if route == "chat" else choices(responses, index)
    assert not any(name in each for each in others)
    return first[name]


@pytest.fixture
def said(shared_site):
    """The shared site, whose worker says `one two three four`."""
    shared_site.say("one two three four")
    return shared_site


@both_routes
@both_ways
def test_the_ids_of_the_answer_come_in_order_and_those_of_the_prompt_once(said, route, stream):
    responses = pieces(said, route, stream, n=2, return_token_ids=True, return_prompt_text=True)
    for index in range(2):
        assert token_ids(responses, index) == [*said.workers[0].script, EOS]
        assert prompt_field(responses, route, "prompt_token_ids", index) == said.workers[0].requests[-1].prompt.tokens
        assert prompt_field(responses, route, "prompt_text", index) == said.prompt
    assert not any(choice["logprobs"] for choice in choices(responses))


@both_routes
@both_ways
def test_nothing_is_added_to_a_response_unasked_but_the_stop_reason(said, route, stream):
    responses = pieces(said, route, stream, logprobs=True)
    keys = {key for each in (*responses, *choices(responses)) for key in each}
    assert keys.isdisjoint({"token_ids", "prompt_token_ids", "prompt_text", "prompt_logprobs"})
    assert choices(responses)[-1]["stop_reason"] is None


def test_an_echoed_prompt_is_not_among_the_answers_ids(said):
    responses = pieces(said, "complete", prompt="a b", echo=True, logprobs=0, max_tokens=2, return_token_ids=True)
    assert (texts(responses), token_ids(responses)) == (["a bone two"], said.workers[0].script[:2])


@both_ways
def test_ids_cover_reasoning_too(qwen, stream):
    qwen.say(THOUGHT + "Six.")
    assert token_ids(pieces(qwen, "chat", stream, return_token_ids=True)) == [*qwen.workers[0].script, EOS]


def test_ids_do_not_leak_a_blocked_phrase(model):
    with running_site(Model(**vars(model) | {"blocklist": Blocklist([" two three"])})) as site:
        site.add_worker()
        site.say("one two three")
        assert token_ids(pieces(site, "complete", True, return_token_ids=True)) == site.tokenizer.encode("one")


@both_routes
@both_ways
def test_each_prompt_token_but_the_first_has_its_logprob_rank_and_alternatives(said, route, stream):
    entries = prompt_field(
        pieces(said, route, stream, prompt_logprobs=2, **({"prompt": "a b c"} if route == "complete" else {})),
        route,
        "prompt_logprobs",
    )
    _, *tokens = said.workers[0].requests[-1].prompt.tokens

    def entry(token, logprob, rank):
        return {str(token): {"logprob": logprob, "rank": rank, "decoded_token": said.tokenizer.decode([token])}}

    assert entries == [None, *(entry(token, -0.5, 1) | entry(WORDS[0], -1.0, 2) for token in tokens)]


@pytest.mark.parametrize(("echoed", "reported"), [(1, 3), (3, 1), (None, 2)])
def test_echo_and_prompt_logprobs_each_get_their_own_number_of_alternatives(said, echoed, reported):
    (choice,) = said.complete("a b", echo=True, max_tokens=0, logprobs=echoed, prompt_logprobs=reported).choices
    assert len(choice.prompt_logprobs[1]) == reported
    assert (choice.logprobs and len(choice.logprobs.top_logprobs[1])) == echoed


def test_logprobs_can_be_of_chosen_tokens_and_name_tokens_by_id(said):
    fields = {"max_tokens": 1, "logprobs": True, "logprob_token_ids": [7, 9, 7], "return_tokens_as_token_ids": True}
    own = f"token_id:{said.workers[0].script[0]}"
    logprobs = said.complete(**fields).choices[0].logprobs
    assert (logprobs.tokens, logprobs.top_logprobs) == ([own], [{own: -0.5, "token_id:7": -9, "token_id:9": -9}])
    (entry,) = said.chat(**fields).choices[0].logprobs.content
    assert [entry.token, *(each.token for each in entry.top_logprobs)] == [own, "token_id:7", "token_id:9"]
    assert bytes(entry.bytes) == b"one"


@both_routes
@both_ways
@pytest.mark.parametrize("kept", [False, True])
def test_the_stop_reason_is_what_matched_and_its_text_is_kept_on_request(said, route, stream, kept):
    def ending(**fields):
        responses = pieces(said, route, stream, include_stop_str_in_output=kept, **fields)
        return "".join(texts(responses)), choices(responses)[-1]["finish_reason"], choices(responses)[-1]["stop_reason"]

    two = said.workers[0].script[1]
    assert ending(stop=["five", "o th"]) == ("one two th" if kept else "one tw", "stop", "o th")
    assert ending(stop_token_ids=[two]) == ("one two" if kept else "one", "stop", two)
    assert ending(stop="five") == ("one two three four", "stop", None)
    assert ending(stop="five", max_tokens=1) == ("one", "length", None)


@both_routes
@both_ways
def test_a_loop_ends_the_choice_but_not_before_min_tokens(shared_site, route, stream):
    shared_site.say("so" + " on and" * 6, tokens_per_step=4)
    fields = {"repetition_detection": {"max_pattern_size": 3, "min_count": 3}}
    responses = pieces(shared_site, route, stream, **fields)
    assert "".join(texts(responses)) == "so" + " on and" * 3
    assert [choices(responses)[-1][key] for key in ("finish_reason", "stop_reason")] == [
        "repetition",
        "repetition_detected",
    ]
    assert "".join(texts(pieces(shared_site, route, stream, min_tokens=9, **fields))) == "so" + " on and" * 4


@both_routes
def test_a_stream_interval_joins_all_chunks_but_the_first_and_loses_nothing(shared_site, route):
    shared_site.say("a b c d e f g h i")
    responses = pieces(shared_site, route, True, stream_interval=3, stop=" i", return_token_ids=True)
    assert texts(responses) == ["a", " b c d", " e f g", " h", ""]
    assert token_ids(responses) == shared_site.workers[0].script


def test_a_stream_interval_joins_reasoning_too(qwen):
    qwen.say("<think>\na b c d e f\n</think>\n\nSix.")
    responses = pieces(qwen, "chat", True, stream_interval=100)
    assert [list(filter(None, texts(responses, key))) for key in ("reasoning", "content")] == [
        ["a b c d e f"],
        ["Six."],
    ]


@both_routes
@both_ways
def test_the_response_takes_the_requests_id(said, route, stream):
    ids = {each["id"] for each in pieces(said, route, stream, request_id='the "text"')}
    assert ids == {("chatcmpl" if route == "chat" else "cmpl") + '-the "text"'}


@both_routes
def test_all_of_it_survives_a_killed_worker(site, worker, route):
    fields = {"seed": 1, "max_tokens": 9, "return_token_ids": True, "prompt_logprobs": 1, "stream_interval": 4}
    fields |= {"bad_words": ["tide"], "logprobs": True, "logprob_token_ids": [7], "request_id": "same"}

    def essentials(chunks):
        return [chunk.to_dict(warnings=False) | {"created": 0, "timings": None} for chunk in chunks]

    expected = essentials(getattr(site, route)(stream=True, **fields))
    worker.pause_at = 3
    first = next(stream := getattr(site, route)(stream=True, **fields))
    wait_until(lambda: [run.position for run in worker.runs.values()] == [3])
    second = site.add_worker()
    site.kill(worker)
    assert essentials([first, *stream]) == expected
    assert second.requests[0].generated
    assert second.requests[0].restrictions == worker.requests[0].restrictions


@pytest.mark.parametrize(
    ("fields", "kept"),
    [
        ({"truncate_prompt_tokens": 5}, slice(-5, None)),
        ({"truncate_prompt_tokens": 5, "truncation_side": "right"}, slice(5)),
        ({"truncate_prompt_tokens": -1, "max_tokens": 12}, slice(12 - CARD.max_model_len, None)),
        ({"truncate_prompt_tokens": -1, "max_tokens": -1}, slice(1 - CARD.max_model_len, None)),
    ],
)
def test_a_prompt_is_truncated_as_asked(said, fields, kept):
    text = " ".join(map(str, range(12_000)))  # so long that it would otherwise be refused without being tokenized
    said.complete(text, **fields)
    assert said.workers[0].requests[-1].prompt.tokens == said.tokenizer.encode(text)[kept]


def test_truncation_keeps_the_bos_and_leaves_a_short_prompt_alone(model):
    with_bos = Model(**vars(model) | {"tokenizer": Tokenizer(model.tokenizer.backend, "<|endoftext|>")})

    def prompt(**fields):
        return planned(with_bos, add_special_tokens=True, **fields).worker_requests[0][0].prompt.tokens

    bos, *rest = prompt()
    assert [prompt(truncate_prompt_tokens=count) for count in (1, 4, 999)] == [
        rest[-1:],
        [bos, *rest[-3:]],
        [bos, *rest],
    ]


def test_bad_words_are_banned_with_a_space_before_them_and_without(qwen):
    qwen.chat(bad_words=["high tide", " tide", "<think>", ""], allowed_token_ids=[5, EOS], max_tokens=1)
    spellings = ["high tide", " high tide", "tide", " tide", "<think>", " <think>"]
    assert qwen.workers[0].requests[-1].restrictions == Restrictions(
        [5, EOS], list(map(qwen.tokenizer.encode, spellings))
    )


def budget_of(model, template, **fields):
    marked = with_template(model, template, tokenizer=with_markers(model.tokenizer, True))
    restrictions = planned(marked, **fields).worker_requests[0][0].restrictions
    return restrictions and restrictions.thinking


@pytest.mark.parametrize(
    "fields",
    [
        {"thinking_token_budget": 7},
        {"thinking": {"type": "enabled", "budget_tokens": 7}, "thinking_token_budget": -1},
        {"reasoning": {"max_tokens": 7}, "thinking_token_budget": 8},
    ],
    ids=json.dumps,
)
def test_a_budget_counts_the_tokens_between_the_tags(model, fields):
    closing = with_markers(model.tokenizer, True).encode("</think>")
    assert budget_of(model, "qwen3", **fields) == ThinkingBudget(8, "<think>", ["</think>"], closing)
    assert budget_of(model, "qwen3_6", **fields) == ThinkingBudget(7, "", ["</think>"], closing)


def test_a_budget_goes_by_the_familys_tags_and_forces_none_into_a_call(model):
    def ends(template, **fields):
        return budget_of(model, template, thinking_token_budget=7, reasoning_effort="high", **fields).ends

    assert (ends("gemma4_v10"), ends("gptoss", tools=[tool()])) == (["<channel|>"], ["<|end|>"])
    assert ends("qwen3", tools=[tool()]) == ["</think>", "<tool_call>"]
    assert ends("qwen3", tools=[tool()], tool_choice="required") == ["</think>"]


def test_a_budget_that_cannot_run_out_costs_the_worker_nothing(model):
    assert budget_of(model, "qwen3", thinking_token_budget=-1) is None
    assert budget_of(model, "qwen3", thinking_token_budget=50, max_tokens=50) is None
    assert budget_of(model, "qwen3", thinking_token_budget=5, enable_thinking=False) is None
    assert budget_of(model, "llama3_1", thinking_token_budget=5) is None


@pytest.mark.parametrize(("prompt", "opening"), [("Q <think>\nWell", ""), ("<think>a</think>b Q", "<think>")])
def test_a_completions_budget_goes_by_the_tags_in_its_prompt(qwen, prompt, opening):
    qwen.complete(prompt, thinking_token_budget=3)
    assert qwen.workers[0].requests[-1].restrictions.thinking.opening == opening


@pytest.mark.parametrize(
    "fields",
    [
        {"enable_thinking": False},
        {"enable_thinking": False, "reasoning_effort": "high"},
        {"thinking": False},
        {"thinking": {"type": "disabled"}},
        {"reasoning": {"effort": "none"}},
        {"reasoning": {"enabled": False}},
        {"reasoning_effort": "none"},
    ],
    ids=json.dumps,
)
def test_each_way_to_turn_thinking_off_does_so_even_if_the_template_has_no_switch(model, qwen, fields):
    qwen.chat(max_tokens=1, **fields)
    assert qwen.prompt.endswith("<think>\n\n</think>\n\n")
    qwen.chat(max_tokens=1, chat_template_kwargs={"enable_thinking": True}, **fields)
    assert qwen.prompt.endswith("assistant\n")
    assert qwen.workers[0].requests[-1].restrictions is None
    assert budget_of(model, "deepseek_r1_distill", **fields).max_tokens == 0


@both_ways
@pytest.mark.parametrize("fields", [{"include_reasoning": False}, {"reasoning": {"exclude": True}}], ids=json.dumps)
def test_hidden_reasoning_is_still_counted(qwen, stream, fields):
    qwen.say(THOUGHT + "Six.")
    responses = pieces(qwen, "chat", stream, stream_options={"include_usage": True}, **fields)
    assert "Tables" not in json.dumps(responses)
    assert "".join(texts(responses)) == "Six."
    assert responses[-1]["usage"]["completion_tokens_details"] == qwen.chat().usage.completion_tokens_details.to_dict()
    assert (choices(responses)[0].get("delta") or choices(responses)[0]["message"])["role"] == "assistant"


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "qwen3_6", "llama3", "gemma3", "gptoss", "deepseekv3", "phi3"])
@pytest.mark.parametrize("begun", ["High water is at", "It is at \n"])
def test_a_continued_message_renders_as_in_transformers(model, name, begun):
    messages = [ASK, {"role": "assistant", "content": begun}]
    (expected,), _ = render_jinja_template(
        [messages], chat_template=TEMPLATES[name], continue_final_message=True, **SPECIAL_TOKENS
    )
    body = ChatRequest.decode(json.dumps({"messages": messages, "continue_final_message": True}).encode())
    assert chat_prompt(body.conversation(model), with_template(model, name), "messages").text == expected


@pytest.mark.parametrize(
    ("begun", "rest", "expected"),
    [
        ("It is <think>", " six</think>.", (None, " six</think>.")),
        ("<think>\nTables", " needed.\n</think>\n\nSix.", (" needed.", "Six.")),
    ],
)
def test_a_continuation_is_reasoning_only_if_the_message_was_left_inside_its_reasoning(qwen, begun, rest, expected):
    qwen.say(rest)
    messages = [ASK, {"role": "assistant", "content": begun}]
    message = qwen.chat(messages, continue_final_message=True, skip_special_tokens=False).choices[0].message
    assert (message.to_dict().get("reasoning"), message.content) == expected
    tags = qwen.workers[0].requests[-1].prompt.tokens.count(qwen.tokenizer.markers["<think>"])
    assert tags == 1 + begun.startswith("<think>")  # the template writes one, and a tag in mid-sentence is text


def test_a_message_with_calls_cannot_be_continued(model):
    calling = {"role": "assistant", "content": "Well", "tool_calls": [{"function": {"name": "tide"}}]}
    with pytest.raises(InvalidRequest, match="cannot be continued, because it has calls"):
        planned(with_template(model, "qwen3"), [ASK, calling], continue_final_message=True)


@pytest.mark.parametrize("mode", ["auto", "required"])
def test_allowed_tools_are_the_only_ones_in_the_grammar_and_the_prompt_keeps_all(qwen, mode):
    tools = [tool("tide"), tool("wind")]
    qwen.chat(tools=tools, max_tokens=1)
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": tools[1:]}}
    qwen.chat(tools=tools, tool_choice=choice, max_tokens=1)
    free, held = qwen.workers[0].requests[-2:]
    assert (held.prompt, "wind" in held.grammar, "tide" in held.grammar) == (free.prompt, True, False)
    with pytest.raises(openai.BadRequestError, match="names 'wind', which is not among"):
        qwen.chat(tools=tools[:1], tool_choice=choice)


def test_any_as_the_tool_choice_is_required(model):
    grammars = [
        planned(model, tools=[tool()], tool_choice=each).worker_requests[0][0].grammar
        for each in ("any", "required", "auto")
    ]
    assert grammars[0] == grammars[1] != grammars[2]


def test_the_fields_that_vllm_adds_to_anthropics_messages_are_honoured_or_refused(site, worker):
    body = {"messages": [ASK], "max_tokens": 8}
    assert site.post("/v1/messages", body | {"min_tokens": 5, "vllm_xargs": {}}).status == 200
    assert worker.requests[-1].stopping.min_tokens == 5
    for field in ("vllm_xargs", "kv_transfer_params", "ec_transfer_params"):
        reply = site.post("/v1/messages", body | {field: {"a": 1}})
        assert reply.status == 400 and field in reply.json["error"]["message"]


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/messages", "/v1/embeddings"])
def test_a_malformed_priority_in_a_header_is_refused_by_name(said, path):
    reply = said.post(path, {"messages": [ASK]}, {"X-Vllm-Priority": "high"})
    assert reply.status == 400 and "X-Vllm-Priority" in reply.json["error"]["message"]


def test_a_priority_of_0_in_a_header_asks_for_nothing(said):
    assert said.post("/v1/completions", {"prompt": "a"}, {"X-Vllm-Priority": "0"}).status == 200
