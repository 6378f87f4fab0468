"""Sends finished requests' KV to the store, off the generation thread."""

import logging
import threading
import weakref
from collections import deque
from collections.abc import Callable, Container
from dataclasses import dataclass
from typing import Any

from rekindle_store import Store

from .layout import Frozen, Layout

_BUFFER_BYTES = 256 << 20
_BEHIND_JOBS = 8

log = logging.getLogger("rekindle")


@dataclass(eq=False)
class Job:
    """One request's boundaries, shortest first. The last one's blocks cover them all."""

    ticket_id: str
    layout: Layout
    boundaries: list[Frozen]
    owner: "weakref.ref[Any]"  # dead once the engine has let go of the arrays, which the job then keeps alive
    done: Callable[..., None]
    lasting: Container[int] = ()  # the positions whose snapshots must not be thinned out

    def buffered(self) -> int:
        """The bytes that only this job holds."""
        if self.owner() is not None:
            return 0
        return sum(frozen.nbytes for frozen in self.boundaries)


class Saver:
    """A queue of saves, and the thread that works through it."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._changed = threading.Condition()  # guards the next two
        self._waiting: deque[Job] = deque()
        self._closed = False
        self._thread = threading.Thread(target=self._run, name="rekindle-save", daemon=True)
        self._thread.start()

    def add(self, job: Job) -> None:
        """Queues a save, however large, and drops the oldest ones that would take the queue past its bound."""
        dropped = []
        with self._changed:
            self._waiting.append(job)
            excess = sum(each.buffered() for each in self._waiting) - _BUFFER_BYTES
            for old in list(self._waiting)[:-1]:
                if excess > 0 and (size := old.buffered()):
                    excess -= size
                    self._waiting.remove(old)
                    dropped.append(old)
            self._changed.notify()
        for old in dropped:
            old.done(dropped=True)

    def close(self) -> None:
        """Ends the queued saves and the thread."""
        with self._changed:
            self._closed = True
            self._changed.notify()
        self._thread.join()

    def _run(self) -> None:
        while self._save_next():
            pass

    def _save_next(self) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._waiting or self._closed)
            if not self._waiting:
                return False
            job, behind = self._waiting.popleft(), len(self._waiting) >= _BEHIND_JOBS
        layout, last = job.layout, job.boundaries[-1]
        try:
            # Snapshots go first, so that eviction takes them before the blocks that they need.
            for frozen in job.boundaries[:1] if behind else job.boundaries:
                if frozen.snapshot:
                    chain = layout.chain(job.ticket_id, frozen.tokens)
                    self._store.save_snapshot(chain, frozen.snapshot, lasting=len(frozen.tokens) in job.lasting)
            if last.columns:
                chain = layout.chain(job.ticket_id, last.tokens)
                self._store.save(chain, lambda wanted: layout.payloads(last, wanted), behind=behind)
        except Exception as error:  # whatever it was, it is a later miss
            log.warning("rekindle: a save failed: %s", error)
            job.done(failed=f"a save failed: {error}")
        else:
            job.done()
        return True
