"""Write small random-weight GGUF models that a stock llama-server loads.

    tiny_models.py OUT_DIR        (needs numpy and gguf)

dense-a and dense-b have one shape and different weights, sliding has a
128-token window, hybrid mixes attention with recurrent layers. Their greedy
output is nonsense that depends on the whole prompt, so wrong KV changes it.
Each " xy" (a space and two letters) is exactly one token.
dense-a-lora is a LoRA adapter that changes dense-a's KV and replies.
qwen35 is a hybrid whose positions have three dimensions, and recurrent has no attention.
two-tables is a DeepSeek V3.2, which picks the tokens that it attends to by a second table of keys.
projector gives any of them images as Gemma 3 sees them, and qwen35-projector as Qwen-VL does.
"""

import string
import sys
from pathlib import Path

import gguf
import numpy as np

DIM, HEADS, KV_HEADS, HEAD_DIM, FFN = 256, 4, 2, 64, 512
KV_DIM = KV_HEADS * HEAD_DIM
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
LETTERS = string.ascii_lowercase
CONTROL = ["<unk>", "<s>", "</s>", "<|im_start|>", "<|im_end|>"]
BYTES = [f"<0x{i:02X}>" for i in range(256)]
PARTS = ["\u2581", *LETTERS, *("\u2581" + a for a in LETTERS)]
WORDS = ["\u2581" + a + b for a in LETTERS for b in LETTERS]
VOCAB = CONTROL + BYTES + PARTS + WORDS


class Model:
    dim, heads, kv_dim, ffn = DIM, HEADS, KV_DIM, FFN

    def __init__(self, path: Path, arch: str, layers: int, seed: int, embed_scale: float = 0.3):
        self.rng = np.random.default_rng(seed)
        self.w = w = gguf.GGUFWriter(path, arch)
        w.add_context_length(32768)
        w.add_embedding_length(self.dim)
        w.add_block_count(layers)
        w.add_feed_forward_length(self.ffn)
        w.add_head_count(self.heads)
        w.add_layer_norm_rms_eps(1e-5)
        w.add_tokenizer_model("llama")
        w.add_token_list([t.encode() for t in VOCAB])
        w.add_token_scores([float(len(t)) for t in VOCAB])
        w.add_token_types([2, 3, 3, 3, 3] + [6] * len(BYTES) + [1] * len(PARTS + WORDS))
        w.add_unk_token_id(0)
        w.add_bos_token_id(1)
        w.add_eos_token_id(4)
        w.add_add_bos_token(False)
        w.add_add_space_prefix(False)
        w.add_chat_template(CHATML)
        self.random("token_embd", len(VOCAB), self.dim, scale=embed_scale)
        head = self.rng.standard_normal((len(VOCAB), self.dim)) * 0.2
        head[: -len(WORDS)] = 0  # only whole words are ever generated
        w.add_tensor("output.weight", head.astype(np.float16))

    def random(self, name: str, *shape: int, scale: float = 0, dtype: type = np.float16) -> None:
        values = self.rng.standard_normal(shape) * (scale or shape[-1] ** -0.5)
        self.w.add_tensor(f"{name}.weight", values.astype(dtype))

    def constant(self, name: str, size: int, value: float) -> None:
        self.w.add_tensor(name, np.full(size, value, np.float32))

    def norm(self, name: str, size: int = 0) -> None:
        self.constant(f"{name}.weight", size or self.dim, 1)

    def attention(self, blk: str, qk_norm: bool = False, gated: bool = False) -> None:
        sharp = 2 * self.dim**-0.5
        self.random(f"{blk}.attn_q", self.dim * (1 + gated), self.dim, scale=sharp)
        self.random(f"{blk}.attn_k", self.kv_dim, self.dim, scale=sharp)
        self.random(f"{blk}.attn_v", self.kv_dim, self.dim)
        self.random(f"{blk}.attn_output", self.dim, self.dim)
        if qk_norm:
            self.norm(f"{blk}.attn_q_norm", HEAD_DIM)
            self.norm(f"{blk}.attn_k_norm", HEAD_DIM)

    def state_space(self, kernel: int, inner: int, state: int, rank: int) -> None:
        self.w.add_ssm_conv_kernel(kernel)
        self.w.add_ssm_inner_size(inner)
        self.w.add_ssm_state_size(state)
        self.w.add_ssm_time_step_rank(rank)

    def block(self, index: int, ffn_norm: str = "ffn_norm") -> str:
        blk = f"blk.{index}"
        self.norm(f"{blk}.attn_norm")
        self.norm(f"{blk}.{ffn_norm}")
        self.random(f"{blk}.ffn_gate", self.ffn, self.dim)
        self.random(f"{blk}.ffn_up", self.ffn, self.dim)
        self.random(f"{blk}.ffn_down", self.dim, self.ffn)
        return blk


def save(w: gguf.GGUFWriter) -> None:
    w.write_header_to_file()
    w.write_kv_data_to_file()
    w.write_tensors_to_file()
    w.close()


def dense(path: Path, seed: int) -> None:
    m = Model(path, "llama", 4, seed)
    m.w.add_head_count_kv(KV_HEADS)
    m.norm("output_norm")
    for i in range(4):
        m.attention(m.block(i))
    save(m.w)


def lora(path: Path) -> None:
    rank, rng = 4, np.random.default_rng(5)
    w = gguf.GGUFWriter(path, "llama")
    w.add_type(gguf.GGUFType.ADAPTER)
    w.add_string(gguf.Keys.Adapter.TYPE, "lora")
    w.add_float32(gguf.Keys.Adapter.LORA_ALPHA, rank)
    for i in range(4):
        for target in (f"blk.{i}.attn_k.weight", f"blk.{i}.attn_v.weight"):
            w.add_tensor(f"{target}.lora_a", rng.normal(0, DIM**-0.5, (rank, DIM)).astype(np.float32))
            w.add_tensor(f"{target}.lora_b", rng.normal(0, rank**-0.5, (KV_DIM, rank)).astype(np.float32))
    save(w)


def sliding(path: Path) -> None:
    m = Model(path, "gemma3", 6, seed=3, embed_scale=0.03)
    m.w.add_head_count_kv(KV_HEADS)
    m.w.add_key_length(HEAD_DIM)
    m.w.add_value_length(HEAD_DIM)
    m.w.add_sliding_window(128)
    m.norm("output_norm")
    for i in range(6):
        blk = m.block(i)
        m.attention(blk, qk_norm=True)
        m.norm(f"{blk}.post_attention_norm")
        m.norm(f"{blk}.post_ffw_norm")
    save(m.w)


def hybrid(path: Path) -> None:
    m = Model(path, "lfm2", 4, seed=4)
    m.w.add_head_count_kv([0, KV_HEADS, 0, KV_HEADS])
    m.w.add_uint32("lfm2.shortconv.l_cache", 3)
    m.norm("token_embd_norm")
    for i in range(4):
        blk = m.block(i)
        if i % 2:
            m.attention(blk, qk_norm=True)
        else:
            m.random(f"{blk}.shortconv.conv", DIM, 3, dtype=np.float32)
            m.random(f"{blk}.shortconv.in_proj", 3 * DIM, DIM)
            m.random(f"{blk}.shortconv.out_proj", DIM, DIM)
    save(m.w)


def qwen35(path: Path) -> None:
    heads, width, kernel = 2, 32, 4
    m = Model(path, "qwen35", 4, seed=6)
    m.w.add_head_count_kv(KV_HEADS)
    m.w.add_rope_dimension_sections([11, 11, 10, 0])
    m.w.add_uint32("qwen35.full_attention_interval", 2)
    m.state_space(kernel, inner=heads * width, state=width, rank=heads)
    m.w.add_uint32("qwen35.ssm.group_count", heads)
    m.norm("output_norm")
    for i in range(4):
        blk = m.block(i, ffn_norm="post_attention_norm")
        if i % 2:
            m.attention(blk, qk_norm=True, gated=True)
            continue
        m.random(f"{blk}.attn_qkv", 3 * heads * width, DIM)
        m.random(f"{blk}.attn_gate", heads * width, DIM)
        m.random(f"{blk}.ssm_conv1d", 3 * heads * width, kernel, dtype=np.float32)
        m.constant(f"{blk}.ssm_dt.bias", heads, 0)
        m.constant(f"{blk}.ssm_a", heads, -0.01)
        m.random(f"{blk}.ssm_beta", heads, DIM)
        m.random(f"{blk}.ssm_alpha", heads, DIM)
        m.norm(f"{blk}.ssm_norm", width)
        m.random(f"{blk}.ssm_out", DIM, heads * width)
    save(m.w)


def recurrent(path: Path) -> None:
    inner, state, rank, kernel = 2 * DIM, 16, 16, 4
    m = Model(path, "mamba", 2, seed=7)
    m.state_space(kernel, inner, state, rank)
    m.norm("output_norm")
    for blk in ("blk.0", "blk.1"):
        m.norm(f"{blk}.attn_norm")
        m.random(f"{blk}.ssm_in", 2 * inner, DIM)
        m.random(f"{blk}.ssm_conv1d", inner, kernel, dtype=np.float32)
        m.constant(f"{blk}.ssm_conv1d.bias", inner, 0)
        m.random(f"{blk}.ssm_x", rank + 2 * state, inner)
        m.random(f"{blk}.ssm_dt", inner, rank)
        m.constant(f"{blk}.ssm_dt.bias", inner, 0)
        m.w.add_tensor(f"{blk}.ssm_a", np.full((inner, state), -0.005, np.float32))
        m.constant(f"{blk}.ssm_d", inner, 1)
        m.random(f"{blk}.ssm_out", DIM, inner)
    save(m.w)


def two_tables(path: Path) -> None:
    latent, rope, plain, index_heads, index_width = 128, 64, 32, 8, 128
    m = Model(path, "deepseek32", 2, seed=11)
    m.w.add_head_count_kv(1)
    m.w.add_rope_dimension_count(rope)
    attention = {"q_lora_rank": latent, "kv_lora_rank": latent, "key_length": latent + rope, "value_length": latent}
    attention |= {"key_length_mla": plain + rope, "value_length_mla": HEAD_DIM}
    attention |= {"indexer.head_count": index_heads, "indexer.key_length": index_width, "indexer.top_k": 256}
    for key, value in attention.items():
        m.w.add_uint32(f"deepseek32.attention.{key}", value)
    m.w.add_leading_dense_block_count(2)  # so no layer has experts, but the engine asks for their sizes
    for key in ("count", "used_count", "shared_count", "feed_forward_length", "gating_func"):
        m.w.add_uint32(f"deepseek32.expert_{key}", 1)
    m.norm("output_norm")
    for i in range(2):
        blk = m.block(i)
        for name in ("attn_q_a_norm", "attn_kv_a_norm"):
            m.norm(f"{blk}.{name}", latent)
        m.random(f"{blk}.attn_q_a", latent, DIM)
        m.random(f"{blk}.attn_q_b", HEADS * (plain + rope), latent, scale=4 * latent**-0.5)
        m.random(f"{blk}.attn_kv_a_mqa", latent + rope, DIM)
        m.random(f"{blk}.attn_k_b", HEADS, latent, plain, scale=latent**-0.5)
        m.random(f"{blk}.attn_v_b", HEADS, HEAD_DIM, latent)
        m.random(f"{blk}.attn_output", DIM, HEADS * HEAD_DIM)
        m.norm(f"{blk}.indexer.k_norm", index_width)
        m.constant(f"{blk}.indexer.k_norm.bias", index_width, 0)
        m.random(f"{blk}.indexer.proj", index_heads, DIM, dtype=np.float32)
        m.random(f"{blk}.indexer.attn_k", index_width, DIM)
        m.random(f"{blk}.indexer.attn_q_b", index_heads * index_width, latent)
    save(m.w)


def projector(path: Path, kind: str, seed: int) -> None:
    width, patch, side = 32, 8, 256
    rng, w = np.random.default_rng(seed), gguf.GGUFWriter(path, "clip")
    w.add_bool("clip.has_vision_encoder", True)
    w.add_bool("clip.use_gelu", True)
    w.add_string("clip.projector_type", kind)
    sizes = {"image_size": side, "patch_size": patch, "embedding_length": width, "feed_forward_length": 2 * width}
    for key, value in (sizes | {"projection_dim": DIM, "block_count": 1, "attention.head_count": 2}).items():
        w.add_uint32(f"clip.vision.{key}", value)
    w.add_float32("clip.vision.attention.layer_norm_epsilon", 1e-6)
    for key in ("mean", "std"):
        w.add_array(f"clip.vision.image_{key}", [0.5] * 3)

    def random(name: str, *shape: int) -> None:
        w.add_tensor(name, (rng.standard_normal(shape) / 5).astype(np.float32))

    def layer(name: str, *shape: int) -> None:
        random(f"{name}.weight", *shape)
        random(f"{name}.bias", shape[0])

    for name in ("blk.0.ln1", "blk.0.ln2", "post_ln"):
        layer(f"v.{name}", width)
    for name in ("q", "k", "v", "out"):
        layer(f"v.blk.0.attn_{name}", width, width)
    layer("v.blk.0.ffn_up", 2 * width, width)
    layer("v.blk.0.ffn_down", width, 2 * width)
    random("v.patch_embd.weight", width, 3, patch, patch)
    if kind == "gemma3":
        random("v.position_embd.weight", (side // patch) ** 2, width)
        random("mm.soft_emb_norm.weight", width)
        random("mm.input_projection.weight", width, DIM)
    else:
        random("v.patch_embd.weight.1", width, 3, patch, patch)
        layer("mm.0", 4 * width, 4 * width)
        layer("mm.2", DIM, 4 * width)
    save(w)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    out = Path(sys.argv[1])
    out.mkdir(parents=True, exist_ok=True)
    dense(out / "dense-a.gguf", seed=1)
    dense(out / "dense-b.gguf", seed=2)
    lora(out / "dense-a-lora.gguf")
    sliding(out / "sliding.gguf")
    hybrid(out / "hybrid.gguf")
    qwen35(out / "qwen35.gguf")
    recurrent(out / "recurrent.gguf")
    two_tables(out / "two-tables.gguf")
    projector(out / "projector.gguf", "gemma3", seed=8)
    projector(out / "projector-b.gguf", "gemma3", seed=9)
    projector(out / "qwen35-projector.gguf", "qwen2vl_merger", seed=10)
