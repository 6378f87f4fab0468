"""The HTTP request that the running code works for."""

from contextvars import ContextVar
from dataclasses import dataclass, field

from rekindle_mlx.chat import Chat
from rekindle_mlx.stay import Stay
from rekindle_store import Ticket


@dataclass
class Request:
    """One HTTP request. A text completion may hold several prompts, each with a stay."""

    ticket: Ticket | None = None
    chat: Chat | None = None
    stays: list[Stay] = field(default_factory=list)

    def new_stay(self) -> Stay:
        """Begins one of its prompts."""
        self.stays.append(Stay(self.ticket, self.chat))
        return self.stays[-1]


current: ContextVar[Request] = ContextVar("rekindle_request")


def current_request() -> Request:
    """The engine's own work, such as --warm-prompts, counts as a request with no ticket."""
    return current.get(None) or Request()
