"""Tells from a model's folder whether another folder has the same model, in any quantization.

The store computes one model's token ids again on another only then. Its digests are stored, so they never change.
"""

import json
import math
import struct
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from .fingerprint import fingerprint
from .messages import Identity, Sample

_SHAPE = ("model_type", "hidden_size", "num_hidden_layers", "num_attention_heads", "vocab_size")
_FINAL_NORMS = ("model.norm.weight", "embedding_norm.weight", "norm_f.weight")
_EMBEDDINGS = ("embed_tokens.weight", "embeddings.weight", "wte.weight")
_LIKENESS_VALUES, _LIKENESS_WITHIN = 128, 0.6
_MAX_HEAD_BYTES = 100 << 20


def with_lineage(identity: Identity, folder: Path, weights: str) -> Identity:
    """Adds the tokenizer, the lineage and the likeness. Where those cannot be read, only the same `weights` are kin."""
    with suppress(Exception):  # the files may have any form
        tokenizer, config = (json.loads((folder / name).read_bytes()) for name in ("tokenizer.json", "config.json"))
        added = {token["content"]: token["id"] for token in tokenizer.get("added_tokens", ())}
        tensors = {name: tensor for file in sorted(folder.glob("*.safetensors")) for name, tensor in _tensors(file)}
        # Training moves the last norm. Quantizing does not, though it may fold its scales into the other norms.
        norm = next(tensors[name] for name in sorted(tensors) if name.endswith(_FINAL_NORMS)).floats(0)
        shape = [config.get("text_config", config).get(key) for key in _SHAPE]
        return replace(
            identity,
            tokenizer=fingerprint(tokenizer["model"]["vocab"], added),
            lineage=fingerprint(shape, [struct.pack(">f", value)[:2].hex() for value in norm]),  # as bfloat16
            likeness=[Sample(_LIKENESS_WITHIN, _an_embedding(tensors))],
        )
    return replace(identity, tokenizer=weights, lineage=weights)


@dataclass(frozen=True)
class _Tensor:
    file: Path
    dtype: str
    shape: list[int]
    start: int
    end: int

    def row(self, index: int) -> bytes:
        size = (self.end - self.start) // math.prod(self.shape[:-1])
        with self.file.open("rb") as stream:
            stream.seek(self.start + index * size)
            row = stream.read(size)
        if len(row) < size:
            raise EOFError(self.file)
        return row

    def floats(self, index: int) -> list[float]:
        row = self.row(index)
        if self.dtype == "BF16":
            return [struct.unpack("<f", b"\0\0" + row[at : at + 2])[0] for at in range(0, len(row), 2)]
        return [value for (value,) in struct.iter_unpack({"F32": "<f", "F16": "<e"}[self.dtype], row)]


def _tensors(file: Path) -> list[tuple[str, _Tensor]]:
    with file.open("rb") as stream:
        (size,) = struct.unpack("<Q", stream.read(8))
        head: dict[str, Any] = json.loads(stream.read(min(size, _MAX_HEAD_BYTES)))
    return [
        (name, _Tensor(file, entry["dtype"], entry["shape"], *(8 + size + at for at in entry["data_offsets"])))
        for name, entry in head.items()
        if name != "__metadata__"
    ]


def _an_embedding(tensors: dict[str, _Tensor]) -> list[float]:
    """The first values of an ordinary token's embedding."""
    name = next(name for name in sorted(tensors) if name.endswith(_EMBEDDINGS) and "vis" not in name)
    table = tensors[name]
    token = table.shape[0] // 2
    if table.dtype == "U32":  # MLX packs a few bits for each value, and has a scale and a bias for each group
        scales, biases = (tensors[name.removesuffix("weight") + part].floats(token) for part in ("scales", "biases"))
        packed, width = table.row(token), _width(tensors)
        bits, group, whole = 8 * len(packed) // width, width // len(scales), int.from_bytes(packed, "little")
        values = [(whole >> bits * i) % (1 << bits) * scales[i // group] + biases[i // group] for i in range(width)]
    else:
        values = table.floats(token)
    return Sample.rounded(values[:_LIKENESS_VALUES])


def _width(tensors: dict[str, _Tensor]) -> int:
    return next(tensors[name].shape[-1] for name in sorted(tensors) if name.endswith(_FINAL_NORMS))
