"""SIGTERM and SIGINT stop a run at once, except while it has unsaved updates."""

import signal
import threading
from types import FrameType
from typing import Any, Self

from paracap.common.errors import Stopped

RESUME_HINT = "run the same command again to resume from the last checkpoint."


class SignalHandler:
    """In this context, SIGTERM and SIGINT raise `Stopped`."""

    def __init__(self) -> None:
        self.signal = 0
        self._is_deferred = False
        self._previous_handlers: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGTERM, signal.SIGINT):
                self._previous_handlers[number] = signal.signal(number, self._handle_signal)
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous_handlers.items():
            signal.signal(number, handler)

    def set_deferred(self, is_deferred: bool) -> None:
        """While deferred, a signal is only recorded. Ending the deferral raises `Stopped` if one arrived."""
        self._is_deferred = is_deferred
        if self.signal and not is_deferred:
            raise self.create_error()

    def create_error(self) -> Stopped:
        return Stopped(f"Stopped. Nothing more was published; {RESUME_HINT}", self.signal or signal.SIGTERM)

    def _handle_signal(self, number: int, frame: FrameType | None) -> None:
        # A scheduler and a launcher may both send SIGTERM, so only a second SIGINT overrides the deferral.
        is_second_interrupt = self.signal == number == signal.SIGINT
        self.signal = number
        if is_second_interrupt or not self._is_deferred:
            raise self.create_error()
