"""Lets the proxy ask a server which plugin is in it, with no request to the model."""

import os

from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Receive, Scope, Send

VARIABLE = "REKINDLE_BOOT"  # the launcher sets it for all of vLLM's processes


class BootRoute:
    """Middleware that answers GET /rekindle/boot."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Serves that route, and passes on all else."""
        asked = scope["type"] == "http" and scope["path"].endswith("/rekindle/boot")
        await (PlainTextResponse(os.environ[VARIABLE]) if asked else self._app)(scope, receive, send)
