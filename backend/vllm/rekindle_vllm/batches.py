"""Keeps vLLM's steps short while it computes a prompt that no client waits for."""

import inspect
from typing import Any

from vllm.v1.core.sched.interface import SchedulerInterface


class SmallBatches:
    """Lowers the scheduler's budget for a step. vLLM has no such limit for one request, or for one that is alone."""

    def __init__(self) -> None:
        self._scheduler: Any = None
        self._usual = 0
        self._request_id = ""

    def begin(self, request_id: str, tokens: int) -> None:
        """Holds until that request ends. Call it from within the scheduler's add_request."""
        scheduler = _calling_scheduler()
        if scheduler is None or scheduler.running or not scheduler.scheduler_config.enable_chunked_prefill:
            return
        self.end(self._request_id)
        self._scheduler, self._usual, self._request_id = scheduler, scheduler.max_num_scheduled_tokens, request_id
        scheduler.max_num_scheduled_tokens = min(self._usual, tokens)

    def end(self, request_id: str | None = None) -> None:
        """Gives the usual budget back: at the end of the request, or with no id at once."""
        if self._scheduler is not None and request_id in (None, self._request_id):
            self._scheduler.max_num_scheduled_tokens, self._scheduler = self._usual, None


def _calling_scheduler() -> Any:
    """A connector is given no reference to its scheduler."""
    frame = inspect.currentframe()
    while frame and not isinstance(frame.f_locals.get("self"), SchedulerInterface):
        frame = frame.f_back
    return frame.f_locals["self"] if frame else None
