"""Prints a model's perplexity over the second half of each window of a text, read through its KV cache."""

import argparse
import math
import sys
from pathlib import Path

import mlx.core as mx
from mlx_lm import load
from mlx_lm.models.cache import make_prompt_cache


def main() -> None:
    """Scores the text that the arguments name."""
    parser = argparse.ArgumentParser()
    parser.add_argument("--model", required=True)
    parser.add_argument("--adapter-path")
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument("--window", type=int, required=True)
    parser.add_argument("--kv-bits", type=int)
    parser.add_argument("--kv-group-size", type=int, default=64)
    args = parser.parse_args()

    model, tokenizer = load(args.model, adapter_path=args.adapter_path)[:2]
    tokens = tokenizer.encode(args.text.read_text(encoding="utf-8"), add_special_tokens=False)
    if len(tokens) < 2 * args.window:
        sys.exit(f"error: you need at least {2 * args.window} tokens")

    half, losses = args.window // 2, []
    for start in range(0, len(tokens) - args.window + 1, args.window):
        window = mx.array(tokens[start : start + args.window])
        cache = make_prompt_cache(model)
        if args.kv_bits:
            cache = [
                layer.to_quantized(group_size=args.kv_group_size, bits=args.kv_bits)
                if hasattr(layer, "to_quantized")
                else layer
                for layer in cache
            ]
        logits = model(window[None, :-1], cache=cache)[0, half:].astype(mx.float32)
        chosen = mx.take_along_axis(logits, window[half + 1 :, None], axis=-1)[:, 0]
        losses.append(float((mx.logsumexp(logits, axis=-1) - chosen).mean()))
    sys.stdout.write(f"PPL = {math.exp(sum(losses) / len(losses)):.4f}\n")


if __name__ == "__main__":
    main()
