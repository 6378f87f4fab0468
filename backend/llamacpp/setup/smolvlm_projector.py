"""Convert the image encoder of a SmolVLM checkpoint to a GGUF file for --mmproj.

    smolvlm_projector.py CHECKPOINT_DIR OUT_FILE        (needs numpy and gguf)

An image is cut into at most four tiles and an overview, where the makers use sixteen, to spare a CPU.
"""

import sys
from pathlib import Path

import gguf
import numpy as np
from smollm_to_gguf import VISION, read_json, read_tensors
from tiny_models import save

RENAMED = {
    "model.connector.modality_projection.proj": "mm.model.fc",
    "model.vision_model": "v",
    "embeddings.patch_embedding": "patch_embd",
    "embeddings.position_embedding": "position_embd",
    "post_layernorm": "post_ln",
    "encoder.layers": "blk",
    "layer_norm": "ln",
    "self_attn.": "attn_",
    "_proj": "",
    "mlp.fc1": "ffn_up",
    "mlp.fc2": "ffn_down",
}


def convert(checkpoint: Path, path: Path) -> None:
    config = read_json(checkpoint / "config.json")
    vision = config["vision_config"]
    out = gguf.GGUFWriter(path, "clip")
    out.add_bool("clip.has_vision_encoder", True)
    out.add_bool("clip.use_gelu", True)
    out.add_string("clip.projector_type", "idefics3")
    for key, value in {
        "image_size": vision["image_size"],
        "preproc_image_size": 2 * vision["image_size"],
        "patch_size": vision["patch_size"],
        "embedding_length": vision["hidden_size"],
        "feed_forward_length": vision["intermediate_size"],
        "block_count": vision["num_hidden_layers"],
        "attention.head_count": vision["num_attention_heads"],
        "projection_dim": config["text_config"]["hidden_size"],
        "projector.scale_factor": config["scale_factor"],
    }.items():
        out.add_uint32(f"clip.vision.{key}", value)
    out.add_float32("clip.vision.attention.layer_norm_epsilon", vision["layer_norm_eps"])
    for key in ("mean", "std"):
        out.add_array(f"clip.vision.image_{key}", [0.5] * 3)
    for name, weights in read_tensors(checkpoint / "model.safetensors"):
        if name.startswith(VISION):
            for old, new in RENAMED.items():
                name = name.replace(old, new)
            out.add_tensor(name, weights.astype(np.float16) if weights.ndim == 2 and "_embd" not in name else weights)
    save(out)


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    convert(Path(sys.argv[1]), Path(sys.argv[2]))
