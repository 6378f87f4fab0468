"""The HTTP request that the running code works for."""

from contextvars import ContextVar
from dataclasses import dataclass, field

from rekindle_mlx.chat import Chat
from rekindle_mlx.request_state import RequestState
from rekindle_store import Ticket


@dataclass
class Request:
    """One HTTP request. A text completion may hold several prompts, each with a state."""

    ticket: Ticket | None = None
    chat: Chat | None = None
    states: list[RequestState] = field(default_factory=list)

    def new_state(self) -> RequestState:
        """Begins one of its prompts."""
        self.states.append(RequestState(self.ticket, self.chat))
        return self.states[-1]


current: ContextVar[Request] = ContextVar("rekindle_request")


def current_request() -> Request:
    """The engine's own work, such as --warm-prompts, counts as a request with no ticket."""
    return current.get(None) or Request()
