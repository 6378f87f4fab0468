"""A load's bytes, as they come through the socket or through a ring of shared memory."""

import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager

from .wire import Connection, Message, StoreError, move

_COUNT = struct.Struct("<Q")
_MAX_COUNTS = 64
_RING_STEP = 1 << 20  # the least progress that is reported, so that unread counts never fill the socket


class Download:
    """The bytes of a snapshot or of many blocks. They are good only once the `with` block has ended."""

    def __init__(self, connection: Connection, first: tuple[Message, int] | None = None) -> None:
        self._connection = connection
        self._first = first  # a frame whose header has been read already
        self._left = 0

    def read_into(self, *buffers: memoryview) -> None:
        """Fills flat byte views, with one read for each frame that they span."""
        filling: list[memoryview] = []
        for buffer in buffers:
            while buffer.nbytes > self._left:
                self._connection.read_into([*filling, buffer[: self._left]])
                filling, buffer = [], buffer[self._left :]
                header, self._left = self._next_frame()
                if header.get("op") != "part":
                    raise StoreError("the stored bytes ended early")
            filling.append(buffer)
            self._left -= buffer.nbytes
        self._connection.read_into(filling)

    def expect_end(self) -> None:
        """Fails unless the store vouches for everything that was read."""
        if self._left or self._next_frame()[0].get("op") != "end":
            raise StoreError("the stored bytes are longer than their contents")

    def _next_frame(self) -> tuple[Message, int]:
        first, self._first = self._first, None
        return first or self._connection.receive()


class _RingDownload(Download):
    """Reads the ring as a file: one system call then fills many views, and without the interpreter lock."""

    def __init__(self, connection: Connection, file: int, size: int, total: int) -> None:
        super().__init__(connection)
        self._left = total
        self._file = file
        self._size = size
        self._verified = self._taken = self._told = 0

    def read_into(self, *buffers: memoryview) -> None:
        """Fills flat byte views, with as much at a time as the store has verified."""
        if sum(buffer.nbytes for buffer in buffers) > self._left:
            raise StoreError("the stored bytes ended early")
        move(buffers, self._take)

    def _take(self, buffers: list[memoryview]) -> int:
        while self._taken == self._verified:
            self._verified = self._latest_count()
        at = self._taken % self._size
        size = os.preadv(self._file, _first_bytes(buffers, min(self._verified - self._taken, self._size - at)), at)
        self._taken += size
        self._left -= size
        if self._taken - self._told >= _RING_STEP or not self._left:
            self._told = self._taken
            self._connection.write([memoryview(_COUNT.pack(self._taken))])
        return size

    def _latest_count(self) -> int:
        counts = memoryview(bytearray(_MAX_COUNTS * _COUNT.size))
        got = self._connection.read_some(counts)
        end = got + -got % _COUNT.size
        self._connection.read_into([counts[got:end]])
        count: int = _COUNT.unpack_from(counts, end - _COUNT.size)[0]
        if not 0 <= count - self._taken <= min(self._size, self._left):
            raise StoreError("the store's count of verified bytes is out of range")
        return count


@contextmanager
def open_download(connection: Connection) -> Iterator[Download]:
    """Reads the answer to a load that has been sent, in whichever way the store gives it."""
    files: list[int] = []
    try:
        header, size = connection.receive(files)
        if header.get("op") != "ring":
            download = Download(connection, (header, size))
        elif files and _can_read(files[0]):
            connection.send({"op": "ring", "ring": True})
            download = _RingDownload(connection, files[0], header["size"], header["bytes"])
        else:  # a relay or a sandbox stands between the two
            connection.send({"op": "ring", "ring": False})
            download = Download(connection)
        yield download
        download.expect_end()
    finally:
        for file in files:
            os.close(file)


def _can_read(file: int) -> bool:
    try:
        return hasattr(os, "preadv") and os.preadv(file, [bytearray(1)], 0) == 1
    except OSError:
        return False


def _first_bytes(buffers: list[memoryview], size: int) -> list[memoryview]:
    for i, buffer in enumerate(buffers):
        if buffer.nbytes >= size:
            return [*buffers[:i], buffer[:size]]
        size -= buffer.nbytes
    return buffers
