"""Write the day's untrained models for vLLM.

    hf_models.py CHECKPOINT_DIR OUT_DIR SIZE        (run with vLLM's Python)

dense is a Llama of two layers, and hybrid a Qwen3.5 of four, of which the last has attention. They have
4 * SIZE heads, since vLLM prefills four times as fast on a CPU as llama.cpp does.
They take the checkpoint's tokenizer, so that prompts have their real lengths. They generate only whole words,
which are tokenized the same when they come back in the next prompt; words.json lists those tokens.
"""

import json
import math
import re
import sys
from pathlib import Path
from typing import Any

import torch
import transformers

SHAPE = {
    "intermediate_size": 512,
    "head_dim": 64,
    "max_position_embeddings": 65536,
    "initializer_range": 0.1,
    "tie_word_embeddings": False,
    "bos_token_id": 1,
    "pad_token_id": None,
}
HYBRID = {
    "num_hidden_layers": 4,
    "layer_types": ["linear_attention"] * 3 + ["full_attention"],
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}


def whole_words(tokenizer: Any) -> list[int]:
    words = ((text, token) for text, token in tokenizer.get_vocab().items() if re.fullmatch("\u0120[a-z]{3,}", text))
    return sorted(token for text, token in words if tokenizer.encode(" " + text[1:]) == [token])


if __name__ == "__main__":
    if len(sys.argv) != 4:
        sys.exit(__doc__)
    out, heads = Path(sys.argv[2]), 4 * int(sys.argv[3])
    torch.manual_seed(1)
    torch.set_grad_enabled(False)
    transformers.logging.disable_progress_bar()
    vocabulary = transformers.AutoTokenizer.from_pretrained(sys.argv[1], model_max_length=65536)
    vocabulary.chat_template = Path(__file__).with_name("template.jinja").read_text(encoding="utf-8")
    allowed = whole_words(vocabulary)
    attention = {"hidden_size": math.lcm(128, heads), "num_attention_heads": heads, "num_key_value_heads": heads}
    kinds: dict[str, tuple[str, dict[str, Any]]] = {
        "dense": ("llama", {"num_hidden_layers": 2}),
        "hybrid": ("qwen3_5_text", {**HYBRID, "linear_num_key_heads": heads, "linear_num_value_heads": heads}),
    }
    for name, (kind, layers) in kinds.items():
        ids = {"vocab_size": len(vocabulary), "eos_token_id": vocabulary.eos_token_id}
        config = transformers.AutoConfig.for_model(kind, **SHAPE, **attention, **ids, **layers)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        head = model.get_output_embeddings().weight
        kept = head[allowed]
        head.zero_()[allowed] = kept
        model.save_pretrained(out / name)
        vocabulary.save_pretrained(out / name)
    (out / "words.json").write_text(json.dumps(allowed))
