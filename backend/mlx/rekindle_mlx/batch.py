"""mlx-lm's batch, for the requests whose KV is kept."""

from typing import Any

from mlx_lm.generate import BatchGenerator

from .prompt_cache import REPLY, StoredPromptCache
from .request_state import RequestState


class StoredBatch(BatchGenerator):
    """Finishes each request that leaves the batch. A subclass enters each into `states`, by its uid."""

    def __init__(self, memory: StoredPromptCache, model: Any, **options: Any) -> None:
        self.memory = memory
        self.states: dict[int, RequestState] = {}
        super().__init__(model, **options)

    def next(self) -> tuple[list[Any], list[Any]]:
        """Runs one step."""
        prefilled, generated = super().next()
        self.after_step(prefilled, generated)
        for response in generated:
            if state := self.states.get(response.uid):
                state.lifecycle.note_token()
                if response.finish_reason:
                    self._finish(response.uid)
        return prefilled, generated

    def after_step(self, prefilled: list[Any], generated: list[Any]) -> None:
        """Is where a subclass keeps the caches of a step, if its server does not."""

    def remove(self, uids: list[int], return_prompt_caches: bool = False) -> Any:
        """Keeps what cancelled requests have computed, so that a retry goes on from there."""
        for uid, (stage, _) in self._find_uids(uids).items():
            if uid in self.states:
                if stage > 0:  # it has left the queue
                    self.keep(uid, REPLY)
                self._finish(uid)
        return super().remove(uids, return_prompt_caches)

    def close(self) -> None:
        """Ends the requests that an error or a shutdown has cut short."""
        for uid in list(self.states):
            self._finish(uid)
        super().close()

    def keep(self, uid: int, kind: str) -> None:
        """Keeps a request's cache as it is now."""
        cache, tokens = self.extract_cache([uid])[uid]
        self.memory.keep(self.states[uid], tokens, cache, kind)

    def _finish(self, uid: int) -> None:
        # After this step, whose tokens should not wait for it.
        self.memory.soon(self.memory.finish, self.states.pop(uid))
