"""Turns a `Request` into a `Generate` for each choice: renders and tokenizes its prompts, and checks its settings."""

import secrets
from typing import TypeAlias

from msgspec import Struct
from msgspec.structs import replace

from ...protocol.generation import Generate, Restrictions, Sampling, Stopping
from ...protocol.model import ModelCard
from ...protocol.prompt import Prompt, block_hashes
from ..core.answer_size import bytes_per_token, check_answer_size
from ..core.errors import ContextOverflow, InvalidRequest, Unsupported
from ..core.prompts import check_chars, check_ids
from ..structured.grammar.answer import Grammars, build_grammars
from ..structured.parsing.parser import ParserConfig
from ..text.infill import FimPrompt
from .chat_prompt import ChatPrompt, chat_prompt
from .conversation import Conversation
from .defaults import Defaults
from .echo import Echo, echo
from .model import Model
from .request import Request, Truncation
from .restrictions import bad_word_tokens, check_size, reasoning_after, thinking_budget

_INFILL_ANSWER_TOKENS = 256
_SEEDS = 2**63
_GREEDY_BELOW = 1e-5  # dividing by a lower temperature could overflow


_Rendered: TypeAlias = str | list[int] | ChatPrompt | FimPrompt


class Plan(Struct, frozen=True):
    """A request made ready for its model: what to send the workers, and what to look for in their answers."""

    request: Request
    worker_requests: list[list[Generate]]  # by prompt and then choice; the dispatcher sets the attempt ids
    parser_config: ParserConfig
    max_model_len: int
    echoes: list[Echo]  # by prompt, if the request has `echo`
    prompt_texts: list[str]  # by prompt, if it has `report_prompt_text`
    prompt_bytes: int  # an estimate of what the prompts' echoes and logprobs add to the answer


def plan(request: Request, model: Model, card: ModelCard) -> Plan:
    """Renders, tokenizes and validates a request, and builds its grammar and its requests to workers.

    It touches no shared state, so it may run on a thread. For a constrained request it must, since compiling a grammar
    blocks.
    """
    if request.max_tokens is not None and (request.min_tokens or 0) > request.max_tokens:
        raise InvalidRequest(
            f"`min_tokens` is {request.min_tokens}, above the `max_tokens` of {request.max_tokens}.", "min_tokens"
        )
    vocab_size = min(model.tokenizer.size, card.vocab_size)
    check_ids(request.sampling.logit_bias, vocab_size, "logit_bias")
    check_ids(request.stop_tokens, vocab_size, "stop_token_ids")
    check_ids(request.logprob_tokens, vocab_size, "logprob_token_ids")
    request = _with_defaults(request, model.defaults, vocab_size)
    restrictions = _restrictions(request, model, vocab_size)
    planned, added_bos, parser_config, grammars = [], [], ParserConfig(), None
    for given in request.prompts:
        prompt: _Rendered
        if isinstance(given, Conversation):
            prompt = chat_prompt(given, model, request.prompt_field, request.parse_special)
            parser_config = replace(prompt.parser_config, constrained=request.constrained)
        else:
            prompt = given
        tokens, bos_length = _prompt_tokens(prompt, request, model, card)
        check_ids(tokens, vocab_size, request.prompt_field)
        end_tokens = _end_tokens(prompt, model)
        if request.constrained:
            grammars = grammars or _grammars(request, parser_config, model, end_tokens)
        sampling, stopping = _normalize_sampling(request, card), _stopping(request, len(tokens), end_tokens, card)
        own_restrictions = restrictions
        if (budget := request.thinking_budget) is not None and budget < stopping.max_tokens:
            config = parser_config if isinstance(prompt, ChatPrompt) else ParserConfig(reasoning_after(tokens, model))
            own_restrictions = replace(restrictions, thinking=thinking_budget(budget, config, model.tokenizer))
        images = prompt.images.located_in(tokens) if isinstance(prompt, ChatPrompt) and prompt.images else ()
        first = Generate(
            attempt=0,
            prompt=Prompt(tokens, request.cache_salt, images, model.adapter.id if model.adapter else None),
            sampling=sampling,
            stopping=stopping,
            grammar=grammars.first if grammars else None,
            looser_grammars=grammars.looser if grammars else [],
            restrictions=None if own_restrictions == Restrictions() else own_restrictions,
            logprobs=request.logprobs,
            logprob_tokens=request.logprob_tokens,
            after_sampling=request.after_sampling,
            prompt_logprobs=_prompt_alternatives(request),
            tenant=request.tenant,
            priority=request.priority,
        )
        planned.append(_with_siblings(first, request.n))
        added_bos.append(bos_length)
    prompt_bytes = _checked_prompt_bytes(request, planned)
    prompts, tokenizer = [siblings[0].prompt for siblings in planned], model.tokenizer
    for each in prompts:
        block_hashes(each, card)  # the prompt keeps them, so that the event loop need not compute them
    echoes = [echo(each.tokens, bos, tokenizer) for each, bos in zip(prompts, added_bos, strict=True) if request.echo]
    texts = [tokenizer.decode(each.tokens) for each in prompts if request.report_prompt_text]
    return Plan(request, planned, parser_config, card.max_model_len, echoes, texts, prompt_bytes)


def _with_siblings(first: Generate, n: int) -> list[Generate]:
    """The requests for all `n` choices of a prompt. Only the first asks for the prompt's logprobs."""
    others = (
        replace(first, sampling=replace(first.sampling, choice=choice), prompt_logprobs=None) for choice in range(1, n)
    )
    return [first, *others]


def _checked_prompt_bytes(request: Request, planned: list[list[Generate]]) -> int:
    """Estimates what the prompts' echoes and logprobs add to the answer.

    Refuses the request if that is too large, or if its `stream_interval` would hold back too much.
    """
    if request.stream_interval > 1:
        held = request.n * sum(min(request.stream_interval, each[0].stopping.max_tokens) for each in planned)
        check_answer_size(held * request.bytes_per_token, "Lower `stream_interval`.", "stream_interval")
    if not request.has_prompt_details:
        return 0
    copies = 1 if isinstance(request.prompts[0], Conversation) else request.n
    each_token = bytes_per_token(request.logprobs) if request.echo else 0
    each_token += 0 if request.prompt_logprobs is None else bytes_per_token(request.prompt_logprobs)
    size_bytes = copies * sum(len(each[0].prompt.tokens) for each in planned) * each_token
    advice = "Each choice repeats what is told of its prompt, so ask for fewer prompts, choices or alternatives."
    check_answer_size(size_bytes, advice, request.prompt_field)
    return size_bytes


def _with_defaults(request: Request, defaults: Defaults, vocab_size: int) -> Request:
    """Fills in what the request leaves unset, beyond the sampling settings that its dialect has filled in."""
    default_stops = [] if request.constrained else defaults.stop  # they would cut a grammar's answer short
    biases = {token: bias for token, bias in defaults.logit_bias.items() if 0 <= token < vocab_size}
    return replace(
        request,
        sampling=replace(request.sampling, logit_bias=biases | request.sampling.logit_bias),
        max_tokens=defaults.max_tokens_for(request.max_tokens),
        min_tokens=defaults.min_tokens if request.min_tokens is None else request.min_tokens,
        stop_strings=default_stops if request.stop_strings is None else request.stop_strings,
    )


def _restrictions(request: Request, model: Model, vocab_size: int) -> Restrictions:
    """The restrictions that do not depend on the prompt."""
    check_ids(request.allowed_tokens or (), vocab_size, "allowed_token_ids")
    bad_words = bad_word_tokens(request.bad_words, model.tokenizer, vocab_size)
    check_size(request.allowed_tokens, bad_words, len(request.prompts) * request.n)
    return Restrictions(request.allowed_tokens, bad_words)


def _prompt_alternatives(request: Request) -> int | None:
    """How many alternatives to each token of the prompt a worker must report, for `echo` and for `prompt_logprobs`."""
    counts = [request.prompt_logprobs, request.logprobs if request.echo else None]
    return max((count for count in counts if count is not None), default=None)


def _end_tokens(prompt: _Rendered, model: Model) -> frozenset[int]:
    """The tokens that end the answer to a prompt."""
    if isinstance(prompt, FimPrompt) and model.infiller:
        return model.eos_tokens | model.infiller.end_tokens
    return model.eos_tokens | model.turn_ends if isinstance(prompt, ChatPrompt) else model.eos_tokens


def _grammars(request: Request, parser_config: ParserConfig, model: Model, end_tokens: frozenset[int]) -> Grammars:
    """Builds the grammars of a constrained request, which needs an end-of-sequence token to end on."""
    if request.ignore_eos or not end_tokens:
        raise InvalidRequest(
            "A constrained answer ends with an end-of-sequence token, so the model needs one and `ignore_eos` "
            "must be false.",
            "ignore_eos",
        )
    return build_grammars(request.constraint, parser_config, model.tokenizer, request.cache_salt)


def _prompt_tokens(prompt: _Rendered, request: Request, model: Model, card: ModelCard) -> tuple[list[int], int]:
    """The tokens that a worker is given for a prompt, and how many at their start are a BOS that was added here."""
    tokens = _tokenize(prompt, request, model, card)
    bos, closing = _special_tokens_around(prompt, tokens, request, model)
    if request.truncation:
        bos, tokens, closing = _truncate(bos, tokens, closing, request.truncation, request, card)
    if not (tokens := bos + tokens + closing):
        field = request.prompt_field
        raise InvalidRequest(f"`{field}` gives a prompt with no tokens. It needs at least one.", field)
    return tokens, len(bos)


def _tokenize(prompt: _Rendered, request: Request, model: Model, card: ModelCard) -> list[int]:
    """The prompt's tokens, with no special ones added. Refuses a text that is too long to be worth tokenizing."""
    field, context = request.prompt_field, card.max_model_len
    chars, may_be_trimmed = _chars(prompt), request.truncation or (isinstance(prompt, FimPrompt) and prompt.trim)
    if chars > context * model.tokenizer.longest_token_chars and not may_be_trimmed:
        raise ContextOverflow(context, chars, field, "characters")
    check_chars(chars, field)
    if isinstance(prompt, str):
        return model.tokenizer.encode(prompt)
    if isinstance(prompt, ChatPrompt):
        return prompt.tokens()
    if isinstance(prompt, FimPrompt):
        if model.infiller is None:
            raise Unsupported(f"{model.lack_of_infill} Leave out `suffix`.", "suffix")
        # Editors warm the cache with a `max_tokens` of 0, so every small limit must give the same prompt.
        answer = max(request.max_tokens or 0, _INFILL_ANSWER_TOKENS)
        return model.infiller.assemble(
            prompt, context - min(answer, context // 2), request.add_special_tokens is not False
        )
    return prompt


def _special_tokens_around(
    prompt: _Rendered, tokens: list[int], request: Request, model: Model
) -> tuple[list[int], list[int]]:
    """The special tokens to put before and after a text. An EOS comes only on request, since it ends the text."""
    asked, tokenizer = request.add_special_tokens, model.tokenizer
    if asked and isinstance(prompt, str | ChatPrompt):
        return tokenizer.missing_bos(tokens), tokenizer.closing
    return tokenizer.missing_bos(tokens) if asked is None and isinstance(prompt, str) else [], []


def _truncate(
    bos: list[int], tokens: list[int], closing: list[int], truncation: Truncation, request: Request, card: ModelCard
) -> tuple[list[int], list[int], list[int]]:
    """Shortens a text's tokens. The special tokens around it go too only if they would leave it no room."""
    answer = 1 if request.max_tokens is None or request.max_tokens >= card.max_model_len else request.max_tokens
    limit = truncation.max_tokens or card.max_model_len - answer
    if limit <= len(bos) + len(closing):
        bos, closing = [], []
    kept = limit - len(bos) - len(closing)
    return bos, tokens[-kept:] if truncation.side == "left" else tokens[:kept], closing


def _chars(prompt: _Rendered) -> int:
    """The length of a prompt's text in characters, or 0 for token ids."""
    if isinstance(prompt, FimPrompt):
        others = sum(len(snippet.text) + len(snippet.filename or "") for snippet in prompt.snippets or ())
        return len(prompt.prefix) + len(prompt.suffix) + others
    if isinstance(prompt, ChatPrompt):
        return len(prompt.text)
    return len(prompt) if isinstance(prompt, str) else 0


def _normalize_sampling(request: Request, card: ModelCard) -> Sampling:
    """Normalizes extreme sampling values, and fixes the seed, so that every worker samples the same tokens.

    With no seed in the request, each call picks a new one: prompts that shared a seed would get correlated answers.
    """
    sampling = request.sampling
    return replace(
        sampling,
        seed=secrets.randbelow(_SEEDS) if request.seed is None else request.seed % _SEEDS,
        temperature=0.0 if sampling.temperature < _GREEDY_BELOW or sampling.top_p == 0 else sampling.temperature,
        top_k=sampling.top_k if 0 < (sampling.top_k or 0) < card.vocab_size else None,
        top_p=sampling.top_p or 1.0,
    )


def _stopping(request: Request, prompt_tokens: int, end_tokens: frozenset[int], card: ModelCard) -> Stopping:
    """The stop conditions, with `max_tokens` cut to the room in the context. Refuses a prompt that leaves none."""
    room = card.max_model_len - prompt_tokens
    if room < (0 if request.max_tokens == 0 else 1):
        raise ContextOverflow(card.max_model_len, prompt_tokens, request.prompt_field)
    max_tokens = room if request.max_tokens is None else min(request.max_tokens, room)
    eos_tokens = [] if request.ignore_eos else [token for token in end_tokens if 0 <= token < card.vocab_size]
    return Stopping(
        max_tokens=max_tokens,
        min_tokens=min(request.min_tokens or 0, max_tokens),
        eos_tokens=frozenset(eos_tokens),
        stop_tokens=frozenset(request.stop_tokens),
    )
