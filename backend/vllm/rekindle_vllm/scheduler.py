"""Decides what to load and save. It runs on vLLM's scheduler thread, and leaves the proxy to `Calls`."""

import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from rekindle_store import Lifecycle, Place, Store, Ticket, files_identity
from vllm.v1.core.sched.interface import PauseState
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.outputs import KVConnectorOutput
from vllm.v1.request import Request, RequestStatus

from .adapters import Adapter
from .batches import SmallBatches
from .calls import Answer, Calls
from .groups import BlockIds, Groups
from .pins import Pins
from .places import Places
from .plan import Plan, Progress
from .prompts import Keys, needs_prompt_logits, stand_in_start
from .transfer import Snapshot, Transfer, with_weights

# After a failed load the store has dropped the damaged piece. So a second
# attempt claims the sound prefix, and vLLM's own count of cached tokens is true.
_LOAD_ATTEMPTS = 2

Offers = Mapping[str, Sequence[tuple[int, int, int]]]  # vLLM's boundary_state_offloads


@dataclass(eq=False)
class RequestState:
    """One request's progress."""

    request: Request
    ticket: Ticket
    prompt: list[int] = field(repr=False)  # as the store knows it
    places: Places
    adapter: Adapter | None = None
    lifecycle: Lifecycle = field(default_factory=Lifecycle)
    answer: Answer[tuple[int, list[Place]]] | None = None  # to the lookup that is under way
    stored: int | None = None  # tokens that the store offers; None until it has answered
    have: int = 0  # tokens found in memory at the last lookup
    attempts: int = 0
    running: bool = False


class Planner:
    """The connector's scheduler side."""

    def __init__(
        self, store: Store, calls: Calls, scheduler: Scheduler, groups: Groups, keys: Keys, ranks: Sequence[str]
    ) -> None:
        self._store = store
        self._calls = calls
        self._scheduler = scheduler
        self._manager = scheduler.kv_cache_manager
        self._groups = groups
        self._keys = keys
        self._fingerprints = list(dict.fromkeys(ranks))  # ranks with the same KV have the same one
        self._weights: str | None = ""  # their key, or None while they are not known
        # vLLM computes the last token itself, to have logits. Where it aligns its chunks, it wants the last two.
        self._tail = 2 if getattr(scheduler, "prefill_chunk_alignment", 1) > 1 else 1
        self.pins = Pins(self._manager.block_pool, len(ranks))
        self.batches = SmallBatches(scheduler)
        self._states: dict[str, RequestState] = {}
        self._prefilling: dict[str, RequestState] = {}
        self._taken: dict[RequestState, list[Snapshot]] = {}  # pinned, and not yet handed to the workers
        self._loading: set[str] = set()
        self._admissible: set[str] = set()  # requests that vLLM has had an answer for in this step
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
        state = RequestState(request, ticket, prompt, _places(request, ticket, prompt))
        self._states[request.request_id] = state
        # vLLM may refuse to cut an image in two, and would then wait for ever for a larger budget.
        if ticket.ahead and not request.mm_features:
            tokens = max(self._groups.whole(ticket.ahead), self._groups.block_tokens)
            self.batches.begin(request.request_id, tokens + self._tail - 1)
        if request.lora_request and not self._find_adapter(state):
            self._polls += 1  # the workers may have loaded it since the last step
            self._plan.poll = self._awaiting_adapter[request.request_id] = self._polls

    def knows(self, request: Request) -> bool:
        """Whether the store may have something for this request."""
        return request.request_id in self._states

    def offer(self, request: Request, have: int) -> int | None:
        """Returns how many tokens past `have` the store can give, or None to be asked again. vLLM may ask often."""
        state = self._states.get(request.request_id)
        tokens = self._offer(state, have) if state else 0
        if tokens is not None:
            self._admissible.add(request.request_id)
        return tokens

    def allocated(self, request: Request, tables: BlockIds, external: int) -> None:
        """Plans the load of `external` tokens into the blocks that vLLM has set aside."""
        state = self._states.get(request.request_id)
        if state is None or not external:
            return
        state.attempts += 1
        state.stored = None
        self._loading.add(request.request_id)
        end, groups = state.have + external, self._groups
        load = self._plan.loads[request.request_id] = self._transfer(state, end)
        load.rows, load.first = groups.row_columns(tables, end), state.have // groups.block_tokens
        if groups.state:
            load.snapshots = [Snapshot(end, groups.state_to_load(tables, end, state.have))]

    def plan(self, scheduled: Mapping[str, int], offers: Offers) -> Plan:
        """Hands over the step's transfers, pins the snapshots that it computes, and times prefills."""
        for state in [state for state in self._prefilling.values() if state.request.num_output_tokens]:
            self._end_prefill(state)
        # A pause waits for every pin, since sleep mode then takes the pool's memory away.
        wanted = self._short_of_blocks or self._is_paused
        hurry = self._taken and (wanted or self.pins.are_in_the_way)
        for state in [state for state in self._taken if hurry or state.request.status != RequestStatus.RUNNING]:
            self._save(state, self._transfer(state, self._taken[state][-1].at))
        self._short_of_blocks = False
        for request_id, tokens in scheduled.items():
            if (active := self._states.get(request_id)) is None:
                continue
            if not active.running:
                active.running = True
                left = active.request.num_prompt_tokens - active.request.num_computed_tokens
                active.lifecycle.start_prefill(left, partial(self._tell_first_token, active.request, active.ticket.id))
                self._prefilling[request_id] = active
            start = active.request.num_computed_tokens
            for place in active.places.take_due(start, start + tokens):
                self._take_snapshot(active, place, offers)
        plan, self._plan = self._plan, Plan()
        plan.idle = not scheduled
        plan.pressed = wanted or any(each not in scheduled and each not in plan.loads for each in self._admissible)
        self._admissible.clear()
        return plan

    @property
    def is_busy(self) -> bool:
        """Whether blocks are held that only further steps can let go of."""
        return self.pins.are_saving or bool(self._taken or self._loading)

    def reset_memory(self, reset: Callable[[], bool]) -> bool:
        """Empties vLLM's prefix cache. Its own `reset` refuses while a block is in use, if only for the connector.

        That is so during a save or a load, and while a freed block is kept from loads until its step has ended.
        """
        loaded = {state.request for state in self._loaded()}
        others = (each for each in self._scheduler.requests.values() if each not in loaded and not each.is_finished())
        if any(request.num_computed_tokens for request in others):
            return reset()  # which refuses on the bare engine too
        self._undo_loads()
        # In a pause the refusal is right: sleep mode is about to take away the memory that a transfer uses.
        if self._is_paused or not self._manager.usage:
            return reset()
        self._evict_all()
        return True

    def replace_weights(self, key: str | None) -> None:
        """Keeps all KV so far from the requests to come. With no `key`, nothing is loaded or saved."""
        self._weights = key
        self._undo_loads()
        self._evict_all()
        for request in self._scheduler.requests.values():
            state = self._states.get(request.request_id)
            if state:
                state.answer, state.stored, state.places = None, None, _places(request, state.ticket, state.prompt)
            if request.num_computed_tokens or state and state.running:
                # It goes on, as it does on the bare engine. Its KV is then that of neither set of weights.
                _resalt(request, uuid.uuid4().hex)
                if state:
                    self._keep_nothing(state)

    def will_free_blocks(self) -> bool:
        """Answers vLLM, which has run out of blocks."""
        self._short_of_blocks = True
        return self.pins.count > 0

    def transferred(self, output: KVConnectorOutput) -> None:
        """Hears what the workers have done."""
        for request_id in output.finished_recving or ():
            self._loading.discard(request_id)
            if (state := self._states.get(request_id)) and request_id in output.failed_recving:
                state.request.has_failed_kv_load = False  # or vLLM would ignore the second attempt
        if isinstance(progress := output.kv_connector_worker_meta, Progress):
            for number, ranks in progress.saved.items():
                self.pins.saved(number, ranks)
            self._adapters.update({adapter.id: adapter for adapter in progress.adapters})
            for request_id in [each for each, poll in self._awaiting_adapter.items() if poll <= progress.poll]:
                del self._awaiting_adapter[request_id]
                if not self._find_adapter(self._states[request_id]):
                    self._leave_unkeyed(self._states.pop(request_id).request)

    def finished(self, request: Request, tables: BlockIds) -> None:
        """Plans the save of an ended or cancelled request."""
        state = self._states.pop(request.request_id, None)
        if state is None:
            return
        if state.ticket.ahead:
            self._end_ahead(state)
        self._awaiting_adapter.pop(request.request_id, None)
        if request.request_id in self._prefilling:
            self._end_prefill(state)
        if request.status == RequestStatus.FINISHED_ERROR:
            self._keep_nothing(state)
        # Until a request runs, its computed count includes blocks that were only claimed.
        elif state.running and self._weights is not None and not state.ticket.no_store:
            self._save_all(state, tables)
        state.lifecycle.finish()

    @property
    def _is_paused(self) -> bool:
        return self._scheduler.pause_state != PauseState.UNPAUSED

    def _offer(self, state: RequestState, have: int) -> int | None:
        if state.request.request_id in self._awaiting_adapter:
            return None
        if state.running:  # it was preempted
            state.places.stop_after(have)
            return 0
        if self._weights is None:
            return 0
        state.have = have
        if state.stored is None:
            state.answer = state.answer or self._look_up(state)
            if state.answer.is_due:
                return None
            (state.stored, proposed), state.answer = state.answer.take() or (0, []), None
            if self._takes_snapshots(state):
                state.places.choose(self._groups, proposed, have=have, stored=state.stored)
            if self._groups.state and state.ticket.ahead:
                state.places.keep_for_next_turn(self._groups)
        state.places.stop_after(max(have, state.stored))
        return max(0, state.stored - have)

    def _takes_snapshots(self, state: RequestState) -> bool:
        return bool(self._groups.state) and not state.ticket.no_store

    def _keep_nothing(self, state: RequestState) -> None:
        state.ticket = replace(state.ticket, no_store=True)
        for snapshot in self._taken.pop(state, ()):
            self.pins.unpin(snapshot.columns)

    def _loaded(self) -> list[RequestState]:
        """Returns the requests that hold blocks for a load, and have yet to run."""
        return [
            state
            for state in self._states.values()
            if state.request.status == RequestStatus.WAITING_FOR_REMOTE_KVS
            or (state.request.num_computed_tokens and not state.running)
        ]

    def _undo_loads(self) -> None:
        """Has those requests start again, as vLLM does after a failed load. Its preemption overlooks them."""
        for state in self._loaded():
            request = state.request
            state.attempts = request.num_computed_tokens = 0
            if request.status == RequestStatus.WAITING_FOR_REMOTE_KVS:
                self._scheduler.failed_recving_kv_req_ids.add(request.request_id)
            if request.request_id not in self._loading:  # vLLM frees the blocks of the others when their loads end
                self._manager.free(request)

    def _evict_all(self) -> None:
        pool = self._manager.block_pool
        pool.evict_blocks({block.block_id for block in pool.blocks})

    def _end_ahead(self, state: RequestState) -> None:
        request = state.request
        self.batches.end(request.request_id)
        if state.running:
            start = request.num_prompt_tokens - state.lifecycle.prefilled
            lasting = _lasts_until(request, state.ticket, state.prompt)
            end = self._groups.whole(min(request.num_computed_tokens, lasting))
            self._calls.tell(partial(self._store.progress, state.ticket.id, start, max(start, end)))

    def _find_adapter(self, state: RequestState) -> bool:
        wanted = state.request.lora_request
        adapter = self._adapters.get(wanted.lora_int_id) if wanted else None
        if wanted is None or adapter is None or not adapter.serves(wanted):
            return False
        state.adapter = adapter
        _resalt(state.request, str(adapter.generation))
        return True

    def _leave_unkeyed(self, request: Request) -> None:
        """Lets a request whose weights are not known share vLLM's memory only with those in the same position."""
        if request.lora_request and (adapter := self._adapters.get(request.lora_request.lora_int_id)):
            _resalt(request, f"{adapter.files}:{files_identity(adapter.folder)}")

    def _look_up(self, state: RequestState) -> Answer[tuple[int, list[Place]]]:
        """Asks the proxy how much of the prompt it has, and where to take snapshots of the rest."""
        groups, have, prompt = self._groups, state.have, self._transfer(state, len(state.prompt))
        limit = groups.whole(len(state.prompt) - max(self._tail, groups.lookahead)) + groups.lookahead
        if needs_prompt_logits(state.request) or state.attempts >= _LOAD_ATTEMPTS:
            limit = 0
        first, *others = self._fingerprints
        match = partial(
            self._store.match,
            prompt.chain(first, limit),
            have=have,
            begin=state.lifecycle.begin(partial(self._tell_done, state.ticket.id)),
            ranks=[with_weights(rank, prompt.weights) for rank in others],
            blocks=bool(groups.rows),
            snapshot=bool(groups.state),
            lookahead=groups.lookahead,
        )
        takes_snapshots = self._takes_snapshots(state)
        places = state.places.question(self._store, groups, prompt.chain(first)) if takes_snapshots else None

        def look_up() -> tuple[int, list[Place]]:
            stored = groups.whole(match())
            return stored, places(max(have, stored)) if places else []

        return self._calls.ask(look_up)

    def _take_snapshot(self, state: RequestState, place: Place, offers: Offers) -> None:
        request = state.request
        tables, offered = self._manager.get_block_ids(request.request_id), offers.get(request.request_id, ())
        columns = self._groups.state_to_save(tables, place.at, request.num_computed_tokens, offered)
        if columns is None:
            return
        if self.pins.pin(columns):
            self._taken.setdefault(state, []).append(Snapshot(place.at, columns, place.lasting))
        else:
            state.lifecycle.drop_save()

    def _save_all(self, state: RequestState, tables: BlockIds) -> None:
        groups, request = self._groups, state.request
        computed = min(request.num_computed_tokens - request.num_in_flight_tokens, request.num_tokens - 1)
        # A snapshot needs its rows. The workers end the step that a cancel has left in flight before they save.
        computed = max([computed, *(snapshot.at for snapshot in self._taken.get(state, ()))])
        if groups.state:  # rows are of no use past the last snapshot
            computed = min(computed, groups.rows_needed(len(state.prompt)))
        tokens = groups.whole(computed) if groups.rows else 0
        rows = groups.row_columns(tables, tokens) if tokens else []
        behind = self.pins.are_behind
        if rows and not self.pins.pin(rows):
            rows = []
            state.lifecycle.drop_save()
        if rows or state in self._taken:
            save = self._transfer(state, max([tokens, *(snapshot.at for snapshot in self._taken.get(state, ()))]))
            save.rows, save.behind = rows, behind
            self._save(state, save)

    def _save(self, state: RequestState, save: Transfer) -> None:
        save.snapshots = self._taken.pop(state, [])
        state.lifecycle.start_save()
        self._plan.saves[self.pins.start_save(save, state.lifecycle.end_save)] = save

    def _tell_done(self, ticket_id: str, **outcome: Any) -> None:
        self._calls.tell(partial(self._store.done, ticket_id, **outcome))

    def _tell_first_token(self, request: Request, ticket_id: str, at: float, seconds: float) -> None:
        # A reply of one token is about to leave, and would overtake the call.
        send = self._calls.ask if request.is_finished() else self._calls.tell
        send(partial(self._store.first_token, ticket_id, at, seconds))

    def _transfer(self, state: RequestState, tokens: int) -> Transfer:
        known = state.prompt[:tokens] + state.request.all_token_ids[len(state.prompt) : tokens]
        weights = self._weights or ""
        return Transfer(state.ticket.id, self._groups.block_tokens, known, adapter=state.adapter, weights=weights)

    def _end_prefill(self, state: RequestState) -> None:
        del self._prefilling[state.request.request_id]
        if state.request.num_output_tokens:
            state.lifecycle.note_token()


def _places(request: Request, ticket: Ticket, prompt: list[int]) -> Places:
    return Places(request, _lasts_until(request, ticket, prompt))


def _lasts_until(request: Request, ticket: Ticket, prompt: list[int]) -> int:
    """How much of a prompt later ones may share."""
    return stand_in_start(request, prompt) if ticket.ahead and not ticket.errand else len(prompt)


def _resalt(request: Request, weights: str) -> None:
    # vLLM keys its memory by no weights, only by an adapter's name and path. New ones would get the old ones' KV.
    request.cache_salt = f"{request.cache_salt or ''}:{weights}"
    request.block_hashes.clear()
    request.update_block_hashes()
