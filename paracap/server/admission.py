"""Admission control: who sent a request, its size, and the length of the queue.

Starlette's `TrustedHostMiddleware` and `RequestBodyLimitMiddleware` answer in plain text rather than in
OpenAI's error format, and have no `Origin` check, no timeouts and no limit on all uploads together.
"""

import asyncio
import hmac
from collections.abc import AsyncIterator
from urllib.parse import urlsplit

from fastapi import Request
from fastapi.security.utils import get_authorization_scheme_param
from starlette.types import ASGIApp, Receive, Scope, Send

from paracap.server import limits
from paracap.server.access import is_loopback
from paracap.server.errors import APIError

BODY_TOO_LARGE = f"The request is larger than {limits.MAX_BODY_BYTES >> 20} MiB. Send a smaller image."


def add_sender_check(app: ASGIApp, api_key: str | None) -> ASGIApp:
    """Wrap `app` in middleware that checks the sender before routing, and so on unknown routes too."""

    async def handle_request(scope: Scope, receive: Receive, send: Send) -> None:
        error = _find_sender_error(Request(scope), api_key) if scope["type"] == "http" else None
        await (error.to_response() if error else app)(scope, receive, send)

    return handle_request


def _find_sender_error(request: Request, api_key: str | None) -> APIError | None:
    if not api_key:
        # A web page can POST to 127.0.0.1, or point its own name there, but cannot forge these headers.
        if not _is_loopback_url(f"//{request.headers.get('host', 'localhost')}"):
            return APIError("With no API key, this server answers only to localhost.", 403)
        if not _is_loopback_url(request.headers.get("origin", "//localhost")):
            return APIError("With no API key, this server accepts no Origin other than localhost.", 403)
    elif request.scope["path"] != "/health":
        scheme, key = get_authorization_scheme_param(request.headers.get("authorization"))
        if scheme.lower() != "bearer" or not hmac.compare_digest(key.encode("latin-1"), api_key.encode()):
            return APIError("The API key is missing or wrong. Send `Authorization: Bearer KEY`.", 401)
    return None


class AdmissionController:
    def __init__(self, max_requests: int):
        self.max_requests = max_requests
        self.request_count = self.upload_bytes = 0

    async def admit_request(self, request: Request) -> AsyncIterator[bytearray]:
        """Yield the body. A request counts only once that is complete, so stalled uploads block nobody."""
        self._check_queue_length()
        body = bytearray()
        try:
            await self._read_body(request, body)
            self._check_queue_length()
        except BaseException:
            body.clear()  # The traceback would keep it alive.
            raise
        self.request_count += 1
        try:
            yield body
        finally:
            self.request_count -= 1

    def _check_queue_length(self) -> None:
        if self.request_count >= self.max_requests:
            raise APIError(f"The server already has {self.max_requests} requests. Try again shortly.", 429)

    async def _read_body(self, request: Request, body: bytearray) -> None:
        if int(request.headers.get("content-length", 0)) > limits.MAX_BODY_BYTES:
            raise APIError(BODY_TOO_LARGE, 413)
        chunks = request.stream()
        try:
            async with asyncio.timeout(limits.BODY_TIMEOUT_SECONDS):
                while chunk := await asyncio.wait_for(anext(chunks), limits.IDLE_TIMEOUT_SECONDS):
                    if len(body) + len(chunk) > limits.MAX_BODY_BYTES:
                        raise APIError(BODY_TOO_LARGE, 413)
                    if self.upload_bytes + len(chunk) > limits.MAX_UPLOAD_BYTES:
                        raise APIError("The server is receiving too many uploads. Try again shortly.", 429)
                    body += chunk
                    self.upload_bytes += len(chunk)
        except TimeoutError:
            raise APIError(
                f"The request body must arrive within {limits.BODY_TIMEOUT_SECONDS} seconds, "
                f"with no pause over {limits.IDLE_TIMEOUT_SECONDS} seconds.",
                408,
            ) from None
        finally:
            self.upload_bytes -= len(body)


def _is_loopback_url(url: str) -> bool:
    try:
        return is_loopback(urlsplit(url).hostname or "")
    except ValueError:
        return False
