"""Write a small random-weight Qwen3.5 with a vision tower, which vllm-mlx loads through mlx-vlm.

tiny_multimodal.py MODELS_DIR     (takes the tokenizer of dense-a there, and writes multimodal)
"""

import json
import shutil
import sys
from pathlib import Path

import mlx.core as mx
from mlx.utils import tree_flatten
from mlx_vlm.models import qwen3_5
from mlx_vlm.utils import update_module_configs

WORDS = 26 * 26  # the vocabulary's last tokens
TEXT = {
    "model_type": "qwen3_5_text",
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "full_attention_interval": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 64,
    "linear_num_value_heads": 2,
    "linear_num_key_heads": 1,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "linear_conv_kernel_dim": 4,
    "rms_norm_eps": 1e-6,
    "max_position_embeddings": 32768,
    "tie_word_embeddings": False,
}
ROPE = {"type": "default", "mrope_section": [3, 3, 2], "rope_theta": 100000, "partial_rotary_factor": 0.25}
VISION = {"model_type": "qwen3_5", "depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2}


def write(source: Path, out: Path) -> None:
    dense = json.loads((source / "config.json").read_text())
    config = {
        "architectures": ["Qwen3_5ForConditionalGeneration"],
        "model_type": "qwen3_5",
        "eos_token_id": dense["eos_token_id"],
        "text_config": TEXT | {"vocab_size": dense["vocab_size"], "rope_parameters": ROPE},
        "vision_config": VISION | {"out_hidden_size": TEXT["hidden_size"], "deepstack_visual_indexes": []},
    }
    out.mkdir(exist_ok=True)
    (out / "config.json").write_text(json.dumps(config))
    (out / "preprocessor_config.json").write_text(json.dumps({"processor_class": "Qwen3VLProcessor"}))
    for file in source.glob("tokenizer*"):
        shutil.copy(file, out)
    mx.random.seed(1)
    settings = update_module_configs(qwen3_5.ModelConfig.from_dict(config), qwen3_5, config, ["text", "vision"])
    weights = dict(tree_flatten(qwen3_5.Model(settings).parameters()))
    weights["language_model.lm_head.weight"][:-WORDS] = 0  # only whole words are ever generated
    mx.save_safetensors(str(out / "model.safetensors"), weights, {"format": "mlx"})


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    write(Path(sys.argv[1]) / "dense-a", Path(sys.argv[1]) / "multimodal")
