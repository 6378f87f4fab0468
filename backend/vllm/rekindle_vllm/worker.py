"""Runs one rank's transfers beside the model's steps."""

import logging
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import torch
from rekindle_store import Chain, Store
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorTransferResults

from .pages import Pages
from .plan import Plan, Transfer

# With nothing to compute, vLLM spins on empty steps and starves the transfers of the
# interpreter lock. An empty step therefore waits this long for one to end.
_IDLE_WAIT = 0.005

log = logging.getLogger("rekindle")


class Mover:
    """The connector's worker side. Every transfer that it starts is reported as ended, once."""

    def __init__(self, store: Store, fingerprint: str, block_tokens: int, open_pages: Callable[[], Pages]) -> None:
        self._store = store
        self._fingerprint = fingerprint
        self._block_tokens = block_tokens
        # One thread each way, so that a load never queues behind a save.
        self._loader, self._load_pages = ThreadPoolExecutor(1, "rekindle-load"), open_pages()
        self._saver, self._save_pages = ThreadPoolExecutor(1, "rekindle-save"), open_pages()
        self._changed = threading.Condition()  # guards the next two
        self._results = KVConnectorTransferResults()
        self._in_flight = 0
        self._complaint = ""

    def start(self, plan: Plan, device: torch.device) -> None:
        """Queues a step's transfers, to run after what the device has been given so far."""
        if not (plan.loads or plan.saves):
            return
        ready = torch.cuda.current_stream(device).record_event().synchronize if device.type == "cuda" else lambda: None
        with self._changed:
            self._in_flight += len(plan.loads) + len(plan.saves)
        for transfer in plan.loads:
            self._loader.submit(self._load, transfer, ready)
        for transfer in plan.saves:
            self._saver.submit(self._save, transfer, ready)

    def results(self, *, idle: bool) -> KVConnectorTransferResults:
        """Returns the transfers that have ended since the last call."""
        with self._changed:
            if idle and self._in_flight:
                self._changed.wait_for(
                    lambda: self._results.finished_recving or self._results.finished_sending, _IDLE_WAIT
                )
            results, self._results = self._results, KVConnectorTransferResults()
        return results

    def close(self) -> None:
        """Waits for the transfers that are running, and drops the rest."""
        self._loader.shutdown(cancel_futures=True)
        self._saver.shutdown(cancel_futures=True)

    def _load(self, transfer: Transfer, ready: Callable[[], None]) -> None:
        loaded = 0
        try:
            ready()
            loaded = self._load_pages.load(self._store, self._chain(transfer), transfer.first, transfer.block_ids)
        except Exception as error:  # whatever it was, vLLM recomputes
            self._complain(transfer, "load", error)
        with self._changed:
            if transfer.first * self._block_tokens + loaded != len(transfer.tokens):
                self._results.failed_recving.add(transfer.request_id)
            self._ended(self._results.finished_recving, transfer)

    def _save(self, transfer: Transfer, ready: Callable[[], None]) -> None:
        released = False

        def release() -> None:
            nonlocal released
            if not released:
                released = True
                with self._changed:
                    self._ended(self._results.finished_sending, transfer)

        try:
            ready()
            self._store.save(
                self._chain(transfer),
                lambda wanted: self._save_pages.payloads(transfer.block_ids[wanted.start : wanted.stop]),
                behind=transfer.behind,
                sent=release,
            )
        except Exception as error:  # whatever it was, the blocks must go back
            self._complain(transfer, "save", error)
        release()

    def _ended(self, ids: set[str], transfer: Transfer) -> None:
        ids.add(transfer.request_id)
        self._in_flight -= 1
        self._changed.notify()

    def _chain(self, transfer: Transfer) -> Chain:
        return Chain(transfer.ticket_id, self._fingerprint, self._block_tokens, transfer.tokens)

    def _complain(self, transfer: Transfer, what: str, error: Exception) -> None:
        complaint = f"a {what} failed: {error}"
        self._store.report(transfer.ticket_id, failed=complaint)
        if complaint != self._complaint:
            self._complaint = complaint
            log.warning("rekindle: %s", complaint)
