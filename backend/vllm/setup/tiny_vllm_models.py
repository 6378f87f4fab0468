#!/usr/bin/env python3
"""Write small random-weight models of the architectures that vLLM's tests need.

    tiny_vllm_models.py MODELS_DIR     (run with vLLM's Python; MODELS_DIR holds dense-a)

transformers builds each model from its own class, so its cache has the kinds of
layers that the real one has. They all take dense-a's tokenizer.

    gemma3                         sliding windows, and images
    gemma3-lora-a, gemma3-lora-b   two adapters of one shape
    qwen35                         gated delta net
    mimo                           full attention, with an MTP layer
    deepseek                       MLA
    dense-eagle                    an EAGLE head for dense-a
"""

import json
import sys
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file, save_file

DIM, WORDS = 256, 26 * 26
SIZE = {
    "hidden_size": DIM,
    "intermediate_size": 512,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "max_position_embeddings": 32768,
    "initializer_range": 0.08,
    "tie_word_embeddings": False,
    "bos_token_id": None,
    "pad_token_id": None,
}
GROUPED = {"num_key_value_heads": 2, "head_dim": 64}
QWEN35 = GROUPED | {
    "layer_types": ["linear_attention", "full_attention"] * 2,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}
DEEPSEEK = {
    "num_key_value_heads": 4,
    "q_lora_rank": None,
    "first_k_dense_replace": 4,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "n_group": 1,
    "topk_group": 1,
    "moe_intermediate_size": 64,
}
GEMMA3 = GROUPED | {
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "sliding_window": 128,
    "query_pre_attn_scalar": 64,
    "tie_word_embeddings": True,
}
IMAGE_TOKENS = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
IMAGE_PIXELS, TOKENS_AN_IMAGE = 128, 256
IMAGE_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{% if part.type == 'image' %}<start_of_image>{% else %}{{ part.text }}{% endif %}"
    "{% endfor %}{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def text_config(kind: str, tokenizer: Any, settings: dict[str, Any]) -> Any:
    ids = {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id}
    return transformers.AutoConfig.for_model(kind, **(SIZE | ids | settings))


def favour_words(model: Any, tokenizer: Any) -> None:
    """Makes the model generate whole words, which are the last tokens before the added ones."""
    head = model.get_output_embeddings().weight
    head[: tokenizer.vocab_size - WORDS] *= 0.1
    head[tokenizer.vocab_size :] *= 0.1


def write_text_model(models: Path, name: str, kind: str, settings: dict[str, Any]) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(models / "dense-a")
    model = transformers.AutoModelForCausalLM.from_config(text_config(kind, tokenizer, settings), dtype=torch.bfloat16)
    favour_words(model, tokenizer)
    model.save_pretrained(models / name)
    tokenizer.save_pretrained(models / name)


def write_gemma3(models: Path) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(models / "dense-a", extra_special_tokens=IMAGE_TOKENS)
    tokenizer.add_tokens(["\n" * count for count in range(1, 5)])  # vLLM looks these up
    tokenizer.chat_template = IMAGE_TEMPLATE
    vision = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.Gemma3Config(
        text_config=text_config("gemma3_text", tokenizer, GEMMA3),
        vision_config=vision | {"image_size": IMAGE_PIXELS, "patch_size": 8, "vision_use_head": False},
        mm_tokens_per_image=TOKENS_AN_IMAGE,
        boi_token_index=tokenizer.boi_token_id,
        eoi_token_index=tokenizer.eoi_token_id,
        image_token_index=tokenizer.image_token_id,
    )
    model = transformers.Gemma3ForConditionalGeneration(config)
    model.model.multi_modal_projector.mm_input_projection_weight.normal_(std=0.2)  # it starts as zeros
    # The embeddings are the head too. Mixed signs in the last norm keep the model from echoing its input.
    model.model.language_model.norm.weight.copy_(torch.randn(DIM).sign() - 1)
    favour_words(model, tokenizer)
    model.save_pretrained(models / "gemma3")
    # vLLM wants the names that Google's checkpoints have.
    file, tower = models / "gemma3/model.safetensors", ("vision_tower.", "vision_tower.vision_model.")
    save_file({name.replace(*tower): part.clone() for name, part in load_file(file).items()}, file)
    images = transformers.Gemma3ImageProcessor(size={"height": IMAGE_PIXELS, "width": IMAGE_PIXELS})
    processor = transformers.Gemma3Processor(images, tokenizer, IMAGE_TEMPLATE, image_seq_length=TOKENS_AN_IMAGE)
    processor.save_pretrained(models / "gemma3")


def write_adapter(out: Path) -> None:
    rank, weights = 8, {}
    for layer in range(4):
        for projection in ("k_proj", "v_proj"):
            name = f"base_model.model.model.language_model.layers.{layer}.self_attn.{projection}"
            weights[f"{name}.lora_A.weight"] = 0.2 * torch.randn(rank, DIM)
            weights[f"{name}.lora_B.weight"] = 0.2 * torch.randn(DIM // 2, rank)
    out.mkdir(exist_ok=True)
    save_file(weights, out / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": ["k_proj", "v_proj"]}
    (out / "adapter_config.json").write_text(json.dumps(config))


def draft_layer(weights: dict[str, torch.Tensor], prefix: str, projection: str) -> dict[str, torch.Tensor]:
    """Returns what EAGLE and MTP share: a copy of the model's last layer, and a projection into it."""
    last = "model.layers.3."
    layer = {name.replace(last, prefix): part.clone() for name, part in weights.items() if name.startswith(last)}
    return layer | {f"{projection}.weight": 0.05 * torch.randn(DIM, 2 * DIM)}


def add_mtp_layer(model: Path) -> None:
    """Turns a Qwen2 into a MiMo."""
    weights, prefix = load_file(model / "model.safetensors"), "model.mtp_layers.0."
    weights |= draft_layer(weights, prefix, f"{prefix}input_proj")
    weights |= {f"{prefix}{norm}_layernorm.weight": torch.ones(DIM) for norm in ("token", "hidden", "final")}
    save_file({name: part.clone() for name, part in weights.items()}, model / "model.safetensors")
    config = json.loads((model / "config.json").read_text())
    del config["layer_types"]  # it would not fit the draft's count of layers
    config |= {"architectures": ["MiMoForCausalLM"], "num_nextn_predict_layers": 1}
    (model / "config.json").write_text(json.dumps(config))


def write_eagle(target: Path, out: Path) -> None:
    weights = draft_layer(load_file(target / "model.safetensors"), "layers.0.", "fc")
    del weights["layers.0.input_layernorm.weight"]  # EAGLE has none
    out.mkdir(exist_ok=True)
    save_file(weights, out / "model.safetensors")
    config = json.loads((target / "config.json").read_text()) | {"num_hidden_layers": 1}
    (out / "config.json").write_text(json.dumps(config))


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    folder = Path(sys.argv[1])
    torch.manual_seed(1)
    torch.set_grad_enabled(False)
    transformers.logging.disable_progress_bar()
    write_gemma3(folder)
    write_adapter(folder / "gemma3-lora-a")
    write_adapter(folder / "gemma3-lora-b")
    write_text_model(folder, "qwen35", "qwen3_5_text", QWEN35)
    write_text_model(folder, "mimo", "qwen2", {"num_key_value_heads": 2})
    add_mtp_layer(folder / "mimo")
    write_text_model(folder, "deepseek", "deepseek_v3", DEEPSEEK)
    write_eagle(folder / "dense-a", folder / "dense-eagle")
