"""Finds where a chat's parts end in its tokens, for any template."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

Messages = list[dict[str, Any]]

_QUESTION = {"role": "user", "content": "a"}
_ANSWER = {"role": "assistant", "content": "b"}


@dataclass(frozen=True)
class Chat:
    """A request's messages, and the engine's way of turning messages and tools into a prompt's tokens."""

    messages: Messages
    tools: Any
    render: Callable[[Messages, Any], Sequence[int]]

    def system_end(self, prompt: Sequence[int]) -> int:
        """How much of the prompt any conversation with this system prompt and these tools would share."""
        system = list(takewhile(lambda message: message.get("role") in ("system", "developer"), self.messages))
        if not (system or self.tools):
            return 0
        return shared_tokens(self.render([*system, {"role": "user", "content": ""}], self.tools), prompt)

    def last_message_end(self, prompt: Sequence[int]) -> int:
        """How much of the prompt the next turn will repeat. Many templates rewrite the opening of a past reply."""
        asked = self.render([_QUESTION], None)
        rewritten = len(asked) - shared_tokens(asked, self.render([_QUESTION, _ANSWER, _QUESTION], None))
        return len(prompt) - rewritten

    def last_text_start(self, prompt: Sequence[int]) -> int:
        """How much of the prompt comes before the last message's text."""
        other = self.messages[-1] | {"content": "\u2063"}
        return shared_tokens(self.render([*self.messages[:-1], other], self.tools), prompt)


def shared_tokens(one: Sequence[int], other: Sequence[int]) -> int:
    """The length of the prefix that two lists share."""
    return sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False)))
