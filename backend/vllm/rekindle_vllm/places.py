"""Where one request's snapshots are taken, and how vLLM is made to keep the state there."""

from collections.abc import Callable

from rekindle_store import Chain, Place, Store
from vllm.v1.request import Request

from .groups import Groups
from .prompts import system_end


class Places:
    """The snapshots that a request has yet to take."""

    def __init__(self, request: Request, lasts_until: int) -> None:
        self._request = request
        self._lasts_until = lasts_until  # later prompts share no more of this one
        self._places: list[Place] = []  # in order
        self._stops: list[int] = []  # where vLLM must keep the state in memory

    def question(self, store: Store, groups: Groups, prompt: Chain) -> Callable[[int], list[Place]]:
        """Returns a call for another thread, which asks the proxy for the places from a position on."""
        request, fork, end = self._request, self._fork(groups), groups.last_snapshot(self._lasts_until)

        def ask(start: int) -> list[Place]:
            return store.places(
                prompt,
                have=start,
                system_end=system_end(request, prompt.tokens),
                last_message_end=end,
                fork=fork,
                blocks=bool(groups.rows),
                lookahead=groups.lookahead,
                aligned=True,
            )

        return ask if end else lambda _: []

    def choose(self, groups: Groups, proposed: list[Place], *, have: int, stored: int) -> None:
        """Chooses them for a prompt of which memory has `have` tokens, and the store `stored`."""
        junction = self._request.shared_prefix_boundary
        start, end = max(have, stored), groups.last_snapshot(self._lasts_until)
        if not end:
            return
        # vLLM keeps state in memory at these three. What memory has must outlive it.
        kept = {self._fork(groups): True, have: False, end: False}
        lasting = {at: kept[at] for at in kept if at >= start and at not in (0, stored)}
        for place in proposed:
            lasting[place.at] = place.lasting or lasting.get(place.at, False)
        self._places = [Place(at, lasting[at]) for at in sorted(lasting) if at <= end]
        if groups.recurrent:
            # Without a draft vLLM keeps the state at the end by itself, on some devices with no extra step.
            own = 0 if groups.lookahead else groups.last_snapshot(self._request.num_prompt_tokens)
            self._stops = [junction, *(place.at for place in self._places if place.at != own)]

    def keep_for_next_turn(self, groups: Groups) -> None:
        """Has vLLM keep the state in memory where the next prompt resumes, which is short of this one's end."""
        self._stops.append(groups.last_snapshot(self._lasts_until))

    def stop_after(self, start: int) -> None:
        """Has vLLM keep the state at the next stop. For recurrent state it ends a step there."""
        if stop := min((at for at in self._stops if at > start), default=0):
            self._request.shared_prefix_boundary = stop

    def take_due(self, start: int, end: int) -> list[Place]:
        """Returns the places that a step from `start` to `end` reaches."""
        if not self._places:
            return []
        due = [place for place in self._places if start <= place.at <= end]
        self._places = [place for place in self._places if place.at > end]
        self.stop_after(end)
        return due

    def _fork(self, groups: Groups) -> int:
        """Returns where vLLM saw the prompt leave one that it has in memory."""
        return groups.whole(self._request.shared_prefix_boundary)
