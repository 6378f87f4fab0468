"""Sends KV to the store, off the generation thread."""

import logging
import threading
import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from rekindle_store import Store

from .layout import Frozen, Layout

# Waiting saves may keep this much memory alive that the engine has let go of.
_BUFFER_BYTES = 256 << 20
# With this many requests waiting to be saved, only prefixes seen twice are, and only their lasting snapshots.
_BEHIND_REQUESTS = 8

log = logging.getLogger("rekindle")


@dataclass(eq=False)
class Job:
    """One save: a snapshot from within a prefill, or all that a request has at its end."""

    ticket_id: str
    layout: Layout
    frozen: Frozen
    # It is dead, or None, once the engine has let go of the arrays, which the job then keeps alive.
    owner: "weakref.ref[Any] | None"
    done: Callable[..., None]  # gets `dropped` or `failed` unless all went well
    lasting: bool = False  # its snapshot must not be thinned out
    is_last: bool = True  # of its request

    def buffered(self) -> int:
        """The bytes that only this job holds."""
        return 0 if self.owner and self.owner() is not None else self.frozen.nbytes


class Saver:
    """A queue of saves, and the thread that works through it.

    The order matters: a request's snapshots go before its blocks, so that eviction takes them first.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        self._changed = threading.Condition()  # guards the next two
        self._waiting: deque[Job] = deque()
        self._closed = False
        self._thread = threading.Thread(target=self._run, name="rekindle-save", daemon=True)
        self._thread.start()

    def add(self, job: Job) -> None:
        """Queues a save, and drops those that take the queue past its bound. One stays, however large it is.

        The first to go are the snapshots that would be thinned out anyway, and among equals the oldest.
        """
        dropped = []
        with self._changed:
            self._waiting.append(job)
            held = {each: size for each in self._waiting if (size := each.buffered())}
            excess = sum(held.values()) - _BUFFER_BYTES
            for old in sorted(held, key=lambda each: (each.is_last, each.lasting))[:-1]:
                if excess > 0:
                    excess -= held[old]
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
            job = self._waiting.popleft()
            behind = sum(each.is_last for each in self._waiting) >= _BEHIND_REQUESTS
        layout, frozen = job.layout, job.frozen
        chain = layout.chain(job.ticket_id, frozen.tokens)
        skips_snapshot = behind and not job.lasting
        try:
            if frozen.snapshot and not skips_snapshot:
                self._store.save_snapshot(chain, frozen.snapshot, lasting=job.lasting)
            if frozen.columns:
                self._store.save(chain, lambda wanted: layout.payloads(frozen, wanted), behind=behind)
        except Exception as error:  # whatever it was, it is a later miss
            log.warning("rekindle: a save failed: %s", error)
            job.done(failed=f"a save failed: {error}")
        else:
            job.done(dropped=bool(frozen.snapshot) and skips_snapshot)
        return True
