"""Retrying transient failures of Hub requests, and describing permanent ones."""

import logging
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import httpx2
from huggingface_hub import get_session, set_client_factory
from huggingface_hub.errors import HFValidationError, LocalTokenNotFoundError, OfflineModeIsEnabled
from huggingface_hub.utils import parse_ratelimit_headers

from paracap.common.errors import UserError
from paracap.common.retry import MAX_DELAY_SECONDS, call_with_retries, parse_retry_after

logger = logging.getLogger(__name__)

RETRY_DELAYS = (1, 4, 15)  # Seconds. The client itself retries uploads, but not commits.
TIMEOUT = 30.0  # Seconds.
REQUEST_ERRORS = (httpx2.HTTPError, OSError, RuntimeError, ValueError)  # The client raises all four.
RETRYABLE_STATUS_CODES = {408, 409, 412, 429}  # And every server error.
LOGIN_HINT = "Run `hf auth login`, or set HF_TOKEN, with a token that can write."
ERROR_HINTS = {401: LOGIN_HINT, 403: f"Check the owner in the repository's name. {LOGIN_HINT}"}


def set_request_timeout() -> None:
    """Give the Hub client a timeout. By default it has none, and `create_commit` takes no such argument."""
    event_hooks = get_session().event_hooks
    set_client_factory(lambda: httpx2.Client(event_hooks=event_hooks, follow_redirects=True, timeout=TIMEOUT))


def retry_request[T](call: Callable[[], T]) -> T:
    """Return the result of `call`, which must be idempotent."""
    delays = list(RETRY_DELAYS)

    def get_retry_delay(error: Exception) -> float:
        match error:
            case LocalTokenNotFoundError():
                raise UserError(f"There is no Hub token. {LOGIN_HINT}") from None
            case OfflineModeIsEnabled():
                raise UserError("HF_HUB_OFFLINE is set. Unset it to publish.") from None
            case HFValidationError():
                raise UserError(str(error)) from None
        response = _find_response(error)
        if not delays or (
            response and response.is_client_error and response.status_code not in RETRYABLE_STATUS_CODES
        ):
            raise UserError(_describe_error(error)) from None
        seconds = max(delays.pop(0), _get_retry_after(response))
        logger.warning(f"{_describe_error(error)} Trying again in {seconds:.0f} s.")
        return seconds

    return call_with_retries(call, REQUEST_ERRORS, get_retry_delay)


def _find_response(error: BaseException | None) -> Any:
    return error and (getattr(error, "response", None) or _find_response(error.__cause__))


def _get_retry_after(response: Any) -> float:
    if not response:
        return 0
    limit = parse_ratelimit_headers(response.headers) if response.status_code == 429 else None
    if limit:
        return min(limit.reset_in_seconds + 1, MAX_DELAY_SECONDS)
    return parse_retry_after(response.headers)


def _describe_error(error: Exception) -> str:
    """Describe `error` briefly. The client's own messages have many lines, and contain signed URLs."""
    if (response := _find_response(error)) is None:
        cause = " ".join(str(error.__cause__ or error).split()).rstrip(".")
        return f"The request to the Hub failed: {cause}."
    reason = response.headers.get("X-Error-Message", response.reason_phrase).rstrip(".")
    with suppress(ValueError, KeyError, TypeError, httpx2.StreamError):  # Card validation errors.
        reason = "; ".join(problem["message"].rstrip(".") for problem in response.json()["errors"]) or reason
    hint = ERROR_HINTS.get(response.status_code, "")
    return f"The Hub answered {response.status_code}: {reason}. {hint}".strip()
