"""Write the day's untrained models for llama.cpp, in the shapes that hf_models.py has written.

    gguf_models.py CHECKPOINT_DIR OUT_DIR        (needs numpy and gguf, and backend/llamacpp/setup on its path)

other is the model of the swap: a dense one with other weights.
"""

import sys
from pathlib import Path

import gguf
import numpy as np
from smollm_to_gguf import add_tokenizer, read_json
from tiny_models import Model, save


class DayModel(Model):
    def __init__(self, checkpoint: Path, out: Path, name: str, like: str, seed: int):
        self.config = config = read_json(out / like / "config.json")
        self.dim, self.kv_dim, self.ffn = config["hidden_size"], config["head_dim"], config["intermediate_size"]
        self.rng = np.random.default_rng(seed)
        self.w = w = gguf.GGUFWriter(out / f"{name}.gguf", "llama" if like == "dense" else "qwen35")
        w.add_context_length(config["max_position_embeddings"])
        w.add_embedding_length(self.dim)
        w.add_block_count(config["num_hidden_layers"])
        w.add_feed_forward_length(self.ffn)
        w.add_head_count(1)
        w.add_head_count_kv(1)
        w.add_layer_norm_rms_eps(1e-5)
        add_tokenizer(w, checkpoint, config)
        del w.kv_data[0][gguf.Keys.Tokenizer.CHAT_TEMPLATE]
        w.add_chat_template(Path(__file__).with_name("template.jinja").read_text(encoding="utf-8"))
        self.random("token_embd", config["vocab_size"], self.dim, scale=0.3)
        head, words = np.zeros((config["vocab_size"], self.dim), np.float16), read_json(out / "words.json")
        head[words] = self.rng.standard_normal((len(words), self.dim)) * 0.2
        w.add_tensor("output.weight", head)
        self.norm("output_norm")

    def dense(self) -> None:
        for i in range(self.config["num_hidden_layers"]):
            self.attention(self.block(i))
        save(self.w)

    def hybrid(self) -> None:
        width = self.config["linear_key_head_dim"]
        self.w.add_rope_dimension_sections([11, 11, 10, 0])
        self.w.add_uint32("qwen35.full_attention_interval", 4)
        self.w.add_uint32("qwen35.ssm.group_count", 1)
        self.state_space(kernel=4, inner=width, state=width, rank=1)
        matrices = {"attn_qkv": 3 * width, "attn_gate": width, "ssm_beta": 1, "ssm_alpha": 1}
        for i, kind in enumerate(self.config["layer_types"]):
            blk = self.block(i, ffn_norm="post_attention_norm")
            if kind == "full_attention":
                self.attention(blk, qk_norm=True, gated=True)
                continue
            for name, rows in matrices.items():
                self.random(f"{blk}.{name}", rows, self.dim)
            self.random(f"{blk}.ssm_conv1d", 3 * width, 4, dtype=np.float32)
            self.random(f"{blk}.ssm_out", self.dim, width)
            self.constant(f"{blk}.ssm_dt.bias", 1, 0)
            self.constant(f"{blk}.ssm_a", 1, -0.01)
            self.norm(f"{blk}.ssm_norm", width)
        save(self.w)


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    source, folder = Path(sys.argv[1]), Path(sys.argv[2])
    DayModel(source, folder, "dense", "dense", seed=1).dense()
    DayModel(source, folder, "other", "dense", seed=2).dense()
    DayModel(source, folder, "hybrid", "hybrid", seed=3).hybrid()
