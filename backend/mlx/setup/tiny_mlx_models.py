"""Write the random models that only MLX's tests use.

    tiny_mlx_models.py MODELS_DIR     (needs mlx-lm, and dense-a there for its tokenizer)

two-tables is a DeepSeek V3.2 and hybrid-list a Falcon H1, whose layers' caches are CacheLists.
shaped-sliding has the caches of Gemma 3 27B and shaped-hybrid those of Qwen3.5 9B, at their real size.
"""

import importlib
import json
import shutil
import sys
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten

WORDS = 26 * 26  # the last tokens of the vocabulary
SMALL = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
REAL: dict[str, dict[str, Any]] = {
    "two-tables": {
        "model_type": "deepseek_v32",
        "num_key_value_heads": 2,
        "kv_lora_rank": 128,
        "q_lora_rank": 64,
        "qk_nope_head_dim": 32,
        "v_head_dim": 32,
        "index_n_heads": 8,
        "index_topk": 256,  # so that the second table decides what a longer prompt attends to
    },
    "hybrid-list": {
        "model_type": "falcon_h1",
        "num_key_value_heads": 2,
        "mamba_d_ssm": 128,
        "mamba_n_heads": 2,
        "mamba_d_state": 32,
        "key_multiplier": 1.0,
        "embedding_multiplier": 1.0,
        "tie_word_embeddings": False,
    },
}
SHAPED: dict[str, dict[str, Any]] = {
    "shaped-sliding": {
        "caches": ["sliding" if (i + 1) % 6 else "full" for i in range(62)],
        "num_key_value_heads": 16,
        "head_dim": 128,
        "sliding_window": 1024,
    },
    "shaped-hybrid": {
        "caches": ["recurrent" if (i + 1) % 4 else "full" for i in range(32)],
        "num_key_value_heads": 4,
        "head_dim": 256,
        "recurrent_shape": [32, 128, 128],
    },
}


def random_weights(config: dict[str, Any]) -> dict[str, mx.array]:
    """Attention is sharp, so that wrong KV changes the reply, and only whole words are generated."""
    module = importlib.import_module(f"mlx_lm.models.{config['model_type']}")
    weights = dict(tree_flatten(module.Model(module.ModelArgs.from_dict(config)).parameters()))
    for name, values in weights.items():
        if values.ndim > 1 and "conv1d" not in name:
            gain = 3 if "self_attn.q" in name else 1
            weights[name] = mx.random.normal(values.shape) * gain * values.shape[-1] ** -0.5
    weights["lm_head.weight"][:-WORDS] = 0
    return weights


def write(folder: Path, config: dict[str, Any], weights: dict[str, mx.array]) -> None:
    folder.mkdir(exist_ok=True)
    for file in (folder.parent / "dense-a").glob("tokenizer*"):
        shutil.copy(file, folder)
    (folder / "config.json").write_text(json.dumps(config))
    mx.save_safetensors(str(folder / "model.safetensors"), weights)


def main(models: Path) -> None:
    dense = json.loads((models / "dense-a/config.json").read_text())
    common = {key: dense[key] for key in ("vocab_size", "eos_token_id")} | {"max_position_embeddings": 131072}
    mx.random.seed(1)
    for name, own in REAL.items():
        write(models / name, common | SMALL | own, random_weights(common | SMALL | own))
    source = Path(__file__).with_name("shaped_model.py")
    for name, own in SHAPED.items():
        config = common | own | {"model_type": "llama", "model_file": source.name}
        write(models / name, config, {"logits": mx.arange(dense["vocab_size"], dtype=mx.float32)})
        shutil.copy(source, models / name)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]))
