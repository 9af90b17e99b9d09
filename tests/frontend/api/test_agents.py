"""Tool calls, reasoning and the content filter in chat completions, as the openai SDK reads them."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from openai.lib.streaming.chat import ChatCompletionStreamState

from tests.frontend.families import ASK, BREST, CALL, THOUGHT, exchange, serving, tool, with_markers, with_template
from tests.frontend.serving.test_answers import tokenized_bytewise
from tests.frontend.site import MODEL
from tests.frontend.text.test_text import cut_at_first_stop
from tests.waiting import wait_until
from tokenyard.frontend.inputs.model import load_model
from tokenyard.frontend.structured.parsing.formats import CALL_FORMATS, HERMES
from tokenyard.frontend.text.blocklist import Blocklist, PhraseFilter
from tokenyard.protocol.errors import SetupError


def both_ways(site, **fields):
    """Asks for a chat whole and streamed, checks that the SDK reads both alike, and returns the whole answer."""

    def essence(choice):
        message = choice.message.to_dict()
        calls = [(call["function"]["name"], call["function"]["arguments"]) for call in message.get("tool_calls") or []]
        thoughts = message.get("reasoning_content"), message.get("reasoning")
        return choice.index, message.get("content") or "", thoughts, calls, choice.finish_reason, choice.logprobs

    whole, state = site.chat(**fields), ChatCompletionStreamState()
    for chunk in site.chat(stream=True, **fields):
        assert state.handle_chunk(chunk) is not None
    assert list(map(essence, state.current_completion_snapshot.choices)) == list(map(essence, whole.choices))
    return whole


@pytest.mark.parametrize("tokens_per_step", [1, 3, 1000])
def test_each_choice_has_its_own_reasoning_text_and_calls(qwen, tokens_per_step):
    nested = {"a": {"b": [1]}}
    qwen.say(f"{THOUGHT}Let me see.\n{HERMES.write([('tide', nested), ('tide', {})])}", tokens_per_step)
    answer = both_ways(qwen, tools=[tool()], n=2, logprobs=True)
    for choice in answer.choices:
        message = choice.message
        assert (message.reasoning_content, message.reasoning) == ("Tables needed.",) * 2
        assert (message.content, choice.finish_reason) == ("Let me see.", "tool_calls")
        assert [call.function.arguments for call in message.tool_calls] == [json.dumps(nested), "{}"]
        assert 2 * len(choice.logprobs.content) == answer.usage.completion_tokens
    assert len({call.id for choice in answer.choices for call in choice.message.tool_calls}) == 4
    assert answer.usage.completion_tokens_details.reasoning_tokens == 2 * len(qwen.tokenizer.encode(THOUGHT.rstrip()))


def test_a_streamed_call_has_its_id_and_name_once_and_its_index_always(qwen):
    qwen.say(CALL)
    chunks = qwen.chat(stream=True, tools=[tool()])
    first, *rest = [call for chunk in chunks for call in chunk.choices[0].delta.tool_calls or []]
    assert (first.index, first.type, first.function.name, len(first.id)) == (0, "function", "tide", 9)
    assert {(call.index, call.id, call.function.name) for call in rest} == {(0, None, None)}


def test_a_call_that_the_limit_cuts_off_ends_in_length(qwen):
    qwen.say(CALL)
    for limit in range(1, len(qwen.workers[0].script) + 1):
        assert both_ways(qwen, tools=[tool()], max_tokens=limit).choices[0].finish_reason == "length"


def test_text_that_the_parser_held_back_is_not_lost(qwen):
    qwen.say("see <tool_")
    (choice,) = both_ways(qwen, tools=[tool()]).choices
    assert (choice.message.content, choice.finish_reason) == ("see <tool_", "stop")


def test_an_answer_sent_back_as_history_gives_the_text_that_the_model_wrote(qwen):
    qwen.say(THOUGHT + CALL)
    message = qwen.chat(tools=[tool()]).choices[0].message
    assert message.content is None
    qwen.chat(
        [ASK, message, {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "6"}], tools=[tool()]
    )
    assert f"assistant\n{THOUGHT}{CALL}<|im_end|>" in qwen.prompt


def test_without_parallel_calls_the_choice_ends_with_the_first(qwen):
    qwen.say(f"{CALL}\n{CALL}")
    answer = both_ways(qwen, tools=[tool()], parallel_tool_calls=False)
    assert (len(answer.choices[0].message.tool_calls), answer.choices[0].finish_reason) == (1, "tool_calls")
    assert answer.usage.completion_tokens == len(qwen.tokenizer.encode(CALL))
    wait_until(lambda: not qwen.workers[0].runs)


def test_special_markers_reach_the_parser_only_of_a_request_that_may_call(qwen):
    qwen.say(f"{CALL}<|im_start|>")
    assert qwen.chat(tools=[tool()]).choices[0].message.content is None
    assert qwen.workers[0].requests[-1].grammar is None
    for fields in {}, {"tools": [tool()], "tool_choice": "none"}:
        message = qwen.chat(**fields).choices[0].message
        assert (json.loads(message.content)["name"], message.tool_calls) == ("tide", None)
        assert "Tide tables" not in qwen.prompt


def test_with_thinking_off_all_is_content(model):
    with serving(with_template(model, "qwen3_5_think")) as site:
        site.say("At six.")
        thinking, direct = (both_ways(site, chat_template_kwargs={"enable_thinking": on}) for on in (True, False))
        forced = both_ways(site, chat_template_kwargs={"force_nonempty_content": True})
    assert (thinking.choices[0].message.reasoning, thinking.choices[0].message.content) == ("At six.", None)
    assert direct.choices[0].message.to_dict() == {"role": "assistant", "content": "At six."}
    assert forced.choices[0].message.content == "At six."


@pytest.mark.parametrize("name", CALL_FORMATS)
def test_every_format_is_served_with_markers_flagged_special_and_a_template_that_knows_no_tools(model, name):
    with serving(with_template(model, "qwen2", name, tokenizer=with_markers(model.tokenizer, True))) as site:
        site.say(written := CALL_FORMATS[name][0].write([("tide", BREST)]))
        (call,) = both_ways(site, messages=exchange(BREST), tools=[tool()]).choices[0].message.tool_calls
        assert (call.function.name, json.loads(call.function.arguments)) == ("tide", BREST)
        assert site.prompt.index("Tide tables") < site.prompt.index(written.strip()) < site.prompt.index("06:10")


def test_kimis_ids_go_on_from_the_history(model):
    with serving(with_template(model, "qwen2", "kimi_k2")) as site:
        site.say(CALL_FORMATS["kimi_k2"][0].write([("tide", BREST)]))
        call = next(site.chat(exchange(BREST, {}), tools=[tool()], stream=True)).choices[0].delta.tool_calls[0]
    assert (call.id, call.index) == ("functions.tide:2", 0)


@pytest.fixture(scope="module")
def filtered(model):
    with serving(with_template(model, "qwen3", blocklist=Blocklist(["secret plan", "潮"]))) as site:
        yield site


@pytest.mark.parametrize("tokens_per_step", [1, 100])
@pytest.mark.parametrize(
    ("script", "text", "reason"),
    [
        ("The SECRET plan is", "The ", "content_filter"),
        ("High 潮 now", "High ", "content_filter"),
        ("A secret place, a secret", "A secret place, a secret", "stop"),
    ],
)
def test_an_answer_ends_before_a_blocked_phrase_and_so_do_its_logprobs(filtered, script, text, reason, tokens_per_step):
    filtered.workers[0].tokens_per_step = tokens_per_step
    filtered.workers[0].script = tokenized_bytewise(filtered.tokenizer, script)
    (choice,) = both_ways(filtered, logprobs=True, stop="plan is!", min_tokens=3).choices
    assert (choice.message.content, choice.finish_reason) == (text, reason)
    assert "".join(entry.token for entry in choice.logprobs.content).removesuffix("<|im_end|>") == text
    echoed = filtered.complete("secret plan: ", echo=True, max_tokens=50).choices[0]
    assert (echoed.text, echoed.finish_reason) == (f"secret plan: {text}", reason)


@pytest.mark.parametrize("script", ["<think>A secret plan", HERMES.write([("tide", {"port": "secret plan"})])])
def test_reasoning_and_arguments_are_filtered_too(filtered, script):
    filtered.say(script)
    answer = both_ways(filtered, tools=[tool()])
    assert (answer.choices[0].finish_reason, "secret" in answer.to_json()) == ("content_filter", False)


@given(
    pieces=st.lists(st.text("abc", max_size=4)), phrases=st.lists(st.text("abc", min_size=1, max_size=5), max_size=4)
)
def test_the_filter_cuts_where_a_plain_search_does(pieces, phrases):
    phrase_filter, out = PhraseFilter(Blocklist(phrases)), ""
    for piece in pieces:
        out += "" if phrase_filter.blocked else phrase_filter.push(piece)
    text, phrase = cut_at_first_stop("".join(pieces), phrases)
    assert (out + phrase_filter.flush(), phrase_filter.blocked) == (text, phrase is not None)


def test_a_phrase_file_may_come_from_any_editor_and_a_bad_one_is_named(smollm2, tmp_path):
    path = tmp_path / "phrases.txt"
    path.write_bytes("\ufeff ebb tide\t\r\n\r\nmare\u0301e".encode())
    assert load_model(MODEL, smollm2, blocked_phrases=path).blocklist.root == Blocklist(["Ebb tide", "marée"]).root
    for contents, cause in ("ebb".encode("utf-16"), "is not UTF-8"), (b" \n", "has no phrases"):
        path.write_bytes(contents)
        with pytest.raises(SetupError, match=f"phrases.txt {cause}"):
            load_model(MODEL, smollm2, blocked_phrases=path)


def test_a_call_that_was_cut_off_may_come_back_as_history(qwen):
    qwen.say(CALL.partition("est")[0])
    message = qwen.chat(tools=[tool()]).choices[0].message
    (call,) = message.tool_calls
    shown = json.dumps({"invalid_json": '{"port": "Br'})
    qwen.chat([ASK, message, {"role": "tool", "tool_call_id": call.id, "content": "Again."}], tools=[tool()])
    assert shown in qwen.prompt
    qwen.openai.responses.create(model=MODEL, input=[ASK, {"type": "function_call", **call.function.to_dict()}])
    assert shown in qwen.prompt


@pytest.mark.parametrize(
    ("script", "stop", "reasoning", "content"),
    [
        ("<think>\nOne.\n\nTwo.\n</think>\n\nSix.\n\nMore", "\n\n", "One.\n\nTwo.", "Six."),
        ("<think>Six?</think>Six.", "Six", "Six?", None),
        ("<think>Six? </thi", "Six", "Six? </thi", None),
        ("<b>Six.", "<b>", None, ""),
        ("\n<thi", "Six", None, "\n<thi"),
    ],
)
def test_stop_strings_apply_from_the_end_of_the_reasoning(qwen, script, stop, reasoning, content):
    qwen.say(script)
    message = both_ways(qwen, stop=stop).choices[0].message.to_dict()
    assert (message.get("reasoning"), message["content"]) == (reasoning, content)
