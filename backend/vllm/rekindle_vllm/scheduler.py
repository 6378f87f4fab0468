"""Decides what to load and save. It runs on vLLM's scheduler thread."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from rekindle_store import Chain, Store, StoreError, Ticket
from vllm.v1.core.block_pool import BlockPool
from vllm.v1.outputs import KVConnectorOutput
from vllm.v1.request import Request, RequestStatus

from .plan import Plan, Transfer

# After a failed load vLLM asks again, and the store has by then dropped the damaged
# block. So the second attempt claims the sound prefix, and vLLM's own count is true.
_LOAD_ATTEMPTS = 2
# Finished requests keep their blocks until those are saved. Past these shares of the
# pool, saves keep only prefixes seen twice, and then are dropped.
_BEHIND_SHARE = 0.125
_DROP_SHARE = 0.5


@dataclass
class _Stay:
    """One request's progress."""

    request: Request
    ticket: Ticket
    begun: bool = False
    stored: int | None = None  # tokens that the store offers; None until it is asked
    have: int = 0  # tokens found in memory at the last lookup
    attempts: int = 0
    loading: int = 0  # tokens on their way in
    since: float = 0  # when the load, and later the prefill, began
    running: bool = False
    prefilled: int = 0
    prefill_seconds: float = 0
    held: int = 0  # blocks kept for the save


class Planner:
    """The connector's scheduler side."""

    def __init__(self, store: Store, block_tokens: int, fingerprints: Sequence[str]) -> None:
        self._store = store
        self._block_tokens = block_tokens
        self._fingerprints = fingerprints  # one a rank; none if the model is declined
        self._stays: dict[str, _Stay] = {}
        self._prefilling: dict[str, _Stay] = {}
        self._held = 0
        self._plan = Plan()

    @property
    def holds_blocks(self) -> bool:
        """Whether saves in flight will soon give blocks back."""
        return self._held > 0

    def admit(self, request: Request, pool: BlockPool) -> None:
        """Takes note of a new request, or runs the errand that it carries."""
        params = request.kv_transfer_params
        ticket = Ticket.parse(params.get("rekindle")) if isinstance(params, dict) else None
        if ticket is None:
            return
        if ticket.errand in ("probe", "rehearse", "forget"):
            if ticket.errand == "forget":
                pool.evict_blocks({block.block_id for block in pool.blocks if block.ref_cnt == 0})
            self._store.report(ticket.id)
        elif self._fingerprints and _depends_on_tokens_alone(request):
            self._stays[request.request_id] = _Stay(request, ticket)

    def knows(self, request: Request) -> bool:
        """Whether the store may have something for this request."""
        return request.request_id in self._stays

    def offer(self, request: Request, have: int) -> int:
        """Returns how many tokens past `have` the store can give. vLLM may ask many times."""
        stay = self._stays.get(request.request_id)
        if stay is None or stay.running or stay.attempts == _LOAD_ATTEMPTS:
            return 0
        # vLLM must compute the last token itself, to have logits.
        limit = 0 if _needs_prompt_logits(request) else self._whole(request.num_prompt_tokens - 1)
        if stay.stored is None:
            chain = Chain(stay.ticket.id, self._fingerprints[0], self._block_tokens, request.all_token_ids[:limit])
            begin, stay.begun = not stay.begun, True
            try:
                stay.stored = self._whole(
                    self._store.match(chain, have=have, begin=begin, ranks=self._fingerprints[1:])
                )
            except StoreError:
                stay.stored = 0
        stay.have = have
        return max(0, min(stay.stored, limit) - have)

    def allocated(self, request: Request, block_ids: list[int], external: int) -> None:
        """Plans the load of `external` tokens into the blocks that vLLM has set aside."""
        stay = self._stays.get(request.request_id)
        if stay is None or not external:
            return
        stay.attempts += 1
        stay.loading, stay.since, stay.stored = external, time.monotonic(), None
        self._plan.loads.append(self._transfer(stay, block_ids, stay.have + external))
        self._plan.loads[-1].first = stay.have // self._block_tokens

    def plan(self, scheduled: Mapping[str, int]) -> Plan:
        """Hands over the step's transfers, and times prefills."""
        for stay in [stay for stay in self._prefilling.values() if stay.request.num_output_tokens]:
            self._end_prefill(stay)
        for request_id in scheduled:
            starting = self._stays.get(request_id)
            if starting is not None and not starting.running:
                starting.running, starting.since = True, time.monotonic()
                starting.prefilled = starting.request.num_prompt_tokens - starting.request.num_computed_tokens
                self._prefilling[request_id] = starting
        plan, self._plan = self._plan, Plan()
        plan.idle = not scheduled
        return plan

    def transferred(self, output: KVConnectorOutput) -> None:
        """Reports the transfers that every rank has ended."""
        for request_id in output.finished_recving or ():
            if stay := self._stays.get(request_id):
                if request_id not in output.failed_recving:
                    self._store.report(stay.ticket.id, restored=stay.loading, seconds=time.monotonic() - stay.since)
                stay.loading = 0
        for request_id in output.finished_sending or ():
            if stay := self._stays.get(request_id):
                self._held -= stay.held
                self._leave(stay)

    def finished(self, request: Request, block_ids: list[int], pool_blocks: int) -> bool:
        """Plans the save of an ended or cancelled request. True means that its blocks must be kept."""
        stay = self._stays.get(request.request_id)
        if stay is None:
            return False
        if request.request_id in self._prefilling:
            self._end_prefill(stay)
        # Until a request runs, its computed count includes blocks that were only claimed.
        sound = stay.running and request.status != RequestStatus.FINISHED_ERROR
        computed = min(request.num_computed_tokens - request.num_in_flight_tokens, request.num_tokens - 1)
        tokens = min(self._whole(computed), len(block_ids) * self._block_tokens)
        if not sound or stay.ticket.no_store or tokens <= 0:
            self._leave(stay)
            return False
        if self._held > _DROP_SHARE * pool_blocks:
            self._leave(stay, dropped=True)
            return False
        self._plan.saves.append(self._transfer(stay, block_ids, tokens))
        self._plan.saves[-1].behind = self._held > _BEHIND_SHARE * pool_blocks
        stay.held = len(block_ids)
        self._held += stay.held
        return True

    def _transfer(self, stay: _Stay, block_ids: list[int], tokens: int) -> Transfer:
        request = stay.request
        return Transfer(
            request.request_id,
            stay.ticket.id,
            request.all_token_ids[:tokens],
            block_ids[: tokens // self._block_tokens],
        )

    def _end_prefill(self, stay: _Stay) -> None:
        del self._prefilling[stay.request.request_id]
        if stay.request.num_output_tokens:
            stay.prefill_seconds = time.monotonic() - stay.since

    def _leave(self, stay: _Stay, *, dropped: bool = False) -> None:
        del self._stays[stay.request.request_id]
        if stay.begun:
            self._store.done(stay.ticket.id, prefilled=stay.prefilled, seconds=stay.prefill_seconds, dropped=dropped)

    def _whole(self, tokens: int) -> int:
        return tokens - tokens % self._block_tokens


def _depends_on_tokens_alone(request: Request) -> bool:
    return not (
        request.lora_request is not None
        or request.mm_features
        or request.prompt_embeds is not None
        or request.pooling_params is not None
        or request.resumable
    )


def _needs_prompt_logits(request: Request) -> bool:
    params = request.sampling_params
    return params is None or bool(
        params.skip_reading_prefix_cache
        or params.prompt_logprobs is not None
        or getattr(params, "prompt_logprob_token_ids", None) is not None
    )
