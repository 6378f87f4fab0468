"""A request's begin and end, as the proxy hears of them."""

import threading
import time
from collections.abc import Callable


class Lifecycle:
    """Sends a request's `done` once, when the request and all its saves have ended.

    From its first `match` until then, the proxy counts the request as a pending save.
    A save may end on any thread. All else is for the thread that runs the request.
    """

    # One lock guards every request, because mlx-lm pickles a new request for its other ranks.
    _lock = threading.Lock()

    def __init__(self) -> None:
        self.prefilled = 0  # tokens of the prompt that the engine computes
        self._prefill_began = self._first_token_at = 0.0
        self._done: Callable[..., object] | None = None
        self._tell_token: Callable[[float, float], object] | None = None
        self._finished = False
        self._saves = 0
        self._dropped = False
        self._failed = ""

    @property
    def is_open(self) -> bool:
        """Whether the request has begun and has not finished."""
        return self._done is not None and not self._finished

    def begin(self, done: Callable[..., object]) -> bool:
        """Returns the `begin` for a `match`, which is true only once. `done` takes the keywords of `Store.done`."""
        with self._lock:
            is_first = self._done is None
            self._done = done
        return is_first

    def start_prefill(self, tokens: int, tell: Callable[[float, float], object] | None = None) -> None:
        """Starts the clock, from which the proxy learns the engine's prefill rate.

        `tell` gets the last two arguments of `Store.first_token`. A prefill that starts again keeps the one it had.
        """
        self.prefilled, self._prefill_began = tokens, time.monotonic()
        self._tell_token = tell or self._tell_token

    def note_token(self) -> None:
        """Stops that clock at the reply's first token."""
        if not self._first_token_at:
            self._first_token_at = time.monotonic()
            if self._tell_token:
                self._tell_token(self._first_token_at, self._first_token_at - self._prefill_began)

    def start_save(self) -> None:
        """Holds `done` back until the matching `end_save`."""
        with self._lock:
            self._saves += 1

    def drop_save(self) -> None:
        """Records a save that was given up before it started."""
        with self._lock:
            self._dropped = True

    def end_save(self, *, dropped: bool = False, failed: str = "") -> None:
        """Records how a save has ended."""
        with self._lock:
            self._saves -= 1
            self._dropped |= dropped
            self._failed = failed or self._failed
            is_last = self._finished and not self._saves
        if is_last:
            self._send_done()

    def finish(self) -> None:
        """Ends an open request. Start its last save first."""
        with self._lock:
            if not self.is_open:
                return
            self._finished, is_last = True, not self._saves
        if is_last:
            self._send_done()

    def _send_done(self) -> None:
        assert self._done  # only a request that has begun finishes
        seconds = max(0, self._first_token_at - self._prefill_began)
        self._done(prefilled=self.prefilled, seconds=seconds, dropped=self._dropped, failed=self._failed)
