"""Closing connections that send no request."""

import asyncio

from uvicorn.protocols.http.h11_impl import H11Protocol

from paracap.server.limits import IDLE_TIMEOUT_SECONDS


class TimeoutProtocol(H11Protocol):
    """uvicorn's keep-alive timer starts only after a response and any byte cancels it, so it never closes a
    connection that is silent from the start or stalls within its headers."""

    _idle_timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._reset_idle_timer()

    def on_response_complete(self) -> None:
        self._reset_idle_timer()
        super().on_response_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        if self._idle_timer:
            self._idle_timer.cancel()
            self._idle_timer = None

    def _reset_idle_timer(self) -> None:
        if self._idle_timer:
            self._idle_timer.cancel()
        self._idle_timer = self.loop.call_later(IDLE_TIMEOUT_SECONDS, self._close_if_idle)

    def _close_if_idle(self) -> None:
        """Also close it if the client has stopped reading its response."""
        if self.cycle is None or self.cycle.response_complete or self.flow.write_paused:
            self.transport.abort()
        else:
            self._reset_idle_timer()
