"""Notices when the weights of a running engine are replaced. vLLM tells a connector nothing of that.

All that a user can ask of the workers passes through the engine core, on the scheduler's thread and between two
steps. So the scheduler knows of a change before it looks up another prompt.
"""

import time
import uuid
from collections.abc import Callable
from typing import Any

from rekindle_store import DeclinedError, fingerprint
from vllm.config import VllmConfig

from .model import checkpoint_digest
from .obstacles import DRAFTS_WITH_KV

# Any other call, such as one to a user's worker extension, may have changed the weights.
HARMLESS_CALLS = {
    *("check_health", "checkpoint_prepare", "checkpoint_restore", "compute_weight_checksums"),
    *("determine_available_memory", "flush_aux_output", "get_encoder_timing_stats", "get_model_inspection"),
    *("handle_ft_command", "has_incomplete_weight_update", "list_loras", "notify_kv_cache_ready"),
    *("release_late_interaction_query_cache", "save_sharded_state", "set_kv_cache_reclaimable"),
    *("synchronize_device", "update_max_model_len"),
}
_DISCARDED = "discarded"


class Weights:
    """What the workers hold. `changed` is called whenever that is something else."""

    def __init__(self, config: VllmConfig, digest: str, changed: Callable[[], None]) -> None:
        self.key = ""  # names the weights, and is empty for those that the engine started with
        self.unknown = ""  # why they have no name, if they have none
        self._config = config
        self._changed = changed
        self._path: str | None = None  # where vLLM reloads from, once that is not the model's own folder
        self._knows_path = True
        self._first = self._digest = digest  # of the checkpoint at the start, and of the latest
        self._lost = False  # no reload can make them known again

    def watch(self, core: Any) -> None:
        """Has the engine core's calls to the workers recorded."""
        call, sleep = core.collective_rpc, core.model_executor.sleep

        def call_and_record(method: Any, timeout: Any = None, args: Any = (), kwargs: Any = None) -> Any:
            if method == "reload_weights" and (source := _source(*(args or ()), **(kwargs or {}))) is not None:
                return self._reload(source, lambda: call(method, timeout, args, kwargs))
            if method == "reset_weights":
                self._discard()
            elif method not in HARMLESS_CALLS:
                self._lose(method if isinstance(method, str) else "a function")
            return call(method, timeout, args, kwargs)

        def sleep_and_record(level: int = 1) -> Any:
            if level > 1:
                self._discard()
            return sleep(level)

        core.collective_rpc, core.model_executor.sleep = call_and_record, sleep_and_record

    def _reload(self, path: str, call: Callable[[], Any]) -> Any:
        began = time.time()
        if path:  # if the reload fails, the workers may have taken this path over or not
            self._knows_path = False
        try:
            result = call()
        except Exception:
            self._mix("a reload of its weights failed; reload them again")
            raise
        if path:
            self._path, self._knows_path = path, True
        if not self._knows_path:
            self._mix("since a reload failed, it is not known which files it reads; reload them with a weights_path")
            return result
        try:
            digest = checkpoint_digest(self._config, self._config.model_config, began, self._path)
        except DeclinedError as error:
            self._mix(str(error))
            return result
        if digest != self._digest:
            # Only the first checkpoint is known to be whole. Another may leave some of the weights before it in place.
            self._set(digest, "" if digest == self._first else fingerprint(self.key, digest))
        return result

    def _discard(self) -> None:
        speculation = self._config.speculative_config
        if speculation is not None and speculation.method in DRAFTS_WITH_KV:
            self._first = ""  # a reload need not bring the draft's weights back
        self._set("", _DISCARDED, "its weights were discarded, and have not been reloaded")

    def _mix(self, reason: str) -> None:
        self._set("", uuid.uuid4().hex, reason)

    def _lose(self, method: str) -> None:
        self._mix(f"its workers ran {method[:64]}, which may have changed the weights; restart the engine")
        self._lost = True

    def _set(self, digest: str, key: str, unknown: str = "") -> None:
        if not self._lost:  # from then on vLLM's memory is its user's to reset, as on the bare engine
            self._digest, self.key, self.unknown = digest, key, unknown
            self._changed()


def _source(
    weights_iterator: object = None, weights_path: object = None, is_checkpoint_format: object = True, **_: object
) -> str | None:
    """Returns the path in the arguments of reload_weights, "" if there is none, or None if it loads no checkpoint."""
    return str(weights_path or "") if weights_iterator is None and is_checkpoint_format else None
