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


def test_a_sharded_program_keeps_its_products_apart():
    rows = jax.NamedSharding(deviceless.mesh(data=2), jax.P("data"))
    whole = rows.update(spec=jax.P())
    shapes = ((8192, 1024), rows), ((1024, 3072), whole), ((1024, 16), whole), ((16, 3072), whole)
    arrays = (jax.ShapeDtypeStruct(shape, "bfloat16", sharding=sharding) for shape, sharding in shapes)
    program = deviceless.compiled(jc.fuse(lambda x, w, a, b: jax.nn.gelu(x @ w + x @ a @ b)), *arrays)
    found = deviceless.kernels(program)
    assert found and not any("_summed" in each.attributes for each in found) and not deviceless.collectives(program)
