"""What the plugin knows of one prompt while the engine serves it."""

import json
from dataclasses import dataclass, field

from rekindle_store import Lifecycle, Ticket

from .chat import Chat
from .layout import Layout, PromptCache

TICKET_HEADER = "X-Rekindle-Ticket"
ERRAND_PATH = "/rekindle/errand"


def read_ticket(header: str | None) -> Ticket | None:
    """Returns None for a request that did not come through the proxy."""
    try:
        return Ticket.parse(json.loads(header or ""))
    except ValueError:
        return None


@dataclass(eq=False)
class RequestState:
    """One prompt's progress."""

    ticket: Ticket | None
    chat: Chat | None = None
    lifecycle: Lifecycle = field(default_factory=Lifecycle, init=False)  # so a copy gets its own
    prompt_tokens: int = 0
    cached_tokens: int = 0
    # Where the prefill is to pause for StoredPromptCache.keep, and the kind of entry that memory gets there, if any.
    stops: dict[int, str] = field(default_factory=dict)
    places: dict[int, bool] = field(default_factory=dict)  # where the store wants snapshots, and whether lasting ones
    prompt: list[int] = field(default_factory=list, repr=False)  # if it has stops
    # Entries for memory that wait for the reply's end, to take their rows from it: the tokens, the state and the kind.
    rowless: list[tuple[list[int], PromptCache, str]] = field(default_factory=list)
    latest: tuple[Layout, list[int], PromptCache] | None = None  # the longest cache that is to be saved

    @property
    def is_saved(self) -> bool:
        """Whether the store is to get its KV."""
        return self.lifecycle.is_open and self.ticket is not None and not self.ticket.no_store

    @property
    def is_rehearsal(self) -> bool:
        """Whether this is the proxy's own chat, which must leave the model and the memory as they are."""
        return self.ticket is not None and self.ticket.errand == "rehearse"

    @property
    def is_ahead(self) -> bool:
        """Whether this is a next turn that no client has sent yet."""
        return self.ticket is not None and self.ticket.ahead > 0


class FirstToken(int):
    """A prompt's first token, which knows its request.

    An engine tells its cache nothing of the request, and batches interleave their
    calls. But it builds each list of tokens from the prompt's own int objects.
    """

    state: RequestState

    @staticmethod
    def mark(tokens: list[int], state: RequestState) -> None:
        """Ties a prompt to its request."""
        if tokens:
            tokens[0] = first = FirstToken(tokens[0])
            first.state = state

    @staticmethod
    def state_of(tokens: list[int]) -> RequestState | None:
        """The request that these tokens were marked for."""
        return tokens[0].state if tokens and isinstance(tokens[0], FirstToken) else None

    def __deepcopy__(self, memo: object) -> "FirstToken":
        return self
