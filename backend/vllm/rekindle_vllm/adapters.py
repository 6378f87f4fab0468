"""Tells LoRA adapters apart by the weights that the workers hold.

A name or a path does not say that: the files can change after they were loaded, and
vLLM reloads them when it likes. So each worker hashes an adapter as it loads it.
"""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from rekindle_store import DeclinedError, files_identity, fingerprint, weights_digest
from vllm.lora.request import LoRARequest


@dataclass(frozen=True)
class Adapter:
    """The weights behind one of vLLM's adapter ids."""

    id: int
    path: str  # as requests give it
    folder: Path
    files: str  # their identity when they were loaded
    digest: str  # "" if it is not known
    # It changes with the digest and never comes back, so KV that a change overtook is not found again.
    generation: int = 0

    def serves(self, request: LoRARequest) -> bool:
        """Whether the request runs with these weights, even if vLLM reads the files again."""
        return bool(self.digest) and request.lora_path == self.path and files_identity(self.folder) == self.files


class LoadedAdapters:
    """One worker's record of what it has loaded. For the thread that runs the model."""

    def __init__(self) -> None:
        self._adapters: dict[int, Adapter] = {}
        self._unreported: dict[int, Adapter] = {}
        self._generation = 0

    def watch(self) -> None:
        """Has every later load recorded. vLLM has no hook for that."""
        from vllm.lora.utils import get_adapter_absolute_path
        from vllm.lora.worker_manager import WorkerLoRAManager

        load = WorkerLoRAManager._load_adapter

        def load_and_record(manager: Any, request: LoRARequest) -> Any:
            folder = Path(get_adapter_absolute_path(request.lora_path))
            files = files_identity(folder)
            loaded = load(manager, request)
            config = manager.lora_config
            self.record(request, folder, files, [config.lora_dtype, config.target_modules, request.is_3d_lora_weight])
            return loaded

        WorkerLoRAManager._load_adapter = load_and_record  # type: ignore[method-assign, assignment]

    def record(self, request: LoRARequest, folder: Path, files: str, settings: object) -> None:
        """Notes a load from `folder`, whose identity was `files` before it."""
        before = self._adapters.get(request.lora_int_id)
        if before and before.files == files and before.serves(request):
            return
        try:
            digest = fingerprint(weights_digest(folder), settings)
        except DeclinedError:
            digest = ""
        if files_identity(folder) != files:
            digest = ""
        adapter = Adapter(request.lora_int_id, request.lora_path, folder, files, digest)
        if before and before.digest == digest:
            adapter = replace(adapter, generation=before.generation)
        else:
            self._generation += 1
            adapter = replace(adapter, generation=self._generation)
        self._adapters[adapter.id] = self._unreported[adapter.id] = adapter

    def holds(self, adapter: Adapter) -> bool:
        """Whether this worker has had these weights, and no others, since the scheduler heard of them."""
        own = self._adapters.get(adapter.id)
        return own is not None and (own.digest, own.generation) == (adapter.digest, adapter.generation)

    def take_unreported(self) -> list[Adapter]:
        """Returns the loads since the last call."""
        unreported, self._unreported = self._unreported, {}
        return list(unreported.values())
