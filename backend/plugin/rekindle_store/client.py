"""The protocol's calls."""

import logging
import os
import struct
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict

from .download import Download, open_download
from .messages import Announcement, Block, Chain, Place
from .wire import Connection, Message, StoreError, StoreTimeoutError, frame_start

_VERSION = 1
_CALL_TIMEOUT = 2.0
_LOAD_TIMEOUT = 10.0
_SAVE_TIMEOUT = 60.0
_REST_AFTER_TIMEOUT = 5.0  # so that a hung store costs one timeout, not one a request
_RECONNECT_EVERY = 0.1
_ANNOUNCE_TIMEOUT = 0.5

log = logging.getLogger("rekindle")


class Store:
    """A rekindle store that may come and go. Safe for concurrent use."""

    def __init__(self, boot: str, address: str | None = None) -> None:
        self.address = address or os.environ.get("REKINDLE_STORE", "")
        self._hello = {"op": "hello", "version": _VERSION, "token": os.environ.get("REKINDLE_TOKEN", ""), "boot": boot}
        self._lock = threading.Lock()  # guards the next two
        self._idle: list[Connection] = []
        self._saving: set[Connection] = set()
        self._resting_until = self._no_saves_until = 0.0
        self._unsent: deque[Message] = deque(maxlen=4096)  # the announcer sends them
        self._announcement: Announcement | None = None
        self._announcer = threading.Thread(target=self._keep_announced, name="rekindle-announcer", daemon=True)
        self._closed, self._has_news = threading.Event(), threading.Event()
        self._answered = threading.Condition()  # guards the next one
        self._awaited: Announcement | None = None  # a later one that the announcer is yet to try

    def announce(self, announcement: Announcement) -> None:
        """Tells the proxy who this engine is, now and whenever the proxy restarts."""
        first = self._announcement is None
        with self._answered:
            self._announcement, self._awaited = announcement, None if first else announcement
        self._has_news.set()
        if announcement.declined:
            log.warning("rekindle saves nothing for this model: %s", announcement.declined)
        if first:
            self._announcer.start()

    def close(self) -> None:
        """Stops announcing and drops the idle connections."""
        self._closed.set()
        self._has_news.set()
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
        lookahead: int = 0,
    ) -> int:
        """Returns how many tokens can be restored, or 0 if that is not worth it.

        `have` tokens are in the engine's memory. With `begin`, the proxy counts the
        request as a pending save until `done`. `ranks` are the other ranks' fingerprints.
        A token's KV counts only if the `lookahead` tokens after it match too.
        """
        with self._answered:  # the proxy finds the KV of a model that has just been loaded by its announcement
            if not self._answered.wait_for(lambda: self._awaited is None, _ANNOUNCE_TIMEOUT):
                self._awaited = None
        needs = {"ranks": ranks, "blocks": blocks, "snapshot": snapshot, "lookahead": lookahead}
        with self._connection(_CALL_TIMEOUT) as connection:
            _send_chain(connection, "match", chain, have=have, begin=begin, **needs)
            return int(connection.receive()[0].get("tokens", 0))

    def places(
        self,
        prompt: Chain,
        *,
        have: int,
        system_end: int = 0,
        last_message_end: int = 0,
        fork: int = 0,
        blocks: bool = True,
        lookahead: int = 0,
        aligned: bool = False,
        state_bytes: int = 0,
        token_bytes: int = 0,
    ) -> list[Place]:
        """Returns where to take snapshots, in order, while the prompt is computed from `have` on. It never raises.

        Call it after `match`. What the plugin does not know stays 0: the proxy finds the
        `fork` from earlier prompts by itself. `aligned` asks for ends of blocks only.
        The sizes are those of one snapshot and of one token's rows; large snapshots stand further apart.
        """
        known = {"have": have, "system_end": system_end, "last_message_end": last_message_end, "fork": fork}
        known |= {"state_bytes": state_bytes, "token_bytes": token_bytes}
        try:
            with self._connection(_CALL_TIMEOUT) as connection:
                _send_chain(connection, "places", prompt, blocks=blocks, lookahead=lookahead, aligned=aligned, **known)
                places = connection.receive()[0].get("places", ())
        except StoreError:
            return []
        return [Place(place["at"], place.get("lasting", False)) for place in places]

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

    @contextmanager
    def load_in_bulk(self, chain: Chain, first: int) -> Iterator[Download]:
        """Reads the chain's blocks from index `first` as one run of bytes. It fails unless all of them are sound."""
        with self._download("load", chain, first=first, bulk=True) as download:
            yield download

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
        self.save_in_bulk(chain, lambda wanted: ([payload] for payload in payloads(wanted)), behind=behind, sent=sent)

    def save_in_bulk(
        self,
        chain: Chain,
        batches: Callable[[range], Iterator[Sequence[Sequence[memoryview]]]],
        *,
        behind: bool = False,
        sent: Callable[[], None] = lambda: None,
    ) -> None:
        """Is `save` for blocks that come several at a time. Each batch is one write."""
        with self._save_connection() as connection:
            _send_chain(connection, "save", chain, behind=behind)
            wanted, _ = connection.receive()
            first = wanted.get("first", 0)
            for batch in batches(range(first, first + wanted.get("count", 0))):
                frames: list[memoryview] = []
                for payload in batch:
                    frames += [frame_start({"op": "block"}, sum(part.nbytes for part in payload)), *payload]
                connection.write(frames)
            sent()
            connection.receive()

    @contextmanager
    def load_snapshot(self, chain: Chain) -> Iterator[Download]:
        """Reads the snapshot taken at exactly the chain's end."""
        with self._download("load_snapshot", chain) as download:
            yield download

    def save_snapshot(self, chain: Chain, payload: Sequence[memoryview], *, lasting: bool = True) -> None:
        """Stores state that holds only at the chain's end, unless the store has it.

        Unless it is `lasting`, it may be thinned out as its conversation grows. Save it before the chain's blocks.
        """
        self.stream_snapshot(chain, sum(part.nbytes for part in payload), [payload], lasting=lasting)

    def stream_snapshot(
        self, chain: Chain, size: int, pieces: Iterable[Sequence[memoryview]], *, lasting: bool, behind: bool = False
    ) -> None:
        """Is `save_snapshot` for `size` bytes that come piece by piece. They are asked for only if they are wanted."""
        with self._save_connection() as connection:
            _send_chain(connection, "save_snapshot", chain, transient=not lasting, behind=behind)
            if connection.receive()[0].get("count"):
                connection.write([frame_start({"op": "part"}, size)])
                for piece in pieces:
                    connection.write(piece)
            connection.receive()

    def abort_saves(self) -> None:
        """Fails the saves that are running, and for a while those that follow."""
        self._no_saves_until = time.monotonic() + _REST_AFTER_TIMEOUT
        with self._lock:
            for connection in self._saving:
                connection.interrupt()

    def report(self, ticket_id: str, *, restored: int = 0, seconds: float = 0, failed: str = "") -> None:
        """Says what a load or an errand came to. Call it before the reply ends. It never raises."""
        self._tell({"op": "report", "id": ticket_id, "tokens": restored, "seconds": seconds, "failed": failed})

    def first_token(self, ticket_id: str, at: float, seconds: float) -> None:
        """Says that a prefill of `seconds` ended `at` a time.monotonic(). Call it before the reply ends.

        It never raises, and is not sent again, since it is of no use once the reply has ended.
        """
        with suppress(StoreError), self._connection(_CALL_TIMEOUT) as connection:
            connection.send({"op": "first_token", "id": ticket_id, "seconds": seconds, "ago": time.monotonic() - at})
            connection.receive()

    def progress(self, ticket_id: str, start: int, end: int) -> bool:
        """Says which tokens have been computed ahead, and returns whether more are wanted. It never raises."""
        try:
            with self._connection(_CALL_TIMEOUT) as connection:
                connection.send({"op": "progress", "id": ticket_id, "have": start, "tokens": end})
                return bool(connection.receive()[0].get("wanted"))
        except StoreError:
            return False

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

    @contextmanager
    def _download(self, op: str, chain: Chain, **fields: object) -> Iterator[Download]:
        with self._connection(_LOAD_TIMEOUT) as connection:
            _send_chain(connection, op, chain, ring=True, **fields)
            with open_download(connection) as download:
                yield download

    @contextmanager
    def _save_connection(self) -> Iterator[Connection]:
        if time.monotonic() < self._no_saves_until:
            raise StoreError("the store stalled a moment ago")
        with self._connection(_SAVE_TIMEOUT) as connection:
            with self._lock:
                self._saving.add(connection)
            try:
                yield connection
            finally:
                with self._lock:
                    self._saving.remove(connection)

    def _tell(self, message: Message) -> None:
        try:
            with self._connection(_CALL_TIMEOUT) as connection:
                connection.send(message)
                connection.receive()
        except StoreTimeoutError:
            pass  # it was sent, and twice would count twice
        except StoreError:
            self._unsent.append(message)  # or the proxy would count the request as pending for minutes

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
            self._tried(self._announcement)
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
            self._tried(told)
            while self._unsent:
                connection.send(self._unsent.popleft())
                connection.receive()
            self._has_news.wait(_RECONNECT_EVERY)
            self._has_news.clear()
            if self._closed.is_set():
                return

    def _tried(self, announcement: Announcement | None) -> None:
        with self._answered:
            if self._awaited is announcement:
                self._awaited = None
                self._answered.notify_all()


def _send_chain(connection: Connection, op: str, chain: Chain, **fields: object) -> None:
    header = {"op": op, "id": chain.id, "fingerprint": chain.fingerprint, "block_tokens": chain.block_tokens, **fields}
    if chain.variant:
        header["variant"] = chain.variant
    connection.send(header, [memoryview(struct.pack(f"<{len(chain.tokens)}i", *chain.tokens))])
