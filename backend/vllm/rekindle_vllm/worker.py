"""Runs one rank's transfers beside the model's steps."""

import logging
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import torch
from rekindle_store import Chain, Store
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorTransferResults

from .adapters import LoadedAdapters
from .pages import Batch, Column, Pages, lines
from .plan import Plan, Transfer

# With nothing to compute, vLLM spins on empty steps and starves the transfers of the
# interpreter lock. An empty step therefore waits this long for one to end.
_IDLE_WAIT = 0.005

log = logging.getLogger("rekindle")


class Mover:
    """The connector's worker side. Every transfer that it is given is reported as ended, once.

    A rank that is not a `writer` holds the same KV as one that is, and only loads.
    """

    def __init__(
        self, store: Store, fingerprint: str, open_pages: Callable[[], Pages], adapters: LoadedAdapters, *, writer: bool
    ) -> None:
        self._store = store
        self._fingerprint = fingerprint
        self._adapters = adapters
        self._writer = writer
        # One thread each way, so that a load never queues behind a save.
        self._loader, self._load_pages = ThreadPoolExecutor(1, "rekindle-load"), open_pages()
        self._saver, self._save_pages = ThreadPoolExecutor(1, "rekindle-save"), open_pages()
        self._changed = threading.Condition()  # guards the next three
        self._loads = KVConnectorTransferResults()
        self._saves: Counter[int] = Counter()
        self._in_flight = 0
        self._complaint = ""

    def start(self, plan: Plan, device: torch.device) -> None:
        """Queues a step's transfers, to run after what the device has been given so far."""
        if not (plan.loads or plan.saves):
            return
        ready = torch.cuda.current_stream(device).record_event().synchronize if device.type == "cuda" else lambda: None
        with self._changed:
            self._in_flight += len(plan.loads) + len(plan.saves)
        for request_id, transfer in plan.loads.items():
            if self._fits(transfer):
                self._loader.submit(self._load, request_id, transfer, ready)
            else:
                self._end_load(request_id, failed=True)
        for number, transfer in plan.saves.items():
            if self._writer and self._fits(transfer):
                self._saver.submit(self._save, number, transfer, ready)
            else:
                self._end_save(number)

    def ended_loads(self, *, idle: bool) -> KVConnectorTransferResults:
        """Returns the loads that have ended since the last call."""
        with self._changed:
            if idle and self._in_flight:
                self._changed.wait_for(lambda: self._loads.finished_recving or self._saves, _IDLE_WAIT)
            loads, self._loads = self._loads, KVConnectorTransferResults()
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

    def _fits(self, transfer: Transfer) -> bool:
        return transfer.adapter is None or self._adapters.holds(transfer.adapter)

    def _load(self, request_id: str, transfer: Transfer, ready: Callable[[], None]) -> None:
        chain, failed = self._chain(transfer, len(transfer.tokens)), False
        try:
            ready()
            for snapshot in transfer.snapshots:
                with self._store.load_snapshot(chain) as download:
                    for column in snapshot.columns:
                        self._load_pages.read(download, [column])
            if transfer.rows:
                with self._store.load_in_bulk(chain, transfer.first) as download:
                    self._load_pages.read(download, lines(transfer.rows, transfer.first))
        except Exception as error:  # whatever it was, vLLM recomputes
            failed = True
            self._complain(transfer, "load", error)
        self._end_load(request_id, failed=failed)

    def _save(self, number: int, transfer: Transfer, ready: Callable[[], None]) -> None:
        released = False

        def release() -> None:
            nonlocal released
            if not released:
                released = True
                self._end_save(number)

        def rows(wanted: range) -> Iterator[Batch]:
            return self._save_pages.batches(lines(transfer.rows, wanted.start, wanted.stop))

        try:
            ready()
            for snapshot in transfer.snapshots:
                chain, size = self._chain(transfer, snapshot.at), self._save_pages.size(snapshot.columns)
                pieces = self._pieces(snapshot.columns)
                self._store.stream_snapshot(chain, size, pieces, lasting=snapshot.lasting, behind=transfer.behind)
            if transfer.rows:
                chain = self._chain(transfer, len(transfer.rows[0].block_ids) * transfer.block_tokens)
                self._store.save_in_bulk(chain, rows, behind=transfer.behind, sent=release)
        except Exception as error:  # whatever it was, the blocks must go back
            self._complain(transfer, "save", error)
        release()

    def _pieces(self, columns: list[Column]) -> Iterator[list[memoryview]]:
        for column in columns:
            for batch in self._save_pages.batches([column]):
                yield [view for record in batch for view in record]

    def _end_load(self, request_id: str, *, failed: bool) -> None:
        with self._changed:
            self._loads.finished_recving.add(request_id)
            if failed:
                self._loads.failed_recving.add(request_id)
            self._in_flight -= 1
            self._changed.notify()

    def _end_save(self, number: int) -> None:
        with self._changed:
            self._saves[number] = 1
            self._in_flight -= 1
            self._changed.notify()

    def _chain(self, transfer: Transfer, tokens: int) -> Chain:
        variant = transfer.adapter.digest if transfer.adapter else ""
        return Chain(transfer.ticket_id, self._fingerprint, transfer.block_tokens, transfer.tokens[:tokens], variant)

    def _complain(self, transfer: Transfer, what: str, error: Exception) -> None:
        complaint = f"a {what} failed: {error}"
        self._store.report(transfer.ticket_id, failed=complaint)
        if complaint != self._complaint:
            self._complaint = complaint
            log.warning("rekindle: %s", complaint)
