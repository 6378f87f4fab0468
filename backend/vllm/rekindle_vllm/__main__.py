"""`python -m rekindle_vllm ARGS` is `vllm serve ARGS` with the connector and the flags that it needs."""

import importlib
import json
import os
import sys
from argparse import Namespace

from rekindle_store import DeclinedError

from . import vllm_version

CONNECTOR = {
    "kv_connector": "RekindleConnector",
    "kv_connector_module_path": "rekindle_vllm.connector",
    "kv_role": "kv_both",
    "kv_load_failure_policy": "recompute",
}


def obstacle(options: Namespace) -> str:
    """Names what would make vLLM refuse to start with a connector, if anything."""
    if options.kv_transfer_config or options.kv_offloading_size:
        return "the arguments already name a KV connector or KV offloading"
    if getattr(options, "use_replayssm", False):
        return "vLLM allows no connector with --use-replayssm"
    if "expandable_segments:True" in os.environ.get("PYTORCH_CUDA_ALLOC_CONF", "") and not (
        options.enable_cumem_allocator or options.enable_sleep_mode
    ):
        return "vLLM allows no connector with expandable_segments; unset it, or add --enable-cumem-allocator"

    try:
        from vllm.transformers_utils.config import get_config, is_encoder_decoder

        importlib.import_module(CONNECTOR["kv_connector_module_path"])
    except ImportError as error:
        return f"the connector does not fit this vLLM ({error})"
    try:
        model = options.hf_config_path or options.model_tag or options.model
        config = get_config(model, options.trust_remote_code, options.revision, options.code_revision)
    except Exception:  # vLLM reads the model next, and explains it better
        return ""
    return "vLLM allows no connector with an encoder-decoder model" if is_encoder_decoder(config) else ""


def parse(arguments: list[str]) -> Namespace:
    """Reads the arguments as vLLM will, a --config file included."""
    from vllm.entrypoints.cli.serve import ServeSubcommand
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    parser = FlexibleArgumentParser(prog="vllm")
    ServeSubcommand().subparser_init(parser.add_subparsers(dest="subparser"))
    options: Namespace = parser.parse_args(["serve", *arguments])
    return options


def main() -> None:
    """Becomes the vLLM server."""
    try:
        vllm_version()
    except DeclinedError as error:
        sys.exit(f"rekindle: {error}")
    from vllm.entrypoints.cli.main import main as vllm_main

    arguments = [*sys.argv[1:], "--enable-prompt-tokens-details"]
    if reason := obstacle(parse(arguments)):
        sys.stderr.write(f"rekindle: starting vLLM without persistence: {reason}\n")
    else:
        arguments += ["--kv-transfer-config", json.dumps(CONNECTOR)]
    sys.argv = ["vllm", "serve", *arguments]
    vllm_main()


if __name__ == "__main__":
    main()
