"""The detokenizer against the tokenizer's own decoding, and the stop matcher against a plain search."""

import sys
import threading

import pytest
import tokenizers
from hypothesis import assume, given
from hypothesis import strategies as st
from llguidance import LLTokenizer
from tokenizers import decoders, normalizers

from tokenyard.frontend.text.detokenizer import Detokenizer
from tokenyard.frontend.text.stops import StopMatcher
from tokenyard.frontend.text.tokenizer import Tokenizer

TEXT = st.text(st.sampled_from("ab \n潮🦀é\ufffd") | st.characters(codec="utf-8"))
BYTES_AND_SPECIALS = st.integers(0, 260)


@pytest.fixture(scope="module")
def sentencepiece():
    """A tokenizer like Llama 2's: `▁` stands for a space and opens every text, and unknown text becomes bytes."""
    pieces = ["<s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "▁a", "ab"]
    bpe = tokenizers.models.BPE(
        {piece: n for n, piece in enumerate(pieces)}, [("▁", "a"), ("a", "b")], byte_fallback=True
    )
    backend = tokenizers.Tokenizer(bpe)
    backend.add_special_tokens(["<s>"])
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    backend.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", left=1)]
    )
    return Tokenizer(backend)


@pytest.fixture(scope="module", params=["byte-level", "sentencepiece"])
def tokenizer(request, model, sentencepiece):
    return model.tokenizer if request.param == "byte-level" else sentencepiece


def detokenize(tokenizer, tokens, **options):
    detokenizer = Detokenizer(tokenizer, **options)
    return "".join(map(detokenizer.push, tokens)) + detokenizer.flush()


@given(text=TEXT)
def test_text_comes_out_as_the_tokenizer_decodes_it(tokenizer, text):
    tokens = tokenizer.encode(text)
    assert detokenize(tokenizer, tokens) == tokenizer.backend.decode(tokens)


@given(tokens=st.lists(BYTES_AND_SPECIALS | st.integers(0, 49_200)), skip=st.booleans())
def test_random_tokens_and_ids_beyond_the_vocabulary_come_out_as_the_tokenizer_decodes_them(model, tokens, skip):
    expected = model.tokenizer.backend.decode(tokens, skip_special_tokens=skip)
    assert detokenize(model.tokenizer, tokens, skip_special_tokens=skip) == expected


@given(text=TEXT)
def test_each_character_leaves_with_the_token_that_completes_it(model, text):
    tokens, detokenizer, out = model.tokenizer.encode(text), Detokenizer(model.tokenizer), ""
    assume("\ufffd" not in model.tokenizer.backend.decode(tokens))
    for count, token in enumerate(tokens, 1):
        out += detokenizer.push(token)
        assert out == model.tokenizer.backend.decode(tokens[:count]).rstrip("\ufffd")


def test_a_space_is_kept_after_a_prompt_and_dropped_where_it_opens_the_text(sentencepiece):
    word, bos = sentencepiece.encode("a"), sentencepiece.encode("<s>")
    assert detokenize(sentencepiece, word, after=bos + word) == " a"
    assert detokenize(sentencepiece, word, after=bos) == "a"


def test_a_stray_byte_spoils_no_character_beside_it(sentencepiece):
    tokens = [1 + byte for byte in "潮".encode() + b"\xff" + "é".encode()]
    assert detokenize(sentencepiece, tokens) == "潮\ufffdé"


def cut_at_first_stop(text, stops):
    for end in range(len(text) + 1):
        if complete := [stop for stop in stops if text[:end].endswith(stop)]:
            longest = max(complete, key=len)
            return text[: end - len(longest)], longest
    return text, None


@given(pieces=st.lists(st.text("abc", max_size=4)), stops=st.lists(st.text("abc", min_size=1, max_size=5), max_size=4))
def test_text_is_cut_at_the_first_stop_string_and_held_only_while_it_could_begin_one(pieces, stops):
    matcher, seen, out = StopMatcher(stops), "", ""
    for piece in pieces:
        seen += piece
        out += matcher.push(piece)
        if matcher.matched is not None:
            break
        undecided = [start for start in range(len(seen)) if any(stop.startswith(seen[start:]) for stop in stops)]
        assert out == seen[: min(undecided, default=len(seen))]
    assert (out + matcher.flush(), matcher.matched) == cut_at_first_stop("".join(pieces), stops)


def test_the_table_of_every_tokens_bytes_agrees_with_decoding_them_one_by_one(tokenizer):
    assert tokenizer.utf8 == [tokenizer.decode_token(token).utf8 for token in range(tokenizer.size)]


def test_every_tokens_bytes_are_those_that_llguidance_sees_except_that_it_drops_0xff(tokenizer):
    reference = LLTokenizer(tokenizer.backend.to_str(), slices=[])
    expected = [reference.decode_bytes([token]) or b"\xff" for token in range(tokenizer.size)]
    assert tokenizer.utf8 == expected


def test_tokenizing_lets_other_threads_run(model):
    """With no switches forced, this thread gets the GIL back before the end only if the tokenizer gives it up."""
    encoder = threading.Thread(target=model.tokenizer.encode, args=[" word" * 500_000])
    usual_s = sys.getswitchinterval()
    sys.setswitchinterval(60)
    try:
        encoder.start()
        assert encoder.is_alive()
    finally:
        sys.setswitchinterval(usual_s)
        encoder.join()
