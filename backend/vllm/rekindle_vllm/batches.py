"""Keeps vLLM's steps short while it computes a prompt that no client waits for."""

from vllm.v1.core.sched.scheduler import Scheduler


class SmallBatches:
    """Lowers the scheduler's budget for a step. vLLM has no such limit for one request, or for one that is alone."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._usual = 0
        self._request_id: str | None = None

    def begin(self, request_id: str, tokens: int) -> None:
        """Holds until that request ends."""
        scheduler = self._scheduler
        if scheduler.running or not scheduler.scheduler_config.enable_chunked_prefill:
            return
        self.end()
        self._usual, self._request_id = scheduler.max_num_scheduled_tokens, request_id
        scheduler.max_num_scheduled_tokens = min(self._usual, tokens)

    def end(self, request_id: str | None = None) -> None:
        """Gives the usual budget back: at the end of the request, or with no id at once."""
        if self._request_id is not None and request_id in (None, self._request_id):
            self._scheduler.max_num_scheduled_tokens, self._request_id = self._usual, None
