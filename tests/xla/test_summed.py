"""XLA's GPU compiler gives LoRA no array of the result's size but the result."""

import deviceless
import jax
from support import spec

import jax_cutlass as jc


def test_lora_writes_its_result_once():
    m, k, n = 8192, 1024, 3072
    layer = jc.fuse(lambda x, w, a, b, bias: jax.nn.gelu(x @ w + bias + 1.5 * (x @ a @ b)))
    program = deviceless.compiled(layer, spec(8, m // 8, k), spec(k, n), spec(k, 16), spec(16, n), spec(n))
    assert sum("_summed" in each.attributes for each in deviceless.kernels(program)) == 1
    assert not deviceless.copies(program, k * n)
    assert deviceless.temporary_bytes(program) < m * n // 4
