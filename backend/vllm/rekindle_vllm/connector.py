"""The class that vLLM loads: once in its scheduler, and once in each worker."""

import os
import re
import uuid
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from rekindle_store import Announcement, DeclinedError, Store, Ticket
from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorHandshakeMetadata,
    KVConnectorRole,
    KVConnectorTransferResults,
    SupportsHMA,
)
from vllm.v1.core.kv_cache_manager import KVCacheBlocks
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.metrics.cache_hit_source import CacheHitSource
from vllm.v1.outputs import KVConnectorOutput
from vllm.v1.request import Request

from . import boot, vllm_version
from .adapters import LoadedAdapters
from .groups import Groups
from .model import Share
from .obstacles import own_obstacle
from .pages import open_pages
from .plan import Plan, Progress, Rank
from .prompts import Keys
from .scheduler import Planner
from .worker import Mover


class RekindleConnector(KVConnectorBase_V1, SupportsHMA):
    """Keeps prefixes in a rekindle store. A side that has declined the model has no planner, or no mover."""

    _cache_hit_source = CacheHitSource.DISK

    def __init__(self, vllm_config: VllmConfig, role: KVConnectorRole, kv_cache_config: KVCacheConfig) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        # The scheduler reads these after it has built us. vLLM's default policy fails the request, and
        # only for a role that loads does it keep a freed block from a load while a step may still write it.
        self._kv_transfer_config.kv_load_failure_policy = "recompute"
        if role == KVConnectorRole.SCHEDULER:
            self._kv_transfer_config.kv_role = "kv_both"
        self._boot = _boot_id(self._kv_transfer_config.engine_id or "")
        self._store = Store(self._boot)
        self._planner: Planner | None = None
        self._rank = Rank(declined="the worker has no KV cache")
        self._mover: Mover | None = None
        self._adapters = LoadedAdapters()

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

    def set_xfer_handshake_metadata_pp_aware(
        self, metadata: Mapping[tuple[int, int], KVConnectorHandshakeMetadata]
    ) -> None:
        """Learns every rank's fingerprint, and announces the engine."""
        config, manager = self._vllm_config, self._kv_cache_manager
        ranks = [rank for _, rank in sorted(metadata.items()) if isinstance(rank, Rank)]
        name, findable = str(config.model_config.served_model_name), os.environ.get(boot.VARIABLE) == self._boot
        announce = partial(Announcement, "vllm", self._boot, name, findable=findable)
        try:
            if declined := next((rank.declined for rank in ranks if rank.declined), ""):
                raise DeclinedError(declined)
            groups = Groups(manager, config.num_prefill_lookahead_tokens)
            fingerprints = [rank.fingerprint for rank in ranks]
            self._planner = Planner(self._store, manager, groups, Keys(config), fingerprints)
            capacity = groups.capacity(self._kv_cache_config.num_blocks)
            shortest = 2 * groups.block_tokens if groups.lookahead else groups.block_tokens + 1
            announcement = announce(
                fingerprints, capacity=capacity, snapshots=bool(groups.state), shortest=shortest, ahead="close"
            )
        except Exception as error:
            announcement = announce(declined=_reason(error))
        self._store.announce(announcement)

    def on_new_request(self, request: Request) -> None:
        """Reads the request's ticket, and runs the errand that it carries."""
        params = request.kv_transfer_params
        ticket = Ticket.parse(params.get("rekindle")) if isinstance(params, dict) else None
        if ticket is None:
            if self._planner:  # the proxy does not know of this client, and so would not give way to it
                self._planner.batches.end()
            return
        if ticket.errand in ("probe", "rehearse", "forget"):
            if ticket.errand == "forget":
                pool = self._kv_cache_manager.block_pool
                pool.evict_blocks({block.block_id for block in pool.blocks if block.ref_cnt == 0})
            self._store.report(ticket.id)
        elif self._planner:
            self._planner.admit(request, ticket, named_media=bool(params.get("rekindle_named_media")))

    def may_load_async(self, request: Request) -> bool:
        """Every load runs between steps, so it counts against vLLM's limits on those."""
        return self._planner is not None and self._planner.knows(request)

    def get_num_new_matched_tokens(self, request: Request, num_computed_tokens: int) -> tuple[int | None, bool]:
        """Offers the stored tokens that memory lacks, to be loaded between steps."""
        tokens = self._planner.offer(request, num_computed_tokens) if self._planner else 0
        return tokens, bool(tokens)

    def update_state_after_alloc(self, request: Request, blocks: KVCacheBlocks, num_external_tokens: int) -> None:
        """Plans the load that vLLM has accepted."""
        if self._planner and num_external_tokens:
            self._planner.allocated(request, blocks.get_block_ids(), num_external_tokens)

    def build_connector_meta(self, scheduler_output: SchedulerOutput) -> Plan:
        """Sends the step's transfers to the workers."""
        if self._planner is None:
            return Plan()
        blocks = scheduler_output.kv_connector_block_state
        offers = blocks.boundary_state_offloads if blocks else {}
        return self._planner.plan(scheduler_output.num_scheduled_tokens, offers)

    def update_connector_output(self, connector_output: KVConnectorOutput) -> None:
        """Hears of ended transfers."""
        if self._planner:
            self._planner.transferred(connector_output)

    def request_finished_all_groups(
        self, request: Request, block_ids: tuple[list[int], ...]
    ) -> tuple[bool, dict[str, Any] | None]:
        """Pins the blocks to save. vLLM may free the others at once."""
        if self._planner:
            self._planner.finished(request, block_ids)
        return False, None

    def has_pending_block_frees(self) -> bool:
        """Makes a running request wait for a save's blocks, which beats being preempted."""
        return self._planner is not None and self._planner.will_free_blocks()

    def has_pending_push_work(self) -> bool:
        """Keeps vLLM stepping, since only a step brings word of a save."""
        return self._planner is not None and self._planner.pins.are_saving

    # A worker's side.

    def register_kv_caches(self, kv_caches: dict[str, torch.Tensor]) -> None:
        """Fingerprints this rank, or declines the model. It never stops vLLM from starting."""
        config = self._vllm_config
        try:
            if obstacle := own_obstacle(config):
                raise DeclinedError(obstacle)
            share = self._share = Share(config, self._kv_cache_config, kv_caches)
            fingerprint = share.fingerprint(vllm_version())
            if config.lora_config:
                self._adapters.watch()
            pages = partial(open_pages, share.groups)
            self._mover = Mover(self._store, fingerprint, pages, self._adapters, writer=share.rank == share.writer)
            self._rank = Rank(fingerprint)
        except Exception as error:
            self._rank = Rank(declined=_reason(error))

    def get_handshake_metadata(self) -> Rank:
        """Tells the scheduler about this rank."""
        return self._rank

    def start_load_kv(self, forward_context: object, **kwargs: object) -> None:
        """Starts the step's loads, and the saves of what earlier steps computed."""
        if self._mover and isinstance(plan := self._connector_metadata, Plan):
            self._mover.start(plan, self._share.device)

    def get_transfer_results(self, finished_req_ids: set[str]) -> KVConnectorTransferResults:
        """Reports ended loads."""
        plan = self._connector_metadata
        if self._mover is None:
            return KVConnectorTransferResults()
        return self._mover.ended_loads(idle=isinstance(plan, Plan) and plan.idle)

    def build_connector_worker_meta(self) -> Progress | None:
        """Reports ended saves. The first rank, which has the scheduler's files, also reports its adapters."""
        if self._mover is None:
            return None
        plan, progress = self._connector_metadata, Progress(self._mover.ended_saves())
        if self._share.rank == 0:
            progress.adapters = self._adapters.take_unreported()
            progress.poll = plan.poll if isinstance(plan, Plan) else 0
        return progress if progress.saved or progress.adapters or progress.poll else None

    def wait_for_layer_load(self, layer_name: str) -> None:
        """A request runs only after its whole load."""

    def save_kv_layer(self, layer_name: str, kv_layer: torch.Tensor, attn_metadata: object, **kwargs: object) -> None:
        """Saves take whole blocks, after their step."""

    def wait_for_save(self) -> None:
        """No step waits for a save."""


def _reason(error: Exception) -> str:
    if isinstance(error, DeclinedError):
        return str(error)
    return f"the connector does not understand this set-up: {error!r}"


def _boot_id(engine_id: str) -> str:
    # vLLM draws a UUID at each start, which data-parallel engines share. A user's own id may never change.
    drawn = re.match(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", engine_id)
    return drawn.group() if drawn else str(uuid.uuid4())
