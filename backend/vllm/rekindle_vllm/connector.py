"""The class that vLLM loads: once in its scheduler, and once in each worker."""

import inspect
import os
import re
import uuid
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from rekindle_store import Announcement, DeclinedError, Store, Ticket
from vllm.config import KVTransferConfig, VllmConfig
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
from .calls import Answer, Calls
from .groups import Groups
from .model import Share, of_all_ranks
from .obstacles import own_obstacle
from .pages import open_pages
from .plan import Plan, Progress, Rank
from .prompts import Keys
from .scheduler import Planner
from .transfer import Transfer, with_weights
from .weights import Weights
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
        self._calls = Calls()
        self._errands: dict[str, Answer[None]] = {}  # by request, until the proxy has heard that they are done
        self._announcement: Announcement | None = None
        self._planner: Planner | None = None
        self._rank = Rank(declined="the worker has no KV cache")
        self._mover: Mover | None = None
        self._adapters = LoadedAdapters()

    @property
    def requires_kv_delivery(self) -> bool:
        """A lost save is only a later miss."""
        return False

    @classmethod
    def only_restores_canonical_kv(cls, kv_transfer_config: KVTransferConfig) -> bool:
        """A load brings whole blocks that vLLM wrote in the same layout, so attention may keep its fast paths."""
        return True

    def shutdown(self) -> None:
        """Stops this side's threads."""
        if self._mover:
            self._mover.close()
        self._calls.close()
        self._store.close()

    # The scheduler's side.

    def set_xfer_handshake_metadata_pp_aware(
        self, metadata: Mapping[tuple[int, int], KVConnectorHandshakeMetadata]
    ) -> None:
        """Learns every rank's fingerprint, and announces the engine."""
        if self._announcement:  # vLLM shakes hands again when it wakes up, and the pool is where it was
            return
        ranks = [rank for _, rank in sorted(metadata.items()) if isinstance(rank, Rank)]
        name = str(self._vllm_config.model_config.served_model_name)
        bare = Announcement("vllm", self._boot, name, findable=os.environ.get(boot.VARIABLE) == self._boot)
        try:
            self._announcement = self._begin_planning(ranks, bare)
        except Exception as error:
            self._announcement = replace(bare, declined=_reason(error))
        self._store.announce(self._announcement)

    def _begin_planning(self, ranks: list[Rank], bare: Announcement) -> Announcement:
        if declined := next((rank.declined for rank in ranks if rank.declined), ""):
            raise DeclinedError(declined)
        config, core = self._vllm_config, _calling_core()
        manager = core.scheduler.kv_cache_manager
        groups = Groups(manager, config.num_prefill_lookahead_tokens)
        fingerprints = [rank.fingerprint for rank in ranks]
        planner = Planner(self._store, self._calls, core.scheduler, groups, Keys(config), fingerprints)
        announcement = replace(
            bare,
            fingerprints=fingerprints,
            identity=of_all_ranks([rank.identity for rank in ranks]),
            capacity=groups.capacity(self._kv_cache_config.num_blocks),
            snapshots=bool(groups.state),
            shortest=2 * groups.block_tokens if groups.lookahead else groups.block_tokens + 1,
            ahead="close",
            recomputes=True,
        )

        def weights_changed() -> None:
            planner.replace_weights(None if weights.unknown else weights.key)
            now = [] if weights.unknown else [with_weights(rank, weights.key) for rank in fingerprints]
            identity = of_all_ranks([rank.identity for rank in ranks], weights.key)
            self._store.announce(replace(announcement, fingerprints=now, declined=weights.unknown, identity=identity))

        weights = Weights(config, ranks[0].checkpoint, weights_changed)
        weights.watch(core)
        manager.reset_prefix_cache = partial(planner.reset_memory, manager.reset_prefix_cache)
        self._planner = planner
        return announcement

    def on_new_request(self, request: Request) -> None:
        """Reads the request's ticket, and runs the errand that it carries."""
        params = request.kv_transfer_params if isinstance(request.kv_transfer_params, dict) else {}
        ticket = Ticket.parse(params.get("rekindle"))
        if ticket is None:
            if self._planner:  # the proxy does not know of this client, and so would not give way to it
                self._planner.batches.end()
            return
        if ticket.errand in ("probe", "rehearse", "forget"):
            if ticket.errand == "forget" and self._kv_cache_manager:
                pool = self._kv_cache_manager.block_pool
                pool.evict_blocks({block.block_id for block in pool.blocks if block.ref_cnt == 0})
            self._errands[request.request_id] = self._calls.ask(partial(self._store.report, ticket.id))
        elif self._planner:
            self._planner.admit(request, ticket, named_media=bool(params.get("rekindle_named_media")))

    def may_load_async(self, request: Request) -> bool:
        """Every load runs between steps, so it counts against vLLM's limits on those."""
        return self._planner is not None and self._planner.knows(request)

    def get_num_new_matched_tokens(self, request: Request, num_computed_tokens: int) -> tuple[int | None, bool]:
        """Offers the stored tokens that memory lacks, to be loaded between steps. None means "not yet"."""
        if (errand := self._errands.get(request.request_id)) and errand.is_due:
            return None, False  # the proxy takes the reply for the errand's end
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
        self._errands.pop(request.request_id, None)
        if self._planner:
            self._planner.finished(request, block_ids)
        return False, None

    def has_pending_block_frees(self) -> bool:
        """Makes a running request wait for a save's blocks, which beats being preempted."""
        return self._planner is not None and self._planner.will_free_blocks()

    def has_pending_push_work(self) -> bool:
        """Keeps vLLM stepping, since only a step brings word of a transfer. It sleeps only once this is false."""
        return self._planner is not None and self._planner.is_busy

    # A worker's side.

    def register_kv_caches(self, kv_caches: dict[str, torch.Tensor]) -> None:
        """Fingerprints this rank, or declines the model. It never stops vLLM from starting."""
        config = self._vllm_config
        try:
            if obstacle := own_obstacle(config):
                raise DeclinedError(obstacle)
            share = self._share = Share(config, self._kv_cache_config, kv_caches)
            fingerprint, identity = share.fingerprint(vllm_version()), share.identity(vllm_version())
            if config.lora_config:
                self._adapters.watch()
            pages = partial(open_pages, share.groups)
            writer, reporter = share.rank == share.writer, share.rank == 0
            self._mover = Mover(self._store, fingerprint, pages, writer=writer, reporter=reporter, fits=self._fits)
            self._rank = Rank(fingerprint, checkpoint=share.checkpoint, identity=identity)
        except Exception as error:
            self._rank = Rank(declined=_reason(error))

    def _fits(self, transfer: Transfer) -> bool:
        return transfer.adapter is None or self._adapters.holds(transfer.adapter)

    def get_handshake_metadata(self) -> Rank:
        """Tells the scheduler about this rank."""
        return self._rank

    def start_load_kv(self, forward_context: object, **kwargs: object) -> None:
        """Starts the step's loads, and the saves of what earlier steps computed."""
        if self._mover and isinstance(plan := self._connector_metadata, Plan):
            if plan.pressed:
                self._mover.abort_stalled_saves()
            self._mover.start(plan.loads, plan.saves, self._share.device)

    def get_transfer_results(self, finished_req_ids: set[str]) -> KVConnectorTransferResults:
        """Reports ended loads."""
        plan = self._connector_metadata
        loads = self._mover.ended_loads(idle=isinstance(plan, Plan) and plan.idle) if self._mover else {}
        failed = {request_id for request_id, whole in loads.items() if not whole}
        return KVConnectorTransferResults(finished_recving=set(loads), failed_recving=failed)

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


def _calling_core() -> Any:
    """Returns the engine core that is shaking hands. A connector is given no reference to it, or to its scheduler."""
    frame = inspect.currentframe()
    while frame:
        if hasattr(caller := frame.f_locals.get("self"), "model_executor"):
            return caller
        frame = frame.f_back
    raise DeclinedError("the connector cannot find vLLM's engine core, and so would not notice new weights")


def _reason(error: Exception) -> str:
    if isinstance(error, DeclinedError):
        return str(error)
    return f"the connector does not understand this set-up: {error!r}"


def _boot_id(engine_id: str) -> str:
    # vLLM draws a UUID at each start, which data-parallel engines share. A user's own id may never change.
    drawn = re.match(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", engine_id)
    return drawn.group() if drawn else str(uuid.uuid4())
