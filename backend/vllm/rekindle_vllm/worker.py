"""Runs one rank's transfers beside the model's steps."""

import logging
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor

import torch
from rekindle_store import Store

from .pages import Batch, Column, Pages, lines
from .transfer import Transfer

# With nothing to compute, vLLM spins on empty steps and starves the transfers of the
# interpreter lock. An empty step therefore waits this long for one to end.
_IDLE_WAIT = 0.005
# A store that has taken no bytes for this long has stalled. Its own upkeep holds a save up for 2 s at most.
_STALL = 3.0

log = logging.getLogger("rekindle")


class Mover:
    """The connector's worker side. Every transfer that it is given is reported as ended, once.

    A rank that is not a `writer` holds the same KV as one that is, and only loads. One rank is the `reporter`, which
    tells the proxy of a load before the request can be answered. A transfer that `fits` rejects is not made.
    """

    def __init__(
        self,
        store: Store,
        fingerprint: str,
        open_pages: Callable[[], Pages],
        *,
        writer: bool = True,
        reporter: bool = True,
        fits: Callable[[Transfer], bool] = lambda _: True,
    ) -> None:
        self._store = store
        self._fingerprint = fingerprint
        self._writer = writer
        self._reporter = reporter
        self._fits = fits
        # One thread each way, so that a load never queues behind a save.
        self._loader, self._load_pages = ThreadPoolExecutor(1, "rekindle-load"), open_pages()
        self._saver, self._save_pages = ThreadPoolExecutor(1, "rekindle-save"), open_pages()
        self._changed = threading.Condition()  # guards the next four
        self._loads: dict[str, bool] = {}
        self._saves: Counter[int] = Counter()
        self._in_flight = 0
        self._holding = 0  # saves that still have blocks
        self._last_sent: float | None = None  # when the running save last got on
        self._complaint = ""

    def start(self, loads: Mapping[str, Transfer], saves: Mapping[int, Transfer], device: torch.device) -> None:
        """Queues a step's transfers, to run after what the device has been given so far."""
        if not (loads or saves):
            return
        ready = torch.cuda.current_stream(device).record_event().synchronize if device.type == "cuda" else lambda: None
        with self._changed:
            self._in_flight += len(loads) + len(saves)
            self._holding += len(saves)
        for request_id, transfer in loads.items():
            if self._fits(transfer):
                self._loader.submit(self._load, request_id, transfer, ready, time.monotonic())
            else:
                self._end_load(request_id, whole=False)
        for number, transfer in saves.items():
            if self._writer and self._fits(transfer):
                self._saver.submit(self._save, number, transfer, ready)
            else:
                self._end_save(number)

    def abort_stalled_saves(self) -> None:
        """Gives the saves' blocks back if the store has stopped taking them."""
        last_sent = self._last_sent
        if self._holding and last_sent is not None and time.monotonic() - last_sent > _STALL:
            self._store.abort_saves()

    def ended_loads(self, *, idle: bool) -> dict[str, bool]:
        """Returns the loads that have ended since the last call, and whether each is whole."""
        with self._changed:
            if idle and self._in_flight:
                self._changed.wait_for(lambda: self._loads or self._saves, _IDLE_WAIT)
            loads, self._loads = self._loads, {}
        return loads

    def ended_saves(self) -> Counter[int]:
        """Returns the saves that have let go of their blocks since the last call."""
        with self._changed:
            saves, self._saves = self._saves, Counter()
        return saves

    def close(self) -> None:
        """Waits for the transfers that are running, and drops the rest."""
        self._loader.shutdown(cancel_futures=True)
        self._saver.shutdown(cancel_futures=True)

    def _load(self, request_id: str, transfer: Transfer, ready: Callable[[], None], queued: float) -> None:
        chain, whole = transfer.chain(self._fingerprint), True
        try:
            ready()
            for snapshot in transfer.snapshots:
                with self._store.load_snapshot(chain) as download:
                    for column in snapshot.columns:
                        self._load_pages.read(download, [column])
            if transfer.rows:
                with self._store.load_in_bulk(chain, transfer.first) as download:
                    self._load_pages.read(download, lines(transfer.rows, transfer.first))
            if self._reporter:
                restored = len(transfer.tokens) - transfer.first * transfer.block_tokens
                self._store.report(transfer.ticket_id, restored=restored, seconds=time.monotonic() - queued)
        except Exception as error:  # whatever it was, vLLM recomputes
            whole = False
            self._complain(transfer, "load", error)
        self._end_load(request_id, whole=whole)

    def _save(self, number: int, transfer: Transfer, ready: Callable[[], None]) -> None:
        released = False

        def release() -> None:
            nonlocal released
            if not released:
                released = True
                self._end_save(number)

        def rows(wanted: range) -> Iterator[Batch]:
            return self._batches(lines(transfer.rows, wanted.start, wanted.stop))

        try:
            ready()
            self._last_sent = time.monotonic()
            for snapshot in transfer.snapshots:
                chain, size = transfer.chain(self._fingerprint, snapshot.at), self._save_pages.size(snapshot.columns)
                pieces = self._pieces(snapshot.columns)
                self._store.stream_snapshot(chain, size, pieces, lasting=snapshot.lasting, behind=transfer.behind)
            if transfer.rows:
                chain = transfer.chain(self._fingerprint, len(transfer.rows[0].block_ids) * transfer.block_tokens)
                self._store.save_in_bulk(chain, rows, behind=transfer.behind, sent=release)
        except Exception as error:  # whatever it was, the blocks must go back
            release()
            self._complain(transfer, "save", error)
        self._last_sent = None
        release()

    def _batches(self, columns: list[Column]) -> Iterator[Batch]:
        for batch in self._save_pages.batches(columns):
            yield batch
            self._last_sent = time.monotonic()

    def _pieces(self, columns: list[Column]) -> Iterator[list[memoryview]]:
        for column in columns:
            for batch in self._batches([column]):
                yield [view for record in batch for view in record]

    def _end_load(self, request_id: str, *, whole: bool) -> None:
        with self._changed:
            self._loads[request_id] = whole
            self._in_flight -= 1
            self._changed.notify()

    def _end_save(self, number: int) -> None:
        with self._changed:
            self._saves[number] = 1
            self._holding -= 1
            self._in_flight -= 1
            self._changed.notify()

    def _complain(self, transfer: Transfer, what: str, error: Exception) -> None:
        complaint = f"a {what} failed: {error}"
        self._store.report(transfer.ticket_id, failed=complaint)
        if complaint != self._complaint:
            self._complaint = complaint
            log.warning("rekindle: %s", complaint)
