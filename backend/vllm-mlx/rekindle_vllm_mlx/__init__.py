"""`vllm-mlx serve` with rekindle_mlx's prompt cache in place of its own.

Its own caches know no salt, and recompute a prompt that they hold whole. Both of
its engines generate through mlx-lm, so the plugin meets them there: in
generate_step (the default engine) and in BatchGenerator (--continuous-batching).

Invariant: a prompt cache is used only on the thread that loaded its model.
"""
