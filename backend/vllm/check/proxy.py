"""A real rekindle in front of a function that stands in for vLLM's HTTP server."""

import http.client
import json
import socket
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

Json = dict[str, Any]

MODEL = "stand-in"
_PATIENCE = 120  # seconds


class Proxy:
    """Runs `rekindle serve` on a store of its own. `complete` gets each completion's body, with its ticket."""

    def __init__(self, binary: str, complete: Callable[[Json], Json]) -> None:
        self._binary = binary
        self._folder = tempfile.TemporaryDirectory(prefix="rekindle-check-")
        self._engine = ThreadingHTTPServer(("127.0.0.1", 0), _handler(complete))
        threading.Thread(target=self._engine.serve_forever, args=(0.02,), daemon=True).start()
        self.backend = f"http://127.0.0.1:{self._engine.server_port}"
        self.store = Path(self._folder.name, "store")
        self.process: subprocess.Popen[bytes] | None = None
        self._port = 0

    def start(self) -> None:
        """Returns once the proxy is ready. Have the plugin announce itself first."""
        with socket.create_server(("127.0.0.1", 0)) as free:
            self._port = free.getsockname()[1]
        config, log = Path(self._folder.name, "config.toml"), Path(self._folder.name, "log")
        config.write_text(
            f'listen = "127.0.0.1:{self._port}"\n'
            f"[cache]\ndir = {json.dumps(str(self.store), ensure_ascii=False)}\nprewarm = false\n"
            f'[[backend]]\nurl = "{self.backend}"\nkind = "vllm"\n'
        )
        with log.open("ab") as output:
            process = subprocess.Popen([self._binary, "serve", "--config", config], stdout=output, stderr=output)
        self.process = process

        def is_ready() -> bool:
            if process.poll() is not None:
                raise RuntimeError(f"{self._binary} exited: {log.read_text()}")
            try:
                return self._send("GET", "/readyz")[0] == http.HTTPStatus.OK
            except OSError:
                return False

        wait_until(is_ready, "the proxy to be ready")

    def ask(self, path: str, body: Json | None = None) -> Json:
        """Gets one of the proxy's routes, or posts to it."""
        status, text = self._send("GET" if body is None else "POST", path, body)
        if status >= http.HTTPStatus.BAD_REQUEST:
            raise RuntimeError(f"{path} gave {status}: {text!r}")
        return json.loads(text or "{}")

    def settle(self) -> Json:
        """Waits until every save is committed, and returns /stats."""
        wait_until(lambda: not self.ask("/stats")["cache"]["pending_saves"], "the saves")
        return self.ask("/stats")

    def kill(self) -> None:
        """Ends the proxy, and leaves its store."""
        if self.process:
            self.process.kill()
            self.process.wait()

    def close(self) -> None:
        """Ends everything, and removes the store."""
        self.kill()
        self._engine.shutdown()
        self._engine.server_close()
        self._folder.cleanup()

    def _send(self, method: str, path: str, body: Json | None = None) -> tuple[int, bytes]:
        connection = http.client.HTTPConnection("127.0.0.1", self._port, timeout=_PATIENCE)
        try:
            text = None if body is None else json.dumps(body)
            connection.request(method, path, text, {"Content-Type": "application/json"})
            reply = connection.getresponse()
            return reply.status, reply.read()
        finally:
            connection.close()


def wait_until(happened: Callable[[], object], what: str) -> None:
    """Polls, and gives up after two minutes."""
    deadline = time.monotonic() + _PATIENCE
    while not happened():
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {_PATIENCE} s for {what}")
        time.sleep(0.005)


def _handler(complete: Callable[[Json], Json]) -> type[BaseHTTPRequestHandler]:
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            if self.path in ("/health", "/v1/models"):
                self._reply({"data": [{"id": MODEL, "owned_by": "vllm"}]})
            else:
                self.send_error(http.HTTPStatus.NOT_FOUND)

        def do_POST(self) -> None:
            self._reply(complete(json.loads(self.rfile.read(int(self.headers["Content-Length"])))))

        def log_message(self, *_: object) -> None:
            pass

        def _reply(self, body: Json) -> None:
            text = json.dumps(body).encode()
            self.send_response(http.HTTPStatus.OK)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(text)))
            self.end_headers()
            self.wfile.write(text)

    return Handler
