#!/usr/bin/env python3
"""Write small random-weight Hugging Face models that vLLM and mlx-lm load.

    tiny_hf_models.py OUT_DIR     (needs numpy, safetensors and tokenizers)

dense-a and dense-b have one shape and different weights. sliding mixes full and
sliding-window attention, and hybrid attention and convolutions. Their greedy
output is nonsense that depends on the whole prompt, so wrong KV changes it.
Each " xy" (a space and two letters) is exactly one token.
"""

import json
import string
import sys
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

DIM, HEADS, KV_HEADS, HEAD_DIM, FFN, LAYERS = 256, 4, 2, 64, 512, 4
KV_DIM = KV_HEADS * HEAD_DIM
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
LETTERS = string.ascii_lowercase
SPACE = "\u0120"  # how byte-level BPE spells a space
CONTROL = ["<|im_start|>", "<|im_end|>"]
STARTS = [(SPACE, a) for a in LETTERS]
WORDS = [(SPACE + a, b) for a in LETTERS for b in LETTERS]
VOCAB = CONTROL + sorted(pre_tokenizers.ByteLevel.alphabet()) + [a + b for a, b in STARTS + WORDS]

VARIANTS: dict[str, dict[str, object]] = {
    "dense-a": {},
    "dense-b": {},
    "sliding": {"layer_types": ["sliding_attention", "full_attention"] * 2, "sliding_window": 128},
    "hybrid": {
        "architectures": ["Lfm2ForCausalLM"],
        "model_type": "lfm2",
        "layer_types": ["conv", "full_attention"] * 2,
        "tie_word_embeddings": True,
        "norm_eps": 1e-5,
        "conv_bias": False,
        "conv_L_cache": 3,
        "block_dim": DIM,
        "block_ff_dim": FFN,
        "block_multiple_of": 256,
        "block_ffn_dim_multiplier": 1.0,
        "block_auto_adjust_ff_dim": False,
    },
}
LFM2_NAMES = {
    "input_layernorm": "operator_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.o_proj": "self_attn.out_proj",
    "mlp.gate_proj": "feed_forward.w1",
    "mlp.up_proj": "feed_forward.w3",
    "mlp.down_proj": "feed_forward.w2",
}


def write_tokenizer(out: Path) -> None:
    tokenizer = Tokenizer(models.BPE({token: i for i, token in enumerate(VOCAB)}, STARTS + WORDS))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(CONTROL)
    tokenizer.save(str(out / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|im_end|>", "chat_template": CHATML}
    (out / "tokenizer_config.json").write_text(json.dumps(settings))


def write_config(out: Path, variant: dict[str, object]) -> None:
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "dtype": "float32",
        "vocab_size": len(VOCAB),
        "hidden_size": DIM,
        "intermediate_size": FFN,
        "num_hidden_layers": LAYERS,
        "num_attention_heads": HEADS,
        "num_key_value_heads": KV_HEADS,
        "max_position_embeddings": 32768,
        "rms_norm_eps": 1e-5,
        "tie_word_embeddings": False,
        "eos_token_id": VOCAB.index("<|im_end|>"),
    }
    (out / "config.json").write_text(json.dumps(config | variant))


def write_weights(out: Path, seed: int, hybrid: bool) -> None:
    rng = np.random.default_rng(seed)

    def random(rows: int, columns: int, scale: float = 0) -> np.ndarray:
        return (rng.standard_normal((rows, columns)) * (scale or columns**-0.5)).astype(np.float32)

    head = random(len(VOCAB), DIM, 0.2)
    head[: -len(WORDS)] = 0  # only whole words are ever generated
    ones, sharp = np.ones(DIM, np.float32), 2 * DIM**-0.5
    weights = {"model.embed_tokens": random(len(VOCAB), DIM, 0.3), "model.norm": ones, "lm_head": head}
    if hybrid:  # its embeddings are its head too; the final norm's signs keep it from echoing its input
        embeddings = random(len(VOCAB), DIM, 0.2)
        embeddings[: -len(WORDS)] *= 0.1
        weights = {"model.embed_tokens": embeddings, "model.embedding_norm": np.sign(random(1, DIM)[0])}
    for i in range(LAYERS):
        layer = {
            "input_layernorm": ones,
            "post_attention_layernorm": ones,
            "self_attn.q_proj": random(DIM, DIM, sharp),
            "self_attn.k_proj": random(KV_DIM, DIM, sharp),
            "self_attn.v_proj": random(KV_DIM, DIM),
            "self_attn.o_proj": random(DIM, DIM),
            "mlp.gate_proj": random(FFN, DIM),
            "mlp.up_proj": random(FFN, DIM),
            "mlp.down_proj": random(DIM, FFN),
        }
        if hybrid:
            layer = {LFM2_NAMES.get(name, name): values for name, values in layer.items()}
            if i % 2:
                layer |= {f"self_attn.{part}_layernorm": 2 * ones[:HEAD_DIM] for part in "qk"}
            else:
                layer = {name: values for name, values in layer.items() if not name.startswith("self_attn")}
                layer["conv.conv"] = random(DIM, 3).reshape(DIM, 1, 3)
                layer |= {"conv.in_proj": random(3 * DIM, DIM), "conv.out_proj": random(DIM, DIM)}
        weights |= {f"model.layers.{i}.{name}": values for name, values in layer.items()}
    save_file({f"{name}.weight": values for name, values in weights.items()}, out / "model.safetensors")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    for seed, name in enumerate(VARIANTS, start=1):
        folder = Path(sys.argv[1]) / name
        folder.mkdir(parents=True, exist_ok=True)
        write_config(folder, VARIANTS[name])
        write_tokenizer(folder)
        write_weights(folder, seed, hybrid=name == "hybrid")
