"""An error as Chat Completions and Responses both write it."""

from msgspec.json import encode

from sideband.errors import ApiError


def error_object(error: ApiError) -> dict[str, str | None]:
    kind = "rate_limit_error" if error.status == 429 else "invalid_request_error"
    kind = "server_error" if error.status >= 500 else kind
    return {"message": error.message, "type": kind, "param": error.param, "code": error.code}


def error_body(error: ApiError) -> bytes:
    return encode({"error": error_object(error)})
