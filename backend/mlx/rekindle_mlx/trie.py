"""mlx-lm's index of the caches in memory, searched in linear time."""

from collections import deque
from typing import Any

from mlx_lm.models.cache import PromptTrie, PromptTrieResult

_ENTRY = "__value__"  # the key under which a node of mlx-lm's holds its cache


class Trie(PromptTrie):
    """Past the point where a prompt leaves the trie, mlx-lm copies the whole path at each node.

    So a restore would wait tenths of a second on a long conversation with which it shares only the template's opening.
    """

    def search(self, model: Any, tokens: list[int]) -> PromptTrieResult:
        """Finds the entry for these tokens, or else the longest before them and the nearest past what they share."""
        if model not in self._trie or not tokens:
            return super().search(model, tokens)
        node, shared, entry_at = self._trie[model], 0, 0
        for token in tokens:
            if token not in node:
                break
            node, shared = node[token], shared + 1
            if _ENTRY in node:
                entry_at = shared
        if entry_at == len(tokens):
            return PromptTrieResult(model, tokens, None, None, 0)
        shorter = tokens[:entry_at] if entry_at > 1 else None
        longer = tokens[:shared] + _path_to_nearest_entry(node) if shared else None
        return PromptTrieResult(model, None, shorter, longer, shared)


def _path_to_nearest_entry(start: dict[Any, Any]) -> list[int]:
    steps = [(0, 0)]  # for each node that was reached: its parent's place in this list, and its token
    queue = deque([(start, 0)])
    node, at = queue.popleft()
    while _ENTRY not in node:  # every leaf has one
        for token, child in reversed(node.items()):  # of equally near ones, mlx-lm takes the newest
            queue.append((child, len(steps)))
            steps.append((at, token))
        node, at = queue.popleft()
    path = []
    while at:
        at, token = steps[at]
        path.append(token)
    return path[::-1]
