"""A vLLM KV connector that keeps prefixes in a rekindle store.

Invariants: vLLM uses a loaded block only after every rank has loaded all of the
claimed prefix, in every cache group; a block is saved only after the step that wrote
it has ended, and stays pinned until it is copied out; whatever is not understood is a miss.
"""

from rekindle_store import require_version


def vllm_version() -> str:
    """Returns the installed version, and names one that the connector does not know."""
    return require_version("vllm", (0, 32), (0, 36))
