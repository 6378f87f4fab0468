"""The class that vLLM loads: once in its scheduler, and once in each worker."""

import re
import uuid
from collections.abc import Mapping
from typing import Any

import torch
from rekindle_store import Announcement, DeclinedError, Store
from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorHandshakeMetadata,
    KVConnectorRole,
    KVConnectorTransferResults,
    SupportsHMA,
)
from vllm.v1.core.block_pool import BlockPool
from vllm.v1.core.kv_cache_manager import KVCacheBlocks
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.metrics.cache_hit_source import CacheHitSource
from vllm.v1.outputs import KVConnectorOutput
from vllm.v1.request import Request

from . import vllm_version
from .model import attention_spec, rank_fingerprint
from .pages import open_pages
from .plan import Plan, Rank
from .scheduler import Planner
from .worker import Mover


class RekindleConnector(KVConnectorBase_V1, SupportsHMA):
    """Keeps prefixes in a rekindle store. It claims SupportsHMA so that hybrid models start, and declines them."""

    _cache_hit_source = CacheHitSource.DISK

    def __init__(self, vllm_config: VllmConfig, role: KVConnectorRole, kv_cache_config: KVCacheConfig) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        # vLLM's default fails the request. The scheduler reads this after it has built us.
        self._kv_transfer_config.kv_load_failure_policy = "recompute"
        self._boot = _boot_id(self._kv_transfer_config.engine_id or "")
        self._store = Store(self._boot)
        self._planner = Planner(self._store, 1, ())  # declines everything until the workers have spoken
        self._rank = Rank(declined="the worker has no KV cache")
        self._mover: Mover | None = None

    @property
    def requires_kv_delivery(self) -> bool:
        """A lost save is only a later miss."""
        return False

    def shutdown(self) -> None:
        """Stops this side's threads."""
        if self._mover:
            self._mover.close()
        self._store.close()

    # The scheduler's side.

    def bind_gpu_block_pool(self, gpu_block_pool: BlockPool) -> None:
        """Keeps the pool, to empty it on request."""
        self._pool = gpu_block_pool

    def set_xfer_handshake_metadata_pp_aware(
        self, metadata: Mapping[tuple[int, int], KVConnectorHandshakeMetadata]
    ) -> None:
        """Learns every rank's fingerprint, and announces the engine."""
        ranks = [rank for _, rank in sorted(metadata.items()) if isinstance(rank, Rank)]
        declined = next((rank.declined for rank in ranks if rank.declined), "")
        fingerprints = [] if declined else [rank.fingerprint for rank in ranks]
        capacity = 0
        if fingerprints:
            block_tokens = ranks[0].block_tokens
            self._planner = Planner(self._store, block_tokens, fingerprints)
            capacity = block_tokens * self._kv_cache_config.num_blocks
        name = str(self._vllm_config.model_config.served_model_name)
        self._store.announce(Announcement("vllm", self._boot, name, fingerprints, declined, capacity=capacity))

    def on_new_request(self, request: Request) -> None:
        """Reads the request's ticket."""
        self._planner.admit(request, self._pool)

    def may_load_async(self, request: Request) -> bool:
        """Every load runs between steps, so it counts against vLLM's limits on those."""
        return self._planner.knows(request)

    def get_num_new_matched_tokens(self, request: Request, num_computed_tokens: int) -> tuple[int, bool]:
        """Offers the stored tokens that memory lacks, to be loaded between steps."""
        tokens = self._planner.offer(request, num_computed_tokens)
        return tokens, tokens > 0

    def update_state_after_alloc(self, request: Request, blocks: KVCacheBlocks, num_external_tokens: int) -> None:
        """Plans the load that vLLM has accepted."""
        if num_external_tokens:
            self._planner.allocated(request, blocks.get_block_ids()[0], num_external_tokens)

    def build_connector_meta(self, scheduler_output: SchedulerOutput) -> Plan:
        """Sends the step's transfers to the workers."""
        return self._planner.plan(scheduler_output.num_scheduled_tokens)

    def update_connector_output(self, connector_output: KVConnectorOutput) -> None:
        """Hears of ended transfers."""
        self._planner.transferred(connector_output)

    def request_finished_all_groups(
        self, request: Request, block_ids: tuple[list[int], ...]
    ) -> tuple[bool, dict[str, Any] | None]:
        """Keeps an ended request's blocks until they are saved."""
        return self._planner.finished(request, block_ids[0] if block_ids else [], self._pool.num_gpu_blocks), None

    def has_pending_block_frees(self) -> bool:
        """Makes a running request wait for a save's blocks, which beats being preempted."""
        return self._planner.holds_blocks

    # A worker's side.

    def register_kv_caches(self, kv_caches: dict[str, torch.Tensor]) -> None:
        """Fingerprints this rank, or declines the model. It never stops vLLM from starting."""
        kv_config = self._kv_cache_config
        try:
            version = vllm_version()
            spec = attention_spec(self._vllm_config, kv_config)
            # Layers that share another's cache name the same tensor.
            layers = dict({tensor.data_ptr(): (name, tensor) for name, tensor in sorted(kv_caches.items())}.values())
            self._device = next(iter(layers.values())).device
            fingerprint = rank_fingerprint(self._vllm_config, spec, layers, version)
            self._mover = Mover(
                self._store,
                fingerprint,
                spec.block_size,
                lambda: open_pages(layers.values(), kv_config.num_blocks, spec.page_size_bytes),
            )
            self._rank = Rank(fingerprint, spec.block_size)
        except DeclinedError as error:
            self._rank = Rank(declined=str(error))
        except Exception as error:
            self._rank = Rank(declined=f"the connector does not understand this set-up: {error!r}")

    def get_handshake_metadata(self) -> Rank:
        """Tells the scheduler about this rank."""
        return self._rank

    def start_load_kv(self, forward_context: object, **kwargs: object) -> None:
        """Starts the step's loads, and the saves of requests that ended in earlier steps."""
        if self._mover and isinstance(plan := self._connector_metadata, Plan):
            self._mover.start(plan, self._device)

    def get_transfer_results(self, finished_req_ids: set[str]) -> KVConnectorTransferResults:
        """Reports ended transfers."""
        plan = self._connector_metadata
        if self._mover is None:
            return KVConnectorTransferResults()
        return self._mover.results(idle=isinstance(plan, Plan) and plan.idle)

    def wait_for_layer_load(self, layer_name: str) -> None:
        """A request runs only after its whole load."""

    def save_kv_layer(self, layer_name: str, kv_layer: torch.Tensor, attn_metadata: object, **kwargs: object) -> None:
        """Saves take whole blocks, after the request."""

    def wait_for_save(self) -> None:
        """No step waits for a save."""


def _boot_id(engine_id: str) -> str:
    # vLLM draws a UUID at each start, which data-parallel engines share. A user's own id may never change.
    drawn = re.match(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", engine_id)
    return drawn.group() if drawn else str(uuid.uuid4())
