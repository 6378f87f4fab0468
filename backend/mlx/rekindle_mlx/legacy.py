"""Formats that only earlier releases wrote. They are restored from, and never saved to."""

from .layout import Layout, PromptCache


def earlier_layouts(current: Layout, sample: PromptCache, model_digest: str, disk_bits: int) -> list[Layout]:
    """The first release kept a CacheList whole in every snapshot, rows and all."""
    whole_lists = Layout(sample, model_digest, disk_bits, open_lists=False)
    return [] if whole_lists.fingerprint == current.fingerprint else [whole_lists]
