"""Write the day's untrained models for llama.cpp: those of hf_models.py, which comes first, with SIZE heads.

    gguf_models.py CHECKPOINT_DIR OUT_DIR SIZE        (needs numpy and gguf, and backend/llamacpp/setup on its path)

other is the model of the swap: a dense one with other weights.
"""

import sys
from pathlib import Path

import gguf
import numpy as np
from smollm_to_gguf import add_tokenizer, read_json
from tiny_models import HEAD_DIM, Model, save


class DayModel(Model):
    def __init__(self, checkpoint: Path, path: Path, like: str, heads: int, seed: int):
        self.config = config = read_json(path.parent / like / "config.json")
        self.heads, self.dim, self.kv_dim, self.ffn = heads, heads * HEAD_DIM, heads * HEAD_DIM, 4 * heads * HEAD_DIM
        self.rng = np.random.default_rng(seed)
        self.w = w = gguf.GGUFWriter(path, "llama" if like == "dense" else "qwen35")
        w.add_context_length(config["max_position_embeddings"])
        w.add_embedding_length(self.dim)
        w.add_block_count(config["num_hidden_layers"])
        w.add_feed_forward_length(self.ffn)
        w.add_head_count(heads)
        w.add_head_count_kv(heads)
        w.add_layer_norm_rms_eps(1e-5)
        add_tokenizer(w, checkpoint, config)
        del w.kv_data[0][gguf.Keys.Tokenizer.CHAT_TEMPLATE]
        w.add_chat_template(Path(__file__).with_name("template.jinja").read_text(encoding="utf-8"))
        self.random("token_embd", config["vocab_size"], self.dim, scale=0.3)
        head, words = np.zeros((config["vocab_size"], self.dim), np.float16), read_json(path.parent / "words.json")
        head[words] = self.rng.standard_normal((len(words), self.dim)) * 0.2
        w.add_tensor("output.weight", head)
        self.norm("output_norm")

    def dense(self) -> None:
        for i in range(self.config["num_hidden_layers"]):
            self.attention(self.block(i))
        save(self.w)

    def hybrid(self) -> None:
        width = self.config["linear_key_head_dim"]
        inner = self.heads * width
        self.w.add_rope_dimension_sections([11, 11, 10, 0])
        self.w.add_uint32("qwen35.full_attention_interval", 4)
        self.w.add_uint32("qwen35.ssm.group_count", self.heads)
        self.state_space(kernel=4, inner=inner, state=width, rank=self.heads)
        matrices = {"attn_qkv": 3 * inner, "attn_gate": inner, "ssm_beta": self.heads, "ssm_alpha": self.heads}
        for i, kind in enumerate(self.config["layer_types"]):
            blk = self.block(i, ffn_norm="post_attention_norm")
            if kind == "full_attention":
                self.attention(blk, qk_norm=True, gated=True)
                continue
            for name, rows in matrices.items():
                self.random(f"{blk}.{name}", rows, self.dim)
            self.random(f"{blk}.ssm_conv1d", 3 * inner, 4, dtype=np.float32)
            self.random(f"{blk}.ssm_out", self.dim, inner)
            self.constant(f"{blk}.ssm_dt.bias", self.heads, 0)
            self.constant(f"{blk}.ssm_a", self.heads, -0.01)
            self.norm(f"{blk}.ssm_norm", width)
        save(self.w)


if __name__ == "__main__":
    if len(sys.argv) != 4:
        sys.exit(__doc__)
    source, folder, size = Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3])
    DayModel(source, folder / "dense.gguf", "dense", size, seed=1).dense()
    DayModel(source, folder / "other.gguf", "dense", size, seed=2).dense()
    DayModel(source, folder / "hybrid.gguf", "hybrid", size, seed=3).hybrid()
