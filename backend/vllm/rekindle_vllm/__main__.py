"""`python -m rekindle_vllm ARGS` is `vllm serve ARGS` with the connector and the flags that it needs."""

import importlib
import json
import os
import sys
import uuid
from contextlib import suppress
from typing import TYPE_CHECKING

from rekindle_store import Announcement, DeclinedError, Store, give_up

from . import vllm_version

if TYPE_CHECKING:
    from vllm.config import VllmConfig

CONNECTOR = {
    "kv_connector": "RekindleConnector",
    "kv_connector_module_path": "rekindle_vllm.connector",
    # Only the scheduler is to know that it also loads. The server would turn on --enable-mm-embeds, which is unsafe.
    "kv_role": "kv_producer",
    "kv_load_failure_policy": "recompute",
}


def prepare(arguments: list[str]) -> str:
    """Readies the environment for the connector, or names why vLLM is to run without it.

    It reads the arguments as vLLM will.
    """
    from pydantic import ValidationError

    try:
        importlib.import_module(CONNECTOR["kv_connector_module_path"])
        from .obstacles import own_obstacle, vllm_obstacle
    except ImportError as error:
        return f"the connector does not fit this vLLM ({error})"
    try:
        config = _engine_config(arguments)
    except Exception:  # vLLM does the same next, and explains it better
        return ""
    try:
        if obstacle := vllm_obstacle(config) or own_obstacle(config):
            return obstacle
    except AttributeError as error:
        return f"the connector does not fit this vLLM ({error})"
    try:
        _engine_config([*arguments, "--kv-transfer-config", json.dumps(CONNECTOR)])
    except Exception as error:  # some models refuse every connector, and would not start
        # pydantic's own text quotes every argument, and one may be a key.
        reason = error.errors()[0]["msg"] if isinstance(error, ValidationError) else error
        return f"vLLM allows no connector here: {reason}"
    if config.device_config.device_type == "cpu":
        _keep_cores(config)
    return ""


def _engine_config(arguments: list[str]) -> "VllmConfig":
    from vllm.engine.arg_utils import AsyncEngineArgs
    from vllm.entrypoints.cli.serve import ServeSubcommand
    from vllm.usage.usage_lib import UsageContext
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    parser = FlexibleArgumentParser(prog="vllm")
    ServeSubcommand().subparser_init(parser.add_subparsers(dest="subparser"))
    options = parser.parse_args(["serve", *arguments])
    options.model = options.model_tag or options.model
    return AsyncEngineArgs.from_cli_args(options).create_engine_config(UsageContext.OPENAI_API_SERVER, options.headless)


def _keep_cores(bare_config: "VllmConfig") -> None:
    """Keeps vLLM from taking a core from each rank for the connector, whose threads would never run on it."""
    with suppress(Exception):  # the model then has that core less
        from vllm.utils.ompmultiprocessing import OMPProcessManager

        os.environ.setdefault("VLLM_CPU_NUM_OF_RESERVED_CPU", str(OMPProcessManager(bare_config).reserve_cpu_num))


def main() -> None:
    """Becomes the vLLM server."""
    try:
        vllm_version()
    except DeclinedError as error:
        give_up(error)
    from vllm import envs
    from vllm.entrypoints.cli.main import main as vllm_main

    from .boot import VARIABLE

    boot, arguments = str(uuid.uuid4()), [*sys.argv[1:], "--enable-prompt-tokens-details"]
    # A proxy that runs the engine has told it its URL. The Rust front end takes no Python middleware.
    findable = not (os.environ.get("REKINDLE_BACKEND") or envs.VLLM_USE_RUST_FRONTEND)
    if findable:
        os.environ[VARIABLE] = boot
        arguments += ["--middleware", "rekindle_vllm.boot.BootRoute"]
    if reason := prepare(arguments):
        Store(boot).announce(Announcement("vllm", boot, declined=reason, findable=findable, detached=True))
    else:
        arguments += ["--kv-transfer-config", json.dumps(CONNECTOR | {"engine_id": boot})]
    sys.argv = ["vllm", "serve", *arguments]
    vllm_main()


if __name__ == "__main__":
    main()
