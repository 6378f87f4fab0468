"""Chooses what to load for a prompt, given what memory has, and loads it."""

import logging
import time

from rekindle_store import Store, StoreError, Ticket

from .layout import Layout, PromptCache
from .model import Model

# A cache, and how many of the prompt's tokens it has.
Prefix = tuple[PromptCache | None, int]

log = logging.getLogger("rekindle")


def restore(
    store: Store, model: Model, ticket: Ticket, tokens: list[int], usable: Prefix, closest: Prefix, *, begin: bool
) -> Prefix:
    """Returns a longer prefix than the `usable` one from memory if the store has one, or else that.

    `closest` is the entry in memory that shares most with the tokens, though it may go on otherwise.
    """
    started, have = time.monotonic(), usable[1]
    try:
        layout, length, rows = _longest(store, model, ticket, tokens, usable, closest, begin=begin)
        if length > have and (loaded := layout.load(store, ticket.id, tokens[:length], *rows)):
            store.report(ticket.id, restored=loaded[1] - have, seconds=time.monotonic() - started)
            return loaded
    except Exception as error:  # whatever it was, it is a miss
        store.report(ticket.id, failed=f"a load failed: {error}")
        if not isinstance(error, StoreError):
            log.warning("rekindle: a load failed: %s", error)
    return usable


def _longest(
    store: Store, model: Model, ticket: Ticket, tokens: list[int], usable: Prefix, closest: Prefix, *, begin: bool
) -> tuple[Layout, int, Prefix]:
    """Returns the layout and length of the longest restore, and the rows of it that memory has."""
    layout, rows, have = model.layout_for(len(tokens)), usable, usable[1]
    length = layout.match(store, ticket.id, tokens, have, begin=begin)
    # An entry's state cannot be cut back, but its rows can. Then only a snapshot is read, which
    # the store has even if the entry's own rows are still on their way there.
    entry, shared = closest
    if layout.has_rows and layout.has_snapshots and entry and layout.fits(entry) and shared >= max(length, have + 1):
        length, rows = max(length, layout.match(store, ticket.id, tokens[:shared], have, rows=False)), closest
    for earlier in model.earlier_layouts:
        if stored := earlier.match(store, ticket.id, tokens, max(have, length)):
            return earlier, stored, (None, 0)
    return layout, length, rows
