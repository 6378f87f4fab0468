"""The store, and a prompt cache for each model that the server has loaded."""

import asyncio
import uuid
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from contextlib import suppress
from copy import deepcopy
from functools import partial
from typing import Any

import mlx.core as mx
from rekindle_mlx.layout import PromptCache
from rekindle_mlx.model import Model, Weights
from rekindle_mlx.prompt_cache import StoredPromptCache
from rekindle_mlx.request_state import RequestState
from rekindle_mlx.saver import Saver
from rekindle_store import Announcement, Store, Ticket, digest_trait, fingerprint
from vllm_mlx.memory_cache import CacheStats

_STATE_FORMAT = 1


class EngineCache(StoredPromptCache):
    """One engine's prompt cache, with the counts that the server's status and metrics show."""

    def __init__(self, plugin: "Plugin", model: Model, worker: Executor) -> None:
        super().__init__(plugin.store, plugin.saver, max_size=0)
        self.model = model
        self.worker = worker  # the generation thread
        self._plugin = plugin
        self._stats = CacheStats()

    def fetch(self, request: RequestState, tokens: list[int]) -> PromptCache | None:
        """Counts the hit or miss."""
        self._plugin.announce(self.model)
        cache = super().fetch(request, tokens)
        self._stats.hits += cache is not None
        self._stats.misses += cache is None
        self._stats.tokens_saved += request.cached_tokens
        return cache

    def soon(self, task: Callable[..., None], *args: Any, **named: Any) -> None:
        """Runs a task on the generation thread, after the running one. Any thread may call it."""
        with suppress(RuntimeError):  # the engine has stopped
            self.worker.submit(task, *args, **named)

    def stats(self) -> dict[str, Any]:
        """The counts, as vllm-mlx reports those of its own cache."""
        self._stats.entry_count, self._stats.current_memory_bytes = len(self), self.nbytes
        self._stats.max_memory_bytes = self.max_bytes if self.max_bytes < 1 << 62 else 0
        return self._stats.to_dict()


class Plugin:
    """What the engines of one server share."""

    def __init__(self, versions: Sequence[str], disk_bits: int) -> None:
        self._engine = Announcement("vllm-mlx", str(uuid.uuid4()))
        self.store = Store(self._engine.boot)
        self.saver = Saver(self.store)
        self.caches: dict[int, EngineCache] = {}  # by the id of the model's network, which cannot be hashed
        self._versions = versions
        self._disk_bits = disk_bits
        self._announced: Announcement | None = None

    def attach(self, model: Model, weights: Weights, empty: PromptCache, worker: Executor) -> EngineCache:
        """Gives a model a prompt cache, for caches like `empty`. Call it on the worker."""
        with model.declining():
            model.new_cache = partial(deepcopy, deepcopy(empty))
            mx.eval(model.network(mx.array([[0, 0]]), cache=empty))
            windows = [_windows(layer) for layer in empty]  # --max-kv-size sets them, and no file says so
            digest = fingerprint(_STATE_FORMAT, self._versions, weights.digest, windows)
            model.learn_layout(empty, digest, self._disk_bits)
            # vllm-mlx patches the models that it loads, so their source does not say it all.
            traits = {
                "state format": str(_STATE_FORMAT),
                "vllm-mlx": self._versions[0],
                "windows": digest_trait(windows),
            }
            model.learn_identity(weights, traits, empty)
        cache = self.caches[id(model.network)] = EngineCache(self, model, worker)
        self.announce(model)
        return cache

    def detach(self, cache: EngineCache) -> None:
        """Lets go of a model that the server has unloaded."""
        del self.caches[id(cache.model.network)]

    def announce(self, model: Model) -> None:
        """Tells the proxy which model serves. Of several, that is the one that was last loaded or asked."""
        announcement = model.announced(self._engine)
        if announcement != self._announced:
            self._announced = announcement
            self.store.announce(announcement)

    def started(self) -> None:
        """Tells the proxy that the plugin is there, even if no model is loaded yet."""
        if not self._announced:
            self.announce(Model())

    async def run_errand(self, ticket: Ticket, tokens: list[int]) -> None:
        """Does what the proxy asks, on each generation thread that it concerns."""
        for cache in list(self.caches.values()):
            if ticket.errand == "forget" or cache.model.announced(self._engine) == self._announced:
                await asyncio.wrap_future(cache.worker.submit(cache.run_errand, ticket, tokens))
        await asyncio.to_thread(self.store.report, ticket.id)  # with no model loaded, nobody else has

    def close(self) -> None:
        """Ends the queued saves."""
        self.saver.close()
        self.store.close()


def _windows(layer: Any) -> object:
    return [_windows(each) for each in layer.caches] if hasattr(layer, "caches") else getattr(layer, "max_size", None)
