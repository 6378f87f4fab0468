"""Subclasses of the server's own parts, which carry the proxy's ticket from HTTP to the prompt cache."""

import json
import sys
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
from rekindle_store import Announcement, Store

from .chat import Chat, Messages
from .model import Model
from .provider import Provider
from .request_state import ERRAND_PATH, TICKET_HEADER, FirstToken, RequestState, read_ticket
from .saver import Saver
from .server_cache import ServerBatch, ServerCache, stream_generate

_COUNT_PATH = "/v1/chat/completions/input_tokens"  # llama.cpp's route, which the proxy asks for count_tokens
_MAX_ERRAND_BYTES = 64 << 20


class _Continuing:
    """A tokenizer whose template leaves the last message open, for the model to go on with."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer

    def __getattr__(self, name: str) -> Any:
        return getattr(self._tokenizer, name)

    def apply_chat_template(self, messages: Messages, **options: Any) -> Any:
        options |= {"add_generation_prompt": False, "continue_final_message": True}
        return self._tokenizer.apply_chat_template(messages, **options)


def _tokenizer_for(request: Any, tokenizer: Any) -> Any:
    """The server ignores continue_final_message, and a client would take its new reply for the rest of the old."""
    if request.continues and request.messages and request.messages[-1].get("role") == "assistant":
        return _Continuing(tokenizer)
    return tokenizer


class Generator(server.ResponseGenerator):
    """The generation thread, which between requests also runs tasks on the prompt cache."""

    prompt_cache: ServerCache

    def soon(self, task: Callable[[], Any]) -> "Future[Any]":
        """Runs a task on the generation thread."""
        result: Future[Any] = Future()

        def run() -> None:
            try:
                result.set_result(task())
            except Exception as error:  # it must not end the thread
                result.set_exception(error)

        self.requests.put(run)
        return result

    def generate(self, request: Any, generation_args: Any, progress_callback: Any = None) -> tuple[Any, Iterator[Any]]:
        """Notes when the first token comes, which gives the prefill rate."""
        context, responses = super().generate(request, generation_args, progress_callback)

        def timed() -> Iterator[Any]:
            for response in responses:
                request.state.lifecycle.note_token()
                yield response

        return context, timed()

    def count(self, request: Any, args: Any) -> int:
        """The length of a prompt in the loaded model's tokens. Call it on the generation thread."""
        return len(super()._tokenize(_tokenizer_for(request, self.model_provider.tokenizer), request, args)[0])

    def _share_request(self, request: Any) -> Any:
        while callable(request):
            request()
            request = None if self.requests.empty() else self.requests.get()
        return super()._share_request(request)

    def _serve_single(self, request: Any, stream: Any) -> None:
        super()._serve_single(request, stream)
        self.prompt_cache.finish(request[1].state)

    def _tokenize(self, tokenizer: Any, request: Any, args: Any) -> Any:
        def render(messages: Messages, tools: Any) -> list[int]:
            options = self.cli_args.chat_template_args | (args.chat_template_kwargs or {})
            return tokenizer.apply_chat_template(messages, tools=tools, add_generation_prompt=True, **options)

        result = super()._tokenize(_tokenizer_for(request, tokenizer), request, args)
        prompt, segments, kinds, _, vision = result
        for tokens in (prompt, segments[0], vision.cache_key if vision else []):
            FirstToken.mark(tokens, request.state)
        if request.request_type == "chat":
            request.state.chat = Chat(request.messages, request.tools, render)
        self.prompt_cache.tokenized = segments, kinds
        return result


class Handler(server.APIHandler):
    """Reads the ticket, and serves the proxy's errands."""

    response_generator: Generator
    path: str
    _is_counting = False

    def handle_completion(self, request: Any, stop_words: list[str]) -> None:
        """Serves a request, with its ticket."""
        generator = self.response_generator
        request.state = state = RequestState(read_ticket(self.headers.get(TICKET_HEADER)))
        request.continues = self.body.get("continue_final_message") is True
        if self._is_counting:
            self._answer(lambda: {"input_tokens": generator.soon(partial(generator.count, request, self)).result(300)})
            return
        if state.is_rehearsal and (loaded := generator.model_provider.model_key):
            self.requested_model, self.adapter, self.requested_draft_model = loaded
        super().handle_completion(request, stop_words)

    def do_POST(self) -> None:
        """Adds a route that counts a chat's tokens, and the errand route. The proxy forwards neither."""
        self._is_counting = self.path == _COUNT_PATH and self.response_generator.model_provider.tokenizer is not None
        if self._is_counting:
            self.path = "/v1/chat/completions"
        if self.path == ERRAND_PATH:
            self._answer(self._run_errand)
        else:
            super().do_POST()

    def _run_errand(self) -> object:
        generator, ticket = self.response_generator, read_ticket(self.headers.get(TICKET_HEADER))
        size = int(self.headers.get("Content-Length", 0))
        if ticket is None or not 0 <= size <= _MAX_ERRAND_BYTES:
            raise ValueError("this route is for the rekindle proxy")
        tokens = json.loads(self.rfile.read(size)) or []
        if ticket.errand == "forget" and generator.model_provider.is_distributed:
            raise ValueError("a distributed server cannot empty its memory")
        generator.soon(partial(generator.prompt_cache.run_errand, ticket, tokens)).result(timeout=300)
        return {}

    def _answer(self, work: Callable[[], object]) -> None:
        try:
            status, reply = HTTPStatus.OK, work()
        except Exception as error:
            status, reply = HTTPStatus.BAD_REQUEST, {"error": {"message": str(error)}}
        self._set_completion_headers(status)
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())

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


def serve(version: str, disk_bits: int) -> None:
    """Lets mlx_lm.server read its own arguments, and then runs it from the parts above."""

    def run(host: str, port: int, stock: Any) -> None:
        with suppress(OSError):  # the server's model list fails without this folder
            Path(HF_HUB_CACHE).mkdir(parents=True, exist_ok=True)
        announcement = Announcement("mlx", str(uuid.uuid4()))
        store = Store(announcement.boot)
        saver = Saver(store)
        memory = ServerCache(store, saver, stock.cli_args.prompt_cache_size)

        def serve_model(model: Model) -> None:
            memory.model = model
            store.announce(model.announced(announcement))

        server.stream_generate = partial(stream_generate, memory)
        server.BatchGenerator = partial(ServerBatch, memory)
        provider = Provider(stock.cli_args, version, disk_bits, serve_model)
        generator = Generator(provider, memory)
        memory.submit = generator.soon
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
