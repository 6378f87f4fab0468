"""Makes the scheduler's calls to the proxy on another thread, so that a stalled proxy stops no step."""

import logging
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from typing import Generic, TypeVar

from rekindle_store import StoreError

# A healthy proxy answers well within this, and "not yet" would cost the request a whole step.
_GRACE = 0.002
# After this long a request is computed without its answer.
_PATIENCE = 2.0

log = logging.getLogger("rekindle")
T = TypeVar("T")


@dataclass
class Answer(Generic[T]):
    """What a call returns, once it has."""

    future: Future[T | None]
    asked: float

    @property
    def is_due(self) -> bool:
        """Whether it is worth waiting for."""
        return not self.future.done() and time.monotonic() < self.asked + _PATIENCE

    def take(self) -> T | None:
        """Returns it, or None if the call has failed or is late."""
        return self.future.result() if self.future.done() else None


class Calls:
    """Runs calls one at a time, in order: the proxy must hear of a request's end after its beginning.

    For the scheduler's thread.
    """

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "rekindle-calls")
        self._unanswered: deque[Answer] = deque()

    def tell(self, call: Callable[[], T]) -> Answer[T]:
        """Queues a call, and returns at once."""
        while self._unanswered and self._unanswered[0].future.done():
            self._unanswered.popleft()
        answer = Answer(self._thread.submit(_run, call), time.monotonic())
        self._unanswered.append(answer)
        return answer

    def ask(self, call: Callable[[], T]) -> Answer[T]:
        """Is `tell`, but gives the proxy a moment to answer, unless it is late with an earlier call."""
        answer = self.tell(call)
        wait([answer.future], max(0, self._unanswered[0].asked + _GRACE - time.monotonic()))
        return answer

    def close(self) -> None:
        """Makes the calls that are left."""
        self._thread.shutdown()


def _run(call: Callable[[], T]) -> T | None:
    try:
        return call()
    except StoreError:
        return None  # the announcer logs that the store is away
    except Exception:  # on the scheduler's thread it would end the engine
        log.exception("rekindle: a call to the proxy failed")
        return None
