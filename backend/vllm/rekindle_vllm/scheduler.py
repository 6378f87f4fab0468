"""Decides what to load and save. It runs on vLLM's scheduler thread."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

from rekindle_store import Chain, Place, Store, StoreError, Ticket, files_identity
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.outputs import KVConnectorOutput
from vllm.v1.request import Request, RequestStatus

from .adapters import Adapter
from .batches import SmallBatches
from .groups import BlockIds, Groups
from .pins import Pins
from .places import Places
from .plan import Plan, Snapshot, Transfer
from .prompts import Keys, needs_prompt_logits, stand_in_start

# After a failed load vLLM asks again, and the store has by then dropped the damaged
# piece. So the second attempt claims the sound prefix, and vLLM's own count is true.
_LOAD_ATTEMPTS = 2

Offers = Mapping[str, Sequence[tuple[int, int, int]]]  # vLLM's boundary_state_offloads


@dataclass(eq=False)
class _Stay:
    """One request's progress."""

    request: Request
    ticket: Ticket
    prompt: list[int] = field(repr=False)  # as the store knows it
    places: Places
    adapter: Adapter | None = None
    begun: bool = False
    stored: int | None = None  # tokens that the store offers; None until it is asked
    have: int = 0  # tokens found in memory at the last lookup
    attempts: int = 0
    loading: int = 0  # tokens on their way in
    since: float = 0  # when the load, and later the prefill, began
    running: bool = False
    prefilled: int = 0
    prefill_seconds: float = 0
    saves: int = 0  # that the workers have
    dropped: bool = False
    finished: bool = False


class Planner:
    """The connector's scheduler side."""

    def __init__(
        self, store: Store, manager: KVCacheManager, groups: Groups, keys: Keys, ranks: Sequence[str]
    ) -> None:
        self._store = store
        self._manager = manager
        self._groups = groups
        self._keys = keys
        self._fingerprints = list(dict.fromkeys(ranks))  # ranks with the same KV have the same one
        self.pins = Pins(manager.block_pool, len(ranks))
        self.batches = SmallBatches()
        self._stays: dict[str, _Stay] = {}
        self._prefilling: dict[str, _Stay] = {}
        self._taken: dict[_Stay, list[Snapshot]] = {}  # pinned, and not yet handed to the workers
        self._short_of_blocks = False
        self._adapters: dict[int, Adapter] = {}
        self._awaiting_adapter: dict[str, int] = {}  # the poll whose answer each request waits for
        self._polls = 0
        self._plan = Plan()

    def admit(self, request: Request, ticket: Ticket, *, named_media: bool = False) -> None:
        """Takes note of a new request."""
        prompt = self._keys.prompt(request, named_media=named_media)
        if prompt is None:
            return
        shared = stand_in_start(request, prompt) if ticket.ahead else len(prompt)
        stay = self._stays[request.request_id] = _Stay(request, ticket, prompt, Places(request, shared))
        # vLLM may refuse to cut an image in two, and would then wait for ever for a larger budget.
        if ticket.ahead and not request.mm_features:
            self.batches.begin(request.request_id, max(self._groups.whole(ticket.ahead), self._groups.block_tokens))
        if request.lora_request and not self._find_adapter(stay):
            self._polls += 1  # the workers may have loaded it since the last step
            self._plan.poll = self._awaiting_adapter[request.request_id] = self._polls

    def knows(self, request: Request) -> bool:
        """Whether the store may have something for this request."""
        return request.request_id in self._stays

    def offer(self, request: Request, have: int) -> int | None:
        """Returns how many tokens past `have` the store can give, or None to be asked again. vLLM may ask often."""
        stay = self._stays.get(request.request_id)
        if stay is None:
            return 0
        if request.request_id in self._awaiting_adapter:
            return None
        if stay.running:  # it was preempted
            stay.places.stop_after(have)
            return 0
        stay.have = have
        if stay.stored is None:
            stay.stored = self._match(stay) if stay.attempts < _LOAD_ATTEMPTS else 0
            if self._groups.state and not stay.ticket.no_store:
                prompt = self._chain(stay, len(stay.prompt))
                stay.places.choose(self._store, self._groups, prompt, have=have, stored=stay.stored)
            if self._groups.state and stay.ticket.ahead:
                stay.places.keep_for_next_turn(self._groups)
        stay.places.stop_after(max(have, stay.stored))
        return max(0, stay.stored - have)

    def allocated(self, request: Request, tables: BlockIds, external: int) -> None:
        """Plans the load of `external` tokens into the blocks that vLLM has set aside."""
        stay = self._stays.get(request.request_id)
        if stay is None or not external:
            return
        stay.attempts += 1
        stay.loading, stay.since, stay.stored = external, time.monotonic(), None
        end, groups = stay.have + external, self._groups
        load = self._plan.loads[request.request_id] = self._transfer(stay, end)
        load.rows, load.first = groups.row_columns(tables, end), stay.have // groups.block_tokens
        if groups.state:
            load.snapshots = [Snapshot(end, groups.state_to_load(tables, end, stay.have))]

    def plan(self, scheduled: Mapping[str, int], offers: Offers) -> Plan:
        """Hands over the step's transfers, pins the snapshots that it computes, and times prefills."""
        for stay in [stay for stay in self._prefilling.values() if stay.request.num_output_tokens]:
            self._end_prefill(stay)
        hurry = self._taken and (self._short_of_blocks or self.pins.are_in_the_way)
        for stay in [stay for stay in self._taken if hurry or stay.request.status != RequestStatus.RUNNING]:
            self._save(stay, self._transfer(stay, self._taken[stay][-1].at))
        self._short_of_blocks = False
        for request_id, tokens in scheduled.items():
            if (active := self._stays.get(request_id)) is None:
                continue
            if not active.running:
                active.running, active.since = True, time.monotonic()
                active.prefilled = active.request.num_prompt_tokens - active.request.num_computed_tokens
                self._prefilling[request_id] = active
            start = active.request.num_computed_tokens
            for place in active.places.take_due(start, start + tokens):
                self._take_snapshot(active, place, offers)
        plan, self._plan = self._plan, Plan()
        plan.idle = not scheduled
        return plan

    def will_free_blocks(self) -> bool:
        """Answers vLLM, which has run out of blocks."""
        self._short_of_blocks = True
        return self.pins.count > 0

    def transferred(self, output: KVConnectorOutput) -> None:
        """Hears what the workers have done."""
        for request_id in output.finished_recving or ():
            if stay := self._stays.get(request_id):
                if request_id not in output.failed_recving:
                    self._store.report(stay.ticket.id, restored=stay.loading, seconds=time.monotonic() - stay.since)
                stay.loading = 0
        if progress := output.kv_connector_worker_meta:
            for number, ranks in progress.saved.items():
                self.pins.saved(number, ranks)
            self._adapters.update({adapter.id: adapter for adapter in progress.adapters})
            for request_id in [each for each, poll in self._awaiting_adapter.items() if poll <= progress.poll]:
                del self._awaiting_adapter[request_id]
                if not self._find_adapter(self._stays[request_id]):
                    self._leave_unkeyed(self._stays.pop(request_id).request)

    def finished(self, request: Request, tables: BlockIds) -> None:
        """Plans the save of an ended or cancelled request."""
        stay = self._stays.pop(request.request_id, None)
        if stay is None:
            return
        stay.finished = True
        if stay.ticket.ahead:
            self._end_ahead(stay)
        self._awaiting_adapter.pop(request.request_id, None)
        if request.request_id in self._prefilling:
            self._end_prefill(stay)
        if request.status == RequestStatus.FINISHED_ERROR:
            for snapshot in self._taken.pop(stay, ()):
                self.pins.unpin(snapshot.columns)
        # Until a request runs, its computed count includes blocks that were only claimed.
        elif stay.running and not stay.ticket.no_store:
            self._save_all(stay, tables)
        self._leave_if_done(stay)

    def _end_ahead(self, stay: _Stay) -> None:
        request = stay.request
        self.batches.end(request.request_id)
        if stay.running:
            start = request.num_prompt_tokens - stay.prefilled
            end = self._groups.whole(min(request.num_computed_tokens, stand_in_start(request, stay.prompt)))
            self._store.progress(stay.ticket.id, start, max(start, end))

    def _find_adapter(self, stay: _Stay) -> bool:
        request = stay.request
        adapter = self._adapters.get(request.lora_request.lora_int_id)
        if adapter is None or not adapter.serves(request.lora_request):
            return False
        stay.adapter = adapter
        _resalt(request, str(adapter.generation))
        return True

    def _leave_unkeyed(self, request: Request) -> None:
        """Lets a request whose weights are not known share vLLM's memory only with those in the same position."""
        if adapter := self._adapters.get(request.lora_request.lora_int_id):
            _resalt(request, f"{adapter.files}:{files_identity(adapter.folder)}")

    def _match(self, stay: _Stay) -> int:
        groups = self._groups
        # vLLM must compute the last token itself, to have logits.
        limit = groups.whole(len(stay.prompt) - max(1, groups.lookahead)) + groups.lookahead
        begin, stay.begun = not stay.begun, True
        try:
            stored = self._store.match(
                self._chain(stay, 0 if needs_prompt_logits(stay.request) else limit),
                have=stay.have,
                begin=begin,
                ranks=self._fingerprints[1:],
                blocks=bool(groups.rows),
                snapshot=bool(groups.state),
                lookahead=groups.lookahead,
            )
        except StoreError:
            return 0
        return groups.whole(stored)

    def _take_snapshot(self, stay: _Stay, place: Place, offers: Offers) -> None:
        request = stay.request
        tables, offered = self._manager.get_block_ids(request.request_id), offers.get(request.request_id, ())
        columns = self._groups.state_to_save(tables, place.at, request.num_computed_tokens, offered)
        if columns is None:
            return
        if self.pins.pin(columns):
            self._taken.setdefault(stay, []).append(Snapshot(place.at, columns, place.lasting))
        else:
            stay.dropped = True

    def _save_all(self, stay: _Stay, tables: BlockIds) -> None:
        groups, request = self._groups, stay.request
        computed = min(request.num_computed_tokens - request.num_in_flight_tokens, request.num_tokens - 1)
        # A snapshot needs its rows. The workers end the step that a cancel has left in flight before they save.
        computed = max([computed, *(snapshot.at for snapshot in self._taken.get(stay, ()))])
        if groups.state:  # rows are of no use past the last snapshot
            computed = min(computed, groups.rows_needed(len(stay.prompt)))
        tokens = groups.whole(computed) if groups.rows else 0
        rows = groups.row_columns(tables, tokens) if tokens else []
        behind = self.pins.are_behind
        if rows and not self.pins.pin(rows):
            rows, stay.dropped = [], True
        if rows or stay in self._taken:
            save = self._transfer(stay, max([tokens, *(snapshot.at for snapshot in self._taken.get(stay, ()))]))
            save.rows, save.behind = rows, behind
            self._save(stay, save)

    def _save(self, stay: _Stay, save: Transfer) -> None:
        save.snapshots = self._taken.pop(stay, [])
        stay.saves += 1
        self._plan.saves[self.pins.start_save(save, partial(self._saved, stay))] = save

    def _saved(self, stay: _Stay) -> None:
        stay.saves -= 1
        self._leave_if_done(stay)

    def _leave_if_done(self, stay: _Stay) -> None:
        if stay.begun and stay.finished and not stay.saves:
            self._store.done(
                stay.ticket.id, prefilled=stay.prefilled, seconds=stay.prefill_seconds, dropped=stay.dropped
            )

    def _chain(self, stay: _Stay, tokens: int) -> Chain:
        variant = stay.adapter.digest if stay.adapter else ""
        return Chain(stay.ticket.id, self._fingerprints[0], self._groups.block_tokens, stay.prompt[:tokens], variant)

    def _transfer(self, stay: _Stay, tokens: int) -> Transfer:
        known = stay.prompt[:tokens] + stay.request.all_token_ids[len(stay.prompt) : tokens]
        return Transfer(stay.ticket.id, self._groups.block_tokens, known, adapter=stay.adapter)

    def _end_prefill(self, stay: _Stay) -> None:
        del self._prefilling[stay.request.request_id]
        if stay.request.num_output_tokens:
            stay.prefill_seconds = time.monotonic() - stay.since


def _resalt(request: Request, weights: str) -> None:
    # vLLM keys its memory by an adapter's name and path, so replaced weights would get the old ones' KV.
    request.cache_salt = f"{request.cache_salt or ''}:{weights}"
    request.block_hashes.clear()
    request.update_block_hashes()
