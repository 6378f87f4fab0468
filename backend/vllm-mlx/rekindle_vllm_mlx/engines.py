"""Subclasses of vllm-mlx's two engines, which turn its own prompt caches off and attach the plugin's."""

import contextvars
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any, ClassVar

from mlx_lm.models.cache import make_prompt_cache
from rekindle_mlx.chat import Chat, Messages
from rekindle_mlx.layout import PromptCache
from rekindle_mlx.model import Model, Weights
from rekindle_mlx.request_state import FirstToken
from vllm_mlx.api.tool_calling import convert_tools_for_template
from vllm_mlx.engine.batched import BatchedEngine
from vllm_mlx.engine.simple import SimpleEngine
from vllm_mlx.memory_cache import MemoryCacheConfig
from vllm_mlx.scheduler import Scheduler, SchedulerConfig

from .plugin import EngineCache, Plugin
from .request import current_request

_KINDS_OF_ENTRY = 3  # a model with snapshots needs one each for the system prompt, the last message and the reply


class _Stored:
    """What both engines get. It comes before the engine among the bases."""

    plugin: ClassVar[Plugin]
    _memory: EngineCache | None = None

    def prepare_for_start(self: Any) -> None:
        """Loads the model."""
        self._weights = Weights(self._model_path)
        super().prepare_for_start()  # type: ignore[misc]

    async def stop(self: Any) -> None:
        """Unloads the model."""
        await super().stop()  # type: ignore[misc]
        if self._memory is not None:
            self.plugin.detach(self._memory)
            self._memory = None

    def chat(self: Any, messages: Messages, *args: Any, **options: Any) -> Any:
        """Notes the messages, which the prompt cache would not see."""
        self._note_chat(messages, options)
        return super().chat(messages, *args, **options)  # type: ignore[misc]

    def stream_chat(self: Any, messages: Messages, *args: Any, **options: Any) -> Any:
        """Notes the messages, which the prompt cache would not see."""
        self._note_chat(messages, options)
        return super().stream_chat(messages, *args, **options)  # type: ignore[misc]

    def get_stats(self: Any) -> dict[str, Any]:
        """Adds the prompt cache's counts, for /v1/status and /metrics."""
        return super().get_stats() | self._counts()  # type: ignore[misc]

    def get_cache_stats(self: Any) -> dict[str, Any]:
        """Adds the prompt cache's counts, for /v1/cache/stats."""
        return (super().get_cache_stats() or {}) | self._counts()  # type: ignore[misc]

    def clear_runtime_caches(self: Any) -> Any:
        """Serves DELETE /v1/cache."""
        self._forget()
        return super().clear_runtime_caches()  # type: ignore[misc]

    def clear_prefix_cache(self) -> None:
        """Serves DELETE /v1/cache/prefix."""
        self._forget()

    def _forget(self) -> None:
        if self._memory is not None:
            self._memory.soon(self._memory.trim_to, n_sequences=0)

    def _counts(self) -> dict[str, Any]:
        return {} if self._memory is None else {"memory_aware_cache": self._memory.stats()}

    def _generation_worker(self: Any) -> ThreadPoolExecutor:
        """Has the worker run each task in its caller's context, where the request is."""
        worker = super()._generation_worker()  # type: ignore[misc]
        if "submit" not in vars(worker):
            submit = worker.submit
            worker.submit = lambda task, /, *args, **named: submit(contextvars.copy_context().run, task, *args, **named)
        return worker

    def _attach(self: Any, network: Any, empty: PromptCache, *, can_batch: bool) -> EngineCache:
        model = Model(self._model_name, network, can_batch=can_batch)
        model.has_draft = getattr(self, "_specprefill_enabled", False)
        self._memory = self.plugin.attach(model, self._weights, empty, self._generation_worker())
        return self._memory

    def _decline(self: Any, reason: str) -> None:
        self.plugin.announce(Model(self._model_name, declined=reason))

    def _note_chat(self: Any, messages: Messages, options: dict[str, Any]) -> None:
        settings = {name: options.get(name) for name in ("chat_template_kwargs", "enable_thinking")}

        def render(messages: Messages, tools: Any) -> list[int]:
            return self._tokens_of(messages, convert_tools_for_template(tools) if tools else None, settings)

        current_request().chat = Chat(messages, options.get("tools"), render)


class StoredSimpleEngine(_Stored, SimpleEngine):
    """The default engine, which serves one request at a time through generate_step."""

    # While this is false, the engine uses neither its system-prompt cache nor its trie.
    _supports_system_kv_cache = property(lambda _: False, lambda *_: None)

    def prepare_for_start(self) -> None:
        """Loads the model. A multimodal one gets its text model later."""
        super().prepare_for_start()
        if not self._is_mllm:
            self._attach_alone(self._model.model)

    async def start(self) -> None:
        """Loads the model, and the text model of a multimodal one if vllm-mlx can make that."""
        await super().start()
        if self._memory is None:
            self._decline("it is multimodal, and vllm-mlx serves even its text through mlx-vlm")

    def _initialize_text_model(self) -> None:
        super()._initialize_text_model()
        if self._text_model is not None:
            self._attach_alone(self._text_model)

    def _attach_alone(self, network: Any) -> None:
        memory = self._attach(network, make_prompt_cache(network), can_batch=False)
        memory.max_size = self._system_kv_capacity * (_KINDS_OF_ENTRY if memory.model.has_snapshots else 1)
        if self._prefix_trie_cache_enabled:
            memory.max_size += self._prefix_trie_cache_size
        # Whole conversations can be far larger than the system prompts that the server would hold.
        memory.max_bytes = MemoryCacheConfig(self._prefix_trie_cache_memory_mb).compute_memory_limit()

    def _tokens_of(self, messages: Messages, tools: Any, settings: dict[str, Any]) -> list[int]:
        tokenizer = self.tokenizer
        if self._is_mllm:  # the engine renders for its text model within a longer method
            options = {"enable_thinking": settings["enable_thinking"] is not False, "tools": tools}
            options |= settings["chat_template_kwargs"] or {}
            text = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True, **options)
        else:
            text = self._apply_chat_template(messages, tools, **settings)
        has_start = tokenizer.bos_token is not None and text.startswith(tokenizer.bos_token)
        return tokenizer.encode(text, add_special_tokens=not has_start)


class StoredBatchedEngine(_Stored, BatchedEngine):
    """The engine of --continuous-batching, whose scheduler drives a BatchGenerator."""

    async def _start_mllm(self) -> None:
        self._decline("it is multimodal; for Qwen3.5 or Gemma 4, remove --continuous-batching")
        await super()._start_mllm()

    async def _start_llm(self) -> None:
        await self._run_on_generation_worker(self._attach_batched)
        await super()._start_llm()

    async def _clear_runtime_caches_on_owner(self) -> Any:
        self._forget()
        return await super()._clear_runtime_caches_on_owner()

    async def _clear_prefix_cache_on_owner(self) -> None:
        self._forget()
        await super()._clear_prefix_cache_on_owner()

    def _attach_batched(self) -> None:
        config = self._scheduler_config or SchedulerConfig()
        empty = make_prompt_cache(self._model)
        if config.max_kv_size > 0:
            empty = Scheduler._bound_cache_layers(empty, config.max_kv_size)
        memory = self._attach(self._model, empty, can_batch=True)
        if config.enable_prefix_cache:
            limits = MemoryCacheConfig(config.cache_memory_mb, config.cache_memory_percent)
            memory.max_size = limits.max_entries if config.use_memory_aware_cache else config.prefix_cache_size
            memory.max_bytes = limits.compute_memory_limit()

    def _compute_prefix_boundary(self, *_: Any, **__: Any) -> int:
        return 0  # it tokenizes the prompt twice more, for a cache that is off

    def _tokens_of(self, messages: Messages, tools: Any, settings: dict[str, Any]) -> list[int]:
        return self.tokenizer.encode(self._apply_chat_template(messages, tools, **settings))


class StoredScheduler(Scheduler):
    """Leaves caching to StoredBatchGenerator."""

    def __init__(self, model: Any, tokenizer: Any, config: SchedulerConfig | None = None) -> None:
        super().__init__(model, tokenizer, replace(config or SchedulerConfig(), enable_prefix_cache=False))

    def add_request(self, request: Any) -> None:
        """Ties the prompt's tokens to the HTTP request."""
        super().add_request(request)
        FirstToken.mark(request.prompt_token_ids, current_request().new_state())
