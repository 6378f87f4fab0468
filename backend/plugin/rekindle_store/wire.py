"""Frames on a Unix or TCP socket."""

import json
import os
import socket
import struct
import tempfile
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any
from urllib.parse import urlsplit

Message = dict[str, Any]

_LENGTHS = struct.Struct("<IQ")
_FILE = struct.Struct("i")  # a descriptor, as a Unix socket passes it
_CLOSE_ON_EXEC = getattr(socket, "MSG_CMSG_CLOEXEC", 0)  # macOS lacks it, and passes no files
_MAX_HEADER = 64 << 10
_MAX_BUFFERS = 1024  # IOV_MAX
_MAX_CALL_BYTES = 1 << 30  # macOS refuses a call that moves 2 GiB
_MAX_SOCKET_PATH = 100
_SOCKET_BUFFER = 4 << 20
_SOCKET_NAME = "plugin.sock"


class StoreError(Exception):
    """The store is absent, slow or unwilling."""


class StoreTimeoutError(StoreError):
    """The store is there, but does not answer."""


class Connection:
    """One byte stream to the store.

    The socket blocks, with the kernel's timeouts. Python's own would poll, and so
    queue for the interpreter lock behind the engine after every few kilobytes.
    """

    def __init__(self, address: str, timeout: float) -> None:
        try:
            self._socket = _dial(address, timeout)
        except TimeoutError as error:
            raise StoreTimeoutError(f"no answer from {address}") from error
        except (OSError, ValueError) as error:
            raise StoreError(f"cannot reach {address}: {error}") from error
        self._socket.setblocking(True)
        self.set_timeout(timeout)

    def set_timeout(self, seconds: float) -> None:
        """Bounds each wait for the store."""
        timeval = struct.pack("ll", int(seconds), int(seconds % 1 * 1e6))
        try:
            for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
                self._socket.setsockopt(socket.SOL_SOCKET, option, timeval)
        except OSError as error:
            raise StoreError(str(error)) from error

    def send(self, header: Message, body: Sequence[memoryview] = ()) -> None:
        """Sends one frame. The body is the concatenation of flat byte views."""
        self.write([frame_start(header, sum(part.nbytes for part in body)), *body])

    def write(self, buffers: Iterable[memoryview]) -> None:
        """Sends flat byte views, in as few system calls as they fit."""
        move(buffers, self._socket.sendmsg)

    def receive(self, files: list[int] | None = None) -> tuple[Message, int]:
        """Returns the next header and its body's size. The caller reads that body, and closes what `files` gets."""
        lengths = bytearray(_LENGTHS.size)
        if files is None:
            self.read_into([memoryview(lengths)])
        else:
            move([memoryview(lengths)], partial(self._read_with_file, files))
        header_size, body_size = _LENGTHS.unpack(lengths)
        if header_size > _MAX_HEADER:
            raise StoreError("the other end is not a rekindle store")
        text = bytearray(header_size)
        self.read_into([memoryview(text)])
        try:
            header = json.loads(text)
        except ValueError:
            header = None
        if not isinstance(header, dict):
            raise StoreError("the other end is not a rekindle store")
        if header.get("op") == "error":
            raise StoreError(header.get("error"))
        return header, body_size

    def read_into(self, buffers: Iterable[memoryview]) -> None:
        """Fills flat byte views from the stream."""
        move(buffers, lambda some: self._socket.recvmsg_into(some, 0, socket.MSG_WAITALL)[0])

    def read_some(self, buffer: memoryview) -> int:
        """Reads what has arrived, and waits only if nothing has. It returns the number of bytes."""
        return _moved(self._socket.recv_into, buffer)

    def is_open(self) -> bool:
        """Tells, without waiting, whether an idle connection is still good."""
        try:
            self._socket.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT)
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return False

    def interrupt(self) -> None:
        """Makes another thread's reads and writes fail."""
        with suppress(OSError):  # it has failed by itself
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        """Closes the stream."""
        self._socket.close()

    def _read_with_file(self, files: list[int], buffers: list[memoryview]) -> int:
        size, extras, _, _ = self._socket.recvmsg_into(buffers, socket.CMSG_LEN(_FILE.size), _CLOSE_ON_EXEC)
        for level, kind, data in extras:
            if (level, kind, len(data)) == (socket.SOL_SOCKET, socket.SCM_RIGHTS, _FILE.size):
                files += _FILE.unpack(data)
        return size


def frame_start(header: Message, body_size: int) -> memoryview:
    """Returns all of a frame but its body."""
    text = json.dumps(header).encode()
    return memoryview(_LENGTHS.pack(len(text), body_size) + text)


def move(buffers: Iterable[memoryview], call: Callable[[list[memoryview]], int]) -> None:
    """Repeats a call that reads or writes some of the views, until it has had them all."""
    left = [buffer for buffer in buffers if buffer.nbytes]
    at = 0
    while at < len(left):
        some = left[at : at + _MAX_BUFFERS]
        if sum(buffer.nbytes for buffer in some) > _MAX_CALL_BYTES:
            some = [some[0][:_MAX_CALL_BYTES]]
        moved = _moved(call, some)
        while at < len(left) and moved >= left[at].nbytes:
            moved -= left[at].nbytes
            at += 1
        if moved:
            left[at] = left[at][moved:]


def _moved(call: Callable[[Any], int], buffers: object) -> int:
    try:
        moved = call(buffers)
    except BlockingIOError as error:
        raise StoreTimeoutError("the store did not answer in time") from error
    except OSError as error:
        raise StoreError(str(error)) from error
    if not moved:
        raise StoreError("the store closed the connection")
    return moved


def _dial(address: str, timeout: float) -> socket.socket:
    if address.startswith("tcp://"):
        url = urlsplit(address)
        if url.port is None:
            raise ValueError("give a port, as in tcp://HOST:PORT")
        stream = socket.create_connection((url.hostname, url.port), timeout)
        stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return stream

    stream = socket.socket(socket.AF_UNIX)
    try:
        stream.settimeout(timeout)
        stream.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SOCKET_BUFFER)
        path = os.path.join(address, _SOCKET_NAME)
        if len(os.fsencode(path)) <= _MAX_SOCKET_PATH:
            stream.connect(path)
        else:
            os.stat(path)
            with tempfile.TemporaryDirectory(dir="/tmp") as private:
                shortcut = os.path.join(private, "s")
                os.symlink(os.path.abspath(path), shortcut)
                stream.connect(shortcut)
    except OSError:
        stream.close()
        raise
    return stream
