"""An engine on its own thread, for requests that arrive from other threads."""

import threading
from collections.abc import Callable
from concurrent.futures import Future

from paracap.engine.protocol import CaptionEngine, CaptionOutput, CaptionRequest

type OutputCallback = Callable[[CaptionOutput], object]


class EngineThread[Engine: CaptionEngine]:
    def __init__(self, create_engine: Callable[[], Engine]):
        """`create_engine` runs on the new thread too: if two threads compute, OpenMP slows every step."""
        self._condition = threading.Condition()  # Guards the next three attributes.
        self._added: dict[str, tuple[CaptionRequest, OutputCallback]] = {}
        self._aborted_ids: list[str] = []
        self._is_closed = False
        self._callbacks: dict[str, OutputCallback] = {}  # Of the requests in the engine.
        created: Future[Engine] = Future()
        self._thread = threading.Thread(target=self._run, args=(create_engine, created), daemon=True)
        self._thread.start()
        self.engine = created.result()

    def add_request(self, request: CaptionRequest, callback: OutputCallback) -> None:
        """Queue `request`. The engine's thread calls `callback` with each of its outputs."""
        with self._condition:
            self._added[request.request_id] = request, callback
            self._condition.notify()

    def abort(self, request_id: str) -> None:
        """Release a request at once if the engine has not seen it, and otherwise after the current step."""
        with self._condition:
            if not self._added.pop(request_id, None):
                self._aborted_ids.append(request_id)

    def close(self) -> None:
        """Return once every request is finished or aborted."""
        with self._condition:
            self._is_closed = True
            self._condition.notify()
        self._thread.join()

    def _run(self, create_engine: Callable[[], Engine], created: Future[Engine]) -> None:
        try:
            created.set_result(engine := create_engine())
        except Exception as error:
            created.set_exception(error)
            return
        while self._wait_for_requests(engine):
            self._step(engine)

    def _wait_for_requests(self, engine: Engine) -> bool:
        """Pass the queued calls to `engine`. Return False once the thread is closed and has no requests."""
        with self._condition:
            self._condition.wait_for(lambda: self._added or self._callbacks or self._is_closed)
            for request_id in self._aborted_ids:
                engine.abort(request_id)
                self._callbacks.pop(request_id, None)
            for request_id, (request, callback) in self._added.items():
                engine.add_request(request)
                self._callbacks[request_id] = callback
            self._added, self._aborted_ids = {}, []
            return bool(self._callbacks) or not self._is_closed

    def _step(self, engine: Engine) -> None:
        for output in engine.step():
            self._callbacks[output.request_id](output)
            if output.finish_reason:
                del self._callbacks[output.request_id]
