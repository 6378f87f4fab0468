"""Subclasses of the server's own parts, which carry the proxy's ticket from HTTP to the prompt cache."""

import json
import sys
import time
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from http import HTTPStatus
from pathlib import Path
from typing import Any

from huggingface_hub.constants import HF_HUB_CACHE
from mlx_lm import server
from rekindle_store import Announcement, Store, Ticket

from .models import Provider
from .prompt_cache import FirstToken, Stay, StoredPromptCache
from .saver import Saver

_TICKET_HEADER = "X-Rekindle-Ticket"
_ERRAND_PATH = "/rekindle/errand"
_MAX_ERRAND_BYTES = 64 << 20


class Generator(server.ResponseGenerator):
    """The generation thread, which between requests also runs tasks on the prompt cache."""

    prompt_cache: StoredPromptCache

    def soon(self, task: Callable[[], None]) -> "Future[None]":
        """Runs a task on the generation thread."""
        result: Future[None] = Future()

        def run() -> None:
            try:
                task()
            except Exception as error:  # it must not end the thread
                result.set_exception(error)
            else:
                result.set_result(None)

        self.requests.put(run)
        return result

    def generate(self, request: Any, generation_args: Any, progress_callback: Any = None) -> tuple[Any, Iterator[Any]]:
        """Notes when the first token comes, which gives the prefill rate."""
        context, responses = super().generate(request, generation_args, progress_callback)

        def timed() -> Iterator[Any]:
            for response in responses:
                request.stay.first_token_at = request.stay.first_token_at or time.monotonic()
                yield response

        return context, timed()

    def _share_request(self, request: Any) -> Any:
        while callable(request):
            request()
            request = None if self.requests.empty() else self.requests.get()
        return super()._share_request(request)

    def _serve_single(self, request: Any, stream: Any) -> None:
        # The handler's own call would wait behind every request that is already queued.
        super()._serve_single(request, stream)
        self.prompt_cache.finish(request[1].stay)

    def _tokenize(self, tokenizer: Any, request: Any, args: Any) -> Any:
        prompt, segments, _, _, vision = result = super()._tokenize(tokenizer, request, args)
        for tokens in (prompt, segments[0], vision.cache_key if vision else []):
            FirstToken.mark(tokens, request.stay)
        return result


class Handler(server.APIHandler):
    """Reads the ticket, and serves the proxy's errands."""

    response_generator: Generator

    def handle_completion(self, request: Any, stop_words: list[str]) -> None:
        """Serves a request, then has it saved."""
        generator = self.response_generator
        request.stay = stay = Stay(self._ticket())
        if stay.is_rehearsal and (loaded := generator.model_provider.model_key):
            self.requested_model, self.adapter, self.requested_draft_model = loaded
        try:
            super().handle_completion(request, stop_words)
        finally:
            generator.soon(partial(generator.prompt_cache.finish, stay))

    def do_POST(self) -> None:
        """Adds the errand route, which the proxy never forwards."""
        if self.path != _ERRAND_PATH:
            super().do_POST()
            return
        generator, ticket = self.response_generator, self._ticket()
        status, reply = HTTPStatus.OK, b"{}"
        try:
            size = int(self.headers.get("Content-Length", 0))
            if ticket is None or not 0 <= size <= _MAX_ERRAND_BYTES:
                raise ValueError("this route is for the rekindle proxy")
            tokens = json.loads(self.rfile.read(size)) or []
            if ticket.errand == "forget" and generator.model_provider.is_distributed:
                raise ValueError("a distributed server cannot empty its memory")
            generator.soon(partial(generator.prompt_cache.run_errand, ticket, tokens)).result(timeout=300)
        except Exception as error:
            status, reply = HTTPStatus.BAD_REQUEST, json.dumps({"error": {"message": str(error)}}).encode()
        self._set_completion_headers(status)
        self.end_headers()
        self.wfile.write(reply)

    def handle_models_request(self) -> None:
        """Lists only the model of --model: clients take the first, and any other would unload it."""
        options = self.response_generator.cli_args
        # Under its own name the server loads the model again, without its adapter.
        name = "default_model" if options.adapter_path else options.model
        if not name or self.path.rstrip("/") != "/v1/models":
            super().handle_models_request()
            return
        self._set_completion_headers(HTTPStatus.OK)
        self.end_headers()
        model = {"id": name, "object": "model", "created": self.created, "owned_by": "mlx"}
        self.wfile.write(json.dumps({"object": "list", "data": [model]}).encode())

    def _ticket(self) -> Ticket | None:
        with suppress(ValueError):
            return Ticket.parse(json.loads(self.headers.get(_TICKET_HEADER, "")))
        return None


def serve(version: str, disk_bits: int) -> None:
    """Lets mlx_lm.server read its own arguments, and then runs it from the parts above."""

    def run(host: str, port: int, stock: Any) -> None:
        with suppress(OSError):  # the server's model list fails without this folder
            Path(HF_HUB_CACHE).mkdir(parents=True, exist_ok=True)
        announcement = Announcement("mlx", str(uuid.uuid4()))
        store = Store(announcement.boot)
        saver = Saver(store)
        provider = Provider(stock.cli_args, store, announcement, version, disk_bits)
        generator = Generator(provider, StoredPromptCache(provider, store, saver))
        try:
            provider.started.wait()  # so that a server that answers has a fingerprint
            if provider.cli_args.model and provider.model is None:
                generator.join()
                sys.exit(f"rekindle: error: mlx-lm could not load {provider.cli_args.model}; see above")
            if generator._rank == 0:
                server._run_http_server(host, port, generator, handler_class=Handler)
            else:
                generator.join()
        finally:
            generator.stop_and_join()
            saver.close()
            store.close()

    server.run = run
    sys.argv[0] = "mlx_lm.server"
    server.main()
