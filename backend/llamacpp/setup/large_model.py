"""Write a GGUF with the layers of Llama 3.1 8B and random Q4_0 weights, to time a GPU without a download.

    large_model.py [--thin] OUT.gguf        (needs numpy and gguf; writes 4 GB)

Its KV is the real model's size, 128 KiB a token. Its vocabulary is that of tiny_models.py.
--thin keeps that KV and shrinks the rest to 90 MB, so that on a CPU a restore is not lost in the computing.
"""

import sys
from pathlib import Path

import gguf
import numpy as np
from tiny_models import Model, save

LAYERS, KV_HEADS = 32, 8
# A Q4_0 block is a float16 scale, and 32 values from -8 to 7.
BLOCK_VALUES, BLOCK_BYTES, VALUE_DEVIATION = 32, 18, 4.64


class LargeModel(Model):
    dim, heads, kv_dim, ffn = 4096, 32, 1024, 14336

    def random(self, name: str, *shape: int, scale: float = 0, dtype: type = np.float16) -> None:
        rows, columns = shape
        count = rows * columns // BLOCK_VALUES
        blocks = self.rng.integers(256, size=(count, BLOCK_BYTES), dtype=np.uint8)
        step = np.float16((scale or columns**-0.5) / VALUE_DEVIATION)
        blocks.view(np.float16)[:, 0] = self.rng.choice([step, -step], count)  # both signs, so that the mean is 0
        self.w.add_tensor(f"{name}.weight", blocks.reshape(rows, -1), raw_dtype=gguf.GGMLQuantizationType.Q4_0)


class ThinModel(LargeModel):
    dim, heads, ffn = 1024, KV_HEADS, 256


if __name__ == "__main__":
    if len(sys.argv) < 2 or sys.argv[1:-1] not in ([], ["--thin"]) or sys.argv[-1].startswith("-"):
        sys.exit(__doc__)
    m = (ThinModel if "--thin" in sys.argv else LargeModel)(Path(sys.argv[-1]), "llama", LAYERS, seed=1)
    m.w.add_head_count_kv(KV_HEADS)
    m.norm("output_norm")
    for i in range(LAYERS):
        m.attention(m.block(i))
    save(m.w)
