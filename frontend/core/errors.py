"""The ways in which a request fails. Each dialect writes them in its own shape."""

from http import HTTPStatus

STATUSES = (400, 401, 403, 404, 405, 413, 429, 499, 500, 503)
"""All that a request can be refused with."""


class RequestError(Exception):
    status: int = HTTPStatus.INTERNAL_SERVER_ERROR
    code: str | None = None
    retry_after_s: float | None = None

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param  # the field that is at fault


class InvalidRequest(RequestError):
    status = HTTPStatus.BAD_REQUEST


class Unsupported(InvalidRequest):
    code = "unsupported_parameter"


class ContextOverflow(InvalidRequest):
    code = "context_length_exceeded"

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
    code = ContextOverflow.code

    def __init__(self, limit: int, length: int, param: str) -> None:
        super().__init__(
            f"This model's maximum context length is {limit} tokens, but `{param}` comes to {length} or more. "
            "Shorten it, or set `truncate` to true.",
            param,
        )


class NotImplementedByModel(InvalidRequest):
    """llama.cpp makes this a 501, but clients send a request again after any 5xx."""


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


class Overloaded(RequestError):
    status = HTTPStatus.TOO_MANY_REQUESTS
    code = "rate_limit_exceeded"

    def __init__(self, message: str, retry_after_s: float) -> None:
        super().__init__(message)
        self.retry_after_s = retry_after_s


class ClientLeft(RequestError):
    status = 499  # nginx's number for it; no client ever sees it


class WorkerFailed(RequestError):
    code = "worker_failed"


class Unavailable(RequestError):
    status = HTTPStatus.SERVICE_UNAVAILABLE
    code = "no_worker"


class ModelReplaced(Unavailable):
    code = "model_replaced"

    def __init__(self, model: str, identity: str, waited_s: float) -> None:
        super().__init__(
            f"{model} was replaced during this request. It began on the identity {identity}, of which no worker "
            f"became ready within {waited_s:g} s, and it cannot go on with another. Send it again."
        )


class TokenizerMismatch(Unavailable):
    code = "tokenizer_mismatch"

    def __init__(self, model: str) -> None:
        super().__init__(
            f"The workers of {model} have loaded another tokenizer, chat template or generation config than this "
            "frontend has. Give both the same files, and restart whichever has the old ones."
        )
