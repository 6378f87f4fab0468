"""The protocol's calls."""

import logging
import os
import struct
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field

from .wire import Connection, Message, StoreError, StoreTimeoutError

_VERSION = 1
_CALL_TIMEOUT = 2.0
_LOAD_TIMEOUT = 10.0
_SAVE_TIMEOUT = 60.0
_REST_AFTER_TIMEOUT = 5.0  # so that a hung store costs one timeout, not one a request
_RECONNECT_EVERY = 0.1

log = logging.getLogger("rekindle")


@dataclass(frozen=True)
class Ticket:
    """What the proxy sends with a request. The store knows the tenant by the id."""

    id: str
    salt: str = ""
    no_store: bool = False
    errand: str = ""  # "probe", "forget", "rehearse" or "prewarm", on the proxy's own requests

    @staticmethod
    def parse(fields: object) -> "Ticket | None":
        """Returns None for a request that did not come through the proxy."""
        if not isinstance(fields, dict) or not isinstance(fields.get("id"), str):
            return None
        return Ticket(
            fields["id"][:128], str(fields.get("salt", "")), bool(fields.get("no_store")), str(fields.get("errand", ""))
        )


@dataclass(frozen=True)
class Announcement:
    """Who this engine is. With no fingerprints, `declined` says why nothing is kept."""

    engine: str
    boot: str
    model: str = ""
    fingerprints: Sequence[str] = ()
    declined: str = ""
    lossy: bool = False
    capacity: int = 0  # tokens that its memory holds, if that is fixed
    backend: str = field(default_factory=lambda: os.environ.get("REKINDLE_BACKEND", ""))
    started: float = field(default_factory=time.time)


@dataclass(frozen=True)
class Chain:
    """Tokens from the start of one request's prompt, as one model or rank sees them."""

    id: str
    fingerprint: str
    block_tokens: int
    tokens: Sequence[int] = field(repr=False)


@dataclass(frozen=True)
class Block:
    """A verified block on its way in. Only its first `used` tokens match the prompt."""

    index: int
    tokens: int
    used: int


class Download:
    """A snapshot's bytes. They are good only once the `with` block has ended."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._left = 0

    def read_into(self, buffer: memoryview) -> None:
        """Fills a flat byte view."""
        while buffer.nbytes:
            if not self._left:
                header, self._left = self._connection.receive()
                if header.get("op") != "part":
                    raise StoreError("the snapshot ended early")
            size = min(self._left, buffer.nbytes)
            self._connection.read_into([buffer[:size]])
            buffer, self._left = buffer[size:], self._left - size

    def expect_end(self) -> None:
        """Fails unless the store vouches for everything that was read."""
        if self._left or self._connection.receive()[0].get("op") != "end":
            raise StoreError("the snapshot is longer than its contents")


class Store:
    """A rekindle store that may come and go. Safe for concurrent use."""

    def __init__(self, boot: str, address: str | None = None) -> None:
        self.address = address or os.environ.get("REKINDLE_STORE", "")
        self._hello = {"op": "hello", "version": _VERSION, "token": os.environ.get("REKINDLE_TOKEN", ""), "boot": boot}
        self._lock = threading.Lock()  # guards _idle
        self._idle: list[Connection] = []
        self._resting_until = 0.0
        self._untold: deque[Message] = deque(maxlen=4096)  # the announcer sends them
        self._announcement: Announcement | None = None
        self._announcer = threading.Thread(target=self._keep_announced, name="rekindle-announcer", daemon=True)
        self._closed = threading.Event()

    def announce(self, announcement: Announcement) -> None:
        """Tells the proxy who this engine is, now and whenever the proxy restarts."""
        first, self._announcement = self._announcement is None, announcement
        if announcement.declined:
            log.warning("rekindle keeps no KV for this model: %s", announcement.declined)
        if first:
            self._announcer.start()

    def close(self) -> None:
        """Stops announcing and drops the idle connections."""
        self._closed.set()
        if self._announcer.is_alive():
            self._announcer.join()
        with self._lock:
            while self._idle:
                self._idle.pop().close()

    def match(
        self,
        chain: Chain,
        *,
        have: int,
        begin: bool = True,
        ranks: Sequence[str] = (),
        blocks: bool = True,
        snapshot: bool = False,
    ) -> int:
        """Returns how many tokens can be restored, or 0 if that is not worth it.

        `have` tokens are in the engine's memory. With `begin`, the proxy counts the
        request as a pending save until `done`. `ranks` are the other ranks' fingerprints.
        """
        with self._connection(_CALL_TIMEOUT) as connection:
            _send_chain(
                connection, "match", chain, have=have, begin=begin, ranks=ranks, blocks=blocks, snapshot=snapshot
            )
            return int(connection.receive()[0].get("tokens", 0))

    def load(self, chain: Chain, first: int, place: Callable[[Block], Sequence[memoryview]]) -> Iterator[Block]:
        """Reads the stored blocks from index `first` into the views that `place` gives.

        It yields each block once it is in place, and ends early at a damaged one.
        """
        with self._connection(_LOAD_TIMEOUT) as connection:
            _send_chain(connection, "load", chain, first=first)
            index = first
            while True:
                header, size = connection.receive()
                if header.get("op") != "block":
                    return
                block = Block(index, header["tokens"], header["used"])
                views = place(block)
                if sum(view.nbytes for view in views) != size:
                    raise StoreError("a stored block does not have this model's size")
                connection.read_into(views)
                yield block
                index += 1

    def save(
        self,
        chain: Chain,
        payloads: Callable[[range], Iterator[Sequence[memoryview]]],
        *,
        behind: bool = False,
        sent: Callable[[], None] = lambda: None,
    ) -> None:
        """Sends the blocks that the store lacks, calls `sent`, and waits for the commit.

        If the plugin is `behind`, the store takes only a prefix that it has seen twice.
        """
        with self._connection(_SAVE_TIMEOUT) as connection:
            _send_chain(connection, "save", chain, behind=behind)
            wanted, _ = connection.receive()
            first = wanted.get("first", 0)
            for payload in payloads(range(first, first + wanted.get("count", 0))):
                connection.send({"op": "block"}, payload)
            sent()
            connection.receive()

    @contextmanager
    def load_snapshot(self, chain: Chain) -> Iterator[Download]:
        """Reads the snapshot taken at exactly the chain's end."""
        with self._connection(_LOAD_TIMEOUT) as connection:
            _send_chain(connection, "load_snapshot", chain)
            download = Download(connection)
            yield download
            download.expect_end()

    def save_snapshot(self, chain: Chain, payload: Sequence[memoryview]) -> None:
        """Stores state that holds only at the chain's end, unless the store has it."""
        with self._connection(_SAVE_TIMEOUT) as connection:
            _send_chain(connection, "save_snapshot", chain)
            if connection.receive()[0].get("count"):
                connection.send({"op": "part"}, payload)
            connection.receive()

    def report(self, ticket_id: str, *, restored: int = 0, seconds: float = 0, failed: str = "") -> None:
        """Says what a load or an errand came to. Call it before the reply ends. It never raises."""
        self._tell({"op": "report", "id": ticket_id, "tokens": restored, "seconds": seconds, "failed": failed})

    def done(
        self, ticket_id: str, *, prefilled: int = 0, seconds: float = 0, dropped: bool = False, failed: str = ""
    ) -> None:
        """Ends what `match` began: no more saves will come. It never raises."""
        self._tell(
            {
                "op": "done",
                "id": ticket_id,
                "tokens": prefilled,
                "seconds": seconds,
                "dropped": dropped,
                "failed": failed,
            }
        )

    def _tell(self, message: Message) -> None:
        try:
            with self._connection(_CALL_TIMEOUT) as connection:
                connection.send(message)
                connection.receive()
        except StoreTimeoutError:
            pass  # it was sent, and twice would count twice
        except StoreError:
            self._untold.append(message)  # or the proxy would count the request as pending for minutes

    @contextmanager
    def _connection(self, timeout: float) -> Iterator[Connection]:
        if time.monotonic() < self._resting_until:
            raise StoreError("the store timed out a moment ago")
        connection = None
        try:
            connection = self._take_idle() or self._dial()
            connection.set_timeout(timeout)
            yield connection
        except BaseException as error:
            if isinstance(error, StoreTimeoutError):
                self._resting_until = time.monotonic() + _REST_AFTER_TIMEOUT
            if connection:
                connection.close()  # it stopped somewhere within a call
            raise
        with self._lock:
            self._idle.append(connection)

    def _take_idle(self) -> Connection | None:
        with self._lock:
            while self._idle:
                connection = self._idle.pop()
                if connection.is_open():
                    return connection
                connection.close()
        return None

    def _dial(self) -> Connection:
        if not self.address:
            raise StoreError("REKINDLE_STORE is not set; set it to the proxy's cache directory")
        connection = Connection(self.address, _CALL_TIMEOUT)
        try:
            connection.send(self._hello)
            connection.receive()
        except StoreError:
            connection.close()
            raise
        return connection

    def _keep_announced(self) -> None:
        complaint = ""
        while not self._closed.is_set():
            try:
                connection = self._dial()
                try:
                    log.info("rekindle: connected to the store at %s", self.address)
                    complaint = ""
                    self._stay_announced(connection)
                finally:
                    connection.close()
            except StoreError as error:
                if str(error) != complaint:
                    complaint = str(error)
                    log.warning("rekindle: serving without the store until it is back: %s", error)
            self._closed.wait(_RECONNECT_EVERY)

    def _stay_announced(self, connection: Connection) -> None:
        told, repeat_at = None, 0.0
        while connection.is_open():
            # Repeating it finds out that the proxy's host has gone without a word.
            if self._announcement and (self._announcement is not told or time.monotonic() > repeat_at):
                told, repeat_at = self._announcement, time.monotonic() + _REST_AFTER_TIMEOUT
                connection.send({"op": "announce", "plugin": asdict(told)})
                connection.set_timeout(_SAVE_TIMEOUT)
                connection.receive()
            while self._untold:
                connection.send(self._untold.popleft())
                connection.receive()
            if self._closed.wait(_RECONNECT_EVERY):
                return


def _send_chain(connection: Connection, op: str, chain: Chain, **fields: object) -> None:
    header = {"op": op, "id": chain.id, "fingerprint": chain.fingerprint, "block_tokens": chain.block_tokens, **fields}
    connection.send(header, [memoryview(struct.pack(f"<{len(chain.tokens)}i", *chain.tokens))])
