"""Reads the proxy's ticket from each request, and puts the true counts into its reply."""

import asyncio
from collections.abc import Callable

from rekindle_mlx.request_state import TICKET_HEADER, read_ticket
from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from .plugin import Plugin
from .request import Request, current
from .usage import counted_events, counted_reply


class Middleware:
    """The outermost layer of the server."""

    def __init__(self, app: ASGIApp, plugin: Plugin) -> None:
        self._app = app
        self._plugin = plugin

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Serves one request, or the server's start and end."""
        if scope["type"] == "http":
            request = Request(read_ticket(Headers(scope=scope).get(TICKET_HEADER)))
            current.set(request)
            send = _Reply(request, send).send
        elif scope["type"] == "lifespan":
            send = self._following_lifespan(send)
        await self._app(scope, receive, send)

    def _following_lifespan(self, send: Send) -> Send:
        async def follow(message: Message) -> None:
            if message["type"] == "lifespan.startup.complete":
                self._plugin.started()
            else:  # nothing runs after this: uvicorn raises the signal again
                await asyncio.to_thread(self._plugin.close)
            await send(message)

        return follow


class _Reply:
    """Passes a stream on as it comes. A whole reply waits for its end, because its length changes."""

    def __init__(self, request: Request, send: Send) -> None:
        self._request = request
        self._send = send
        self._start: Message | None = None
        self._body = b""

    async def send(self, message: Message) -> None:
        is_body = message["type"] == "http.response.body"
        if not self._request.states:  # no prompt has reached the prompt cache, so there is nothing to count
            await self._send(message)
        elif not is_body and "content-length" in MutableHeaders(scope=message):
            self._start = message
        elif not is_body:
            await self._send(message)
        elif not self._start:
            await self._send({**message, "body": self._counted(counted_events, message.get("body", b""))})
        else:
            self._body += message.get("body", b"")
            if not message.get("more_body"):
                body = self._counted(counted_reply, self._body)
                MutableHeaders(scope=self._start)["content-length"] = str(len(body))
                await self._send(self._start)
                await self._send({**message, "body": body})

    def _counted(self, count: Callable[[bytes, int, int], bytes], body: bytes) -> bytes:
        states = self._request.states
        prompt = sum(state.prompt_tokens for state in states)
        return count(body, prompt, sum(state.cached_tokens for state in states)) if prompt else body
