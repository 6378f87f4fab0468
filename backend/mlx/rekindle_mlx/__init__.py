"""mlx_lm.server with a prompt cache that also asks and feeds a rekindle store.

Invariants: the model's arrays are computed on the generation thread alone, and the
saver only reads finished ones; a fetch leaves at least one token to process; an
entry in memory serves only requests with the same salt and the same weights.
"""
