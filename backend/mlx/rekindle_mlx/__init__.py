"""A prompt cache for MLX that also asks and feeds a rekindle store, and mlx_lm.server with it.

server and provider are particular to mlx_lm.server. rekindle_vllm_mlx uses the rest
too, so the rest must work with mlx-lm 0.31 as well as 0.32.

Invariants: the model's arrays are computed on the generation thread alone, and the
saver only reads finished ones; a fetch leaves at least one token to process; an
entry in memory serves only requests with the same salt and the same weights.
"""
