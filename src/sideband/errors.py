"""Every failure that a user can meet. Each API writes these in its own form."""


class SetupError(Exception):
    """Sideband cannot start as asked. The message is one line that says what to change."""


class ApiError(Exception):
    """A request that ends without a reply. `param` names the field at fault, as the client spelled it."""

    status = 500
    code = "server_error"

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.param = param


class BadRequest(ApiError):
    status = 400
    code = "invalid_request"


class ContextOverflow(BadRequest):
    """Agents compact their history when they see this code and this wording."""

    code = "context_length_exceeded"

    def __init__(self, tokens: int, limit: int) -> None:
        super().__init__(f"prompt is too long: {tokens} tokens > {limit} maximum")


class Unauthorized(ApiError):
    status = 401
    code = "invalid_api_key"


class Forbidden(ApiError):
    status = 403
    code = "forbidden"


class NotFound(ApiError):
    status = 404
    code = "not_found"


class TooLarge(ApiError):
    status = 413
    code = "request_too_large"


class UpgradeRefused(ApiError):
    status = 426
    code = "websocket_not_supported"


class Overloaded(ApiError):
    """Sent with `Retry-After`, without which Codex does not retry a 429."""

    status = 429
    code = "rate_limit_exceeded"


class ServerError(ApiError):
    """A failure that the same request may not meet again. opencode retries only on such wording."""

    def __init__(self, cause: str) -> None:
        super().__init__(f"Internal server error: {cause}")
        self.cause = cause


class EngineError(ServerError):
    status = 502


class MalformedReply(ServerError):
    """The model gave no acceptable call or answer in any try."""

    status = 502


class StoreError(ServerError):
    status = 503
