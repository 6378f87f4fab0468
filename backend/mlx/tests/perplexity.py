"""Prints what each disk type does to the tokens that follow a restored prefix.

    PYTHONPATH=backend/plugin:backend/mlx python backend/mlx/tests/perplexity.py MODEL

The text is Python's own language reference, which every install has.
"""

import sys
from pydoc_data.topics import topics

import mlx.core as mx
from mlx_lm import load
from mlx_lm.models.cache import make_prompt_cache
from rekindle_mlx.layout import Layout
from test_layout import Replay

PASSAGES, PREFIX, SCORED = 8, 512, 128

model, tokenizer = load(sys.argv[1])
texts = (tokenizer.encode(text[:6000]) for _, text in sorted(topics.items()))
passages = [tokens[: PREFIX + SCORED + 1] for tokens in texts if len(tokens) > PREFIX + SCORED][:PASSAGES]
losses, choices, sizes = {0: [], 8: [], 4: []}, {0: [], 8: [], 4: []}, {}
for tokens in map(mx.array, passages):
    cache = make_prompt_cache(model)
    model(tokens[None, :PREFIX], cache=cache)
    for bits in losses:
        layout = Layout(cache, "", bits)
        store = Replay(layout, PREFIX, cache)
        sizes[bits] = sum(map(len, store.blocks)) / PREFIX
        restored, _ = layout.load(store, "", range(PREFIX), None, 0)
        logits = model(tokens[None, PREFIX:-1], cache=restored)[0].astype(mx.float32)
        losses[bits] += (mx.logsumexp(logits, axis=1) - logits[mx.arange(SCORED), tokens[PREFIX + 1 :]]).tolist()
        choices[bits] += logits.argmax(axis=1).tolist()

for bits, name in {0: "lossless", 8: "q8", 4: "q4"}.items():
    perplexity = mx.array(losses[bits]).mean().exp().item()
    same = (mx.array(choices[bits]) == mx.array(choices[0])).mean().item()
    print(f"{name}: {sizes[bits]:.0f} bytes a token, perplexity {perplexity:.3f}, same top token {same:.1%}")
