"""Errors in the format of OpenAI's API."""

from starlette.responses import JSONResponse

ERROR_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error"}
STATUS_HEADERS = {408: {"Connection": "close"}, 429: {"Retry-After": "1"}}


class APIError(Exception):
    def __init__(self, message: str, status: int = 400, *, param: str | None = None):
        super().__init__(message)
        self.status, self.param = status, param
        error_type = ERROR_TYPES.get(status, "invalid_request_error")
        param = param and _sanitize(param)
        self.body = {
            "error": {"message": _sanitize(message), "type": error_type, "param": param, "code": None}
        }

    def to_response(self) -> JSONResponse:
        return JSONResponse(self.body, self.status, STATUS_HEADERS.get(self.status))


def _sanitize(text: str) -> str:
    """An error may quote the request, whose text need not be short or valid Unicode."""
    return text[:500].encode(errors="replace").decode()
