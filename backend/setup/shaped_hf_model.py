"""Write a Hugging Face Llama with random weights, to time restores without a download.

    shaped_hf_model.py thin|8b OUT_DIR     (needs numpy, safetensors and tokenizers)

thin has 16 KiB of KV a token in float32, and hardly any other work, so a CPU can prefill 16K tokens.
8b has the layers of Llama 3.1 8B in float16: 128 KiB a token, and 14 GB of weights.
Both have the vocabulary of tiny_hf_models.py.
"""

import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
from safetensors.numpy import save_file
from tiny_hf_models import VOCAB, WORDS, write_config, write_tokenizer


class Shape(NamedTuple):
    layers: int
    dim: int
    heads: int
    kv_heads: int
    ffn: int
    dtype: str


SHAPES = {"thin": Shape(16, 128, 2, 2, 256, "float32"), "8b": Shape(32, 4096, 32, 8, 14336, "float16")}


def write_weights(out: Path, shape: Shape) -> None:
    """Writes a file for each layer, so that only one is in memory."""
    rng, dim, kv_dim = np.random.default_rng(1), shape.dim, shape.dim // shape.heads * shape.kv_heads

    def random(rows: int, columns: int, gain: float = 1) -> np.ndarray:
        return (rng.standard_normal((rows, columns), np.float32) * (gain * columns**-0.5)).astype(shape.dtype)

    def save(file: str, prefix: str, weights: dict[str, np.ndarray]) -> None:
        save_file({f"{prefix}{name}.weight": values for name, values in weights.items()}, out / f"{file}.safetensors")

    ones, head = np.ones(dim, shape.dtype), random(len(VOCAB), dim, 3)
    head[: -len(WORDS)] = 0  # only whole words are ever generated
    save("ends", "", {"model.embed_tokens": random(len(VOCAB), dim, 4), "model.norm": ones, "lm_head": head})
    for i in range(shape.layers):
        layer = {
            "input_layernorm": ones,
            "post_attention_layernorm": ones,
            "self_attn.q_proj": random(dim, dim, 2),
            "self_attn.k_proj": random(kv_dim, dim, 2),
            "self_attn.v_proj": random(kv_dim, dim),
            "self_attn.o_proj": random(dim, dim),
            "mlp.gate_proj": random(shape.ffn, dim),
            "mlp.up_proj": random(shape.ffn, dim),
            "mlp.down_proj": random(dim, shape.ffn),
        }
        save(f"layer-{i}", f"model.layers.{i}.", layer)


if __name__ == "__main__":
    if len(sys.argv) != 3 or sys.argv[1] not in SHAPES:
        sys.exit(__doc__)
    chosen, folder = SHAPES[sys.argv[1]], Path(sys.argv[2])
    folder.mkdir(parents=True, exist_ok=True)
    sizes = {"hidden_size": chosen.dim, "intermediate_size": chosen.ffn, "num_hidden_layers": chosen.layers}
    heads = {"num_attention_heads": chosen.heads, "num_key_value_heads": chosen.kv_heads}
    write_config(folder, {"dtype": chosen.dtype, **sizes, **heads})
    write_tokenizer(folder)
    write_weights(folder, chosen)
