"""Convert a SmolLM2 checkpoint, or the language model of a SmolVLM one, to a Q8_0 GGUF file.

    smollm_to_gguf.py CHECKPOINT_DIR OUT_FILE        (needs numpy and gguf)

llama.cpp's own converter needs PyTorch and is not in its packages.
The weights are quantized, as people run them: f16 prefills more slowly on a CPU, which would flatter a cache.
"""

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray
from tiny_models import save

Weights = NDArray[np.float32]
VISION = ("model.vision_model.", "model.connector.")


def read_json(path: Path) -> Any:
    return json.loads(path.read_text(encoding="utf-8"))


def read_tensors(path: Path) -> Iterator[tuple[str, Weights]]:
    """Read bfloat16 safetensors, which that library cannot hand to numpy."""
    raw = np.memmap(path, np.uint8, "r")
    data_at = 8 + int.from_bytes(raw[:8].tobytes(), "little")
    index = json.loads(raw[8:data_at].tobytes())
    index.pop("__metadata__", None)
    for name, entry in index.items():
        if entry["dtype"] != "BF16":
            sys.exit(f"{path}: {name} is {entry['dtype']}, and only BF16 is converted")
        start, end = entry["data_offsets"]
        high_halves = raw[data_at + start : data_at + end].view("<u2").astype(np.uint32)
        yield name, np.left_shift(high_halves, 16).view(np.float32).reshape(entry["shape"])


def interleave(rows: Weights, heads: int) -> Weights:
    """llama.cpp rotates neighbouring rows of a head; transformers pairs its two halves."""
    return rows.reshape(heads, 2, -1, rows.shape[1]).swapaxes(1, 2).reshape(rows.shape)


def add_shape(out: gguf.GGUFWriter, config: dict[str, Any]) -> None:
    out.add_name("SmolLM2")
    out.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0)
    out.add_context_length(config["max_position_embeddings"])
    out.add_embedding_length(config["hidden_size"])
    out.add_block_count(config["num_hidden_layers"])
    out.add_feed_forward_length(config["intermediate_size"])
    out.add_head_count(config["num_attention_heads"])
    out.add_head_count_kv(config["num_key_value_heads"])
    out.add_layer_norm_rms_eps(config["rms_norm_eps"])
    out.add_rope_freq_base(config["rope_theta"])


def add_tokenizer(out: gguf.GGUFWriter, checkpoint: Path, config: dict[str, Any]) -> None:
    tokenizer = read_json(checkpoint / "tokenizer.json")
    settings = read_json(checkpoint / "tokenizer_config.json")
    ids = tokenizer["model"]["vocab"] | {token["content"]: token["id"] for token in tokenizer["added_tokens"]}
    tokens = sorted(ids, key=ids.get)
    special = {token["content"] for token in tokenizer["added_tokens"] if token["special"]}
    out.add_tokenizer_model("gpt2")
    out.add_tokenizer_pre("smollm")
    out.add_token_list(tokens)
    out.add_token_types([gguf.TokenType.CONTROL if t in special else gguf.TokenType.NORMAL for t in tokens])
    out.add_token_merges([m if isinstance(m, str) else " ".join(m) for m in tokenizer["model"]["merges"]])
    out.add_bos_token_id(config["bos_token_id"])
    out.add_eos_token_id(ids[settings["eos_token"]])
    out.add_add_bos_token(False)
    out.add_chat_template(settings["chat_template"])


def convert(checkpoint: Path, path: Path) -> None:
    config = read_json(checkpoint / "config.json")
    config = config.get("text_config", config)
    out = gguf.GGUFWriter(path, "llama")
    add_shape(out, config)
    add_tokenizer(out, checkpoint, config)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, weights in read_tensors(checkpoint / "model.safetensors"):
        if name.startswith(VISION):
            continue
        if name.endswith("q_proj.weight"):
            weights = interleave(weights, config["num_attention_heads"])
        elif name.endswith("k_proj.weight"):
            weights = interleave(weights, config["num_key_value_heads"])
        renamed = names.get_name(name.replace(".text_model", ""), try_suffixes=(".weight",))
        if renamed is None:
            sys.exit(f"{checkpoint}: {name} is no tensor of a Llama model")
        kind = gguf.GGMLQuantizationType.Q8_0 if weights.ndim > 1 else gguf.GGMLQuantizationType.F32
        out.add_tensor(renamed, gguf.quantize(weights, kind), raw_dtype=kind)
    save(out)


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    convert(Path(sys.argv[1]), Path(sys.argv[2]))
