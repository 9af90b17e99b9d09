"""The errors with which a request can fail. Each API dialect writes them in its own JSON shape."""

from http import HTTPStatus

STATUSES = (400, 401, 403, 404, 405, 413, 426, 429, 499, 500, 503)
"""Every HTTP status that an error response can have."""


class RequestError(Exception):
    """An error that is reported to the client, with an HTTP status. Its message says what to do instead."""

    status: int = HTTPStatus.INTERNAL_SERVER_ERROR
    code: str | None = None
    retry_after_s: float | None = None

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param  # the field that is at fault


class InvalidRequest(RequestError):
    status = HTTPStatus.BAD_REQUEST


class Unsupported(InvalidRequest):
    """The request uses a field or a value that this server does not implement."""

    code = "unsupported_parameter"


class ContextOverflow(InvalidRequest):
    """A prompt for generation leaves no room for an answer in the model's context."""

    code: str = "context_length_exceeded"

    def __init__(self, limit: int, length: int, param: str, unit: str = "tokens") -> None:
        # LiteLLM recognises an overflow by the opening words, and LangChain by "prompt is too long".
        super().__init__(
            f"This model's maximum context length is {limit} tokens, for the prompt and the answer together, "
            f"so the prompt is too long at {length} {unit}. Shorten `{param}`.",
            param,
        )
        self.limit = limit
        self.tokens = length if unit == "tokens" else None


class InputTooLong(InvalidRequest):
    """An input to embed or rerank exceeds the model's context, and the request does not ask for truncation."""

    code = ContextOverflow.code

    def __init__(self, limit: int, length: int, param: str) -> None:
        super().__init__(
            f"This model's maximum context length is {limit} tokens, but `{param}` comes to {length} or more. "
            "Shorten it, or set `truncate` to true.",
            param,
        )


class NotImplementedByModel(InvalidRequest):
    """The model cannot do what the route is for.

    llama.cpp answers 501 here. This is a 400, because clients retry after any 5xx.
    """


class Unauthorized(RequestError):
    status = HTTPStatus.UNAUTHORIZED
    code = "invalid_api_key"


class Forbidden(RequestError):
    status = HTTPStatus.FORBIDDEN


class UnknownModel(RequestError):
    status = HTTPStatus.NOT_FOUND
    code = "model_not_found"


class UnknownWorker(RequestError):
    status = HTTPStatus.NOT_FOUND
    code = "worker_not_found"


class BodyTooLarge(RequestError):
    status = HTTPStatus.REQUEST_ENTITY_TOO_LARGE


class UpgradeRequired(RequestError):
    """The client asked for a WebSocket. On this status, and on no other, Codex changes to HTTP at once."""

    status = HTTPStatus.UPGRADE_REQUIRED


class Overloaded(RequestError):
    status = HTTPStatus.TOO_MANY_REQUESTS
    code: str = "rate_limit_exceeded"

    def __init__(self, message: str, retry_after_s: float) -> None:
        super().__init__(message)
        self.retry_after_s = retry_after_s


class ClientLeft(RequestError):
    """The client closed its connection before the answer was complete."""

    status = 499  # nginx's status for this case; no client ever sees it


class WorkerFailed(RequestError):
    """A worker failed on the request. As with `Unavailable`, the opening words tell clients to retry."""

    code = "worker_failed"

    def __init__(self, message: str) -> None:
        super().__init__(f"Server error. {message}")


class Unavailable(RequestError):
    """No worker can serve the model now.

    In a stream there is no status to go by, so some clients decide whether to retry by the message's opening words.
    """

    status = HTTPStatus.SERVICE_UNAVAILABLE
    code = "no_worker"
    retry_after_s = 10.0

    def __init__(self, message: str) -> None:
        super().__init__(f"Service unavailable. {message}")


class ModelReplaced(Unavailable):
    """The model's weights were replaced during the request, and no worker that can continue it is left."""

    code = "model_replaced"
    retry_after_s = 1.0

    def __init__(self, model: str, identity: str, waited_s: float) -> None:
        super().__init__(
            f"{model} was replaced during this request. It began on the identity {identity}, of which no worker "
            f"became ready within {waited_s:g} s, and it cannot go on with another. Send it again."
        )


class TokenizerMismatch(Unavailable):
    """The model's workers have loaded other tokenizer files than this frontend has."""

    code = "tokenizer_mismatch"

    def __init__(self, model: str) -> None:
        super().__init__(
            f"The workers of {model} have loaded another tokenizer, chat template or generation config than this "
            "frontend has. Give both the same files, and restart whichever has the old ones."
        )
