"""Puts the plugin's parts in the place of vllm-mlx's and mlx-lm's own, and runs the server."""

import logging
import os
import re
import sys
from collections.abc import Sequence
from functools import partial
from typing import Annotated, Any

from fastapi import Body, Depends, HTTPException
from rekindle_mlx.request_state import ERRAND_PATH
from vllm_mlx import cli, engine_core, scheduler, server

from .engines import StoredBatchedEngine, StoredScheduler, StoredSimpleEngine
from .generation import StoredBatchGenerator, stored_generate_step
from .middleware import Middleware
from .multimodal import keep_salts_apart
from .plugin import Plugin
from .request import current_request

_UNUSED_FLAGS = ("ssd_cache_dir", "use_paged_cache", "kv_cache_quantization")


def serve(versions: Sequence[str], disk_bits: int) -> None:
    """Lets vllm-mlx read its own arguments, and then runs it."""
    sys.argv[0] = "vllm-mlx"
    args = cli.create_parser().parse_args(["serve", *sys.argv[1:]])
    for flag in _UNUSED_FLAGS:
        if getattr(args, flag, None):
            name = "--" + flag.replace("_", "-")
            sys.stderr.write(f"rekindle: {name} sets up a prompt cache that the plugin replaces; remove it\n")
    # The default engine refuses a request while it serves another, and that other may be the proxy's own.
    os.environ.setdefault("VLLM_MLX_SIMPLE_ENGINE_LOCK_ADMISSION", "wait")
    _install(Plugin(versions, disk_bits))
    cli.serve_command(args)


def _install(plugin: Plugin) -> None:
    StoredSimpleEngine.plugin = StoredBatchedEngine.plugin = StoredBatchGenerator.plugin = plugin
    mlx_generate: Any = sys.modules["mlx_lm.generate"]  # as an attribute of mlx_lm, that name is a function
    mlx_generate.generate_step = partial(stored_generate_step, plugin)
    engine_core.Scheduler, scheduler.BatchGenerator = StoredScheduler, StoredBatchGenerator
    for name, stored in (("SimpleEngine", StoredSimpleEngine), ("BatchedEngine", StoredBatchedEngine)):
        for module_name, module in list(sys.modules.items()):  # several have imported the engines by name
            if module_name.startswith("vllm_mlx.") and name in vars(module):
                setattr(module, name, stored)
    keep_salts_apart()

    @server.app.post(ERRAND_PATH, dependencies=[Depends(server.verify_api_key)], include_in_schema=False)
    async def errand(tokens: Annotated[list[int] | None, Body()] = None) -> dict[str, object]:
        ticket = current_request().ticket
        if ticket is None:
            raise HTTPException(400, "this route is for the rekindle proxy")
        await plugin.run_errand(ticket, tokens or [])
        return {}

    server.app.add_middleware(Middleware, plugin=plugin)
    server.logger.addFilter(_without_prompt)


def _without_prompt(record: logging.LogRecord) -> bool:
    """Cuts off the start of the prompt that the server logs, since its log may be kept in the cache directory."""
    if str(record.msg).startswith("[REQUEST]"):
        record.msg, record.args = re.split(r"\w*preview[:=]", record.getMessage())[0], None
    return record.msg != "[REQUEST] last user message "
