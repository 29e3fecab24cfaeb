"""Kernels read a layer of a stacked 4-bit weight or of a stacked cache where it lies."""

import deviceless
import jax
import pytest
from stacks import FORMATS, LOOPS, decoded, stacked
from support import spec
from zoo import decoding
from zoo.model import Size

import jax_cutlass as jc

pytestmark = deviceless.passes_slices_in_place
WIDTH = 2048


@pytest.mark.parametrize(("loop", "format"), [*((x, "int4") for x in LOOPS), *(("scan", x) for x in [*FORMATS][1:])])
def test_no_layer_is_copied(loop, format):
    stack = jax.eval_shape(lambda weights: stacked(weights, format), spec(4, WIDTH, WIDTH))
    program = deviceless.compiled(LOOPS[loop], spec(1, WIDTH), stack)
    assert deviceless.kernels(program) and deviceless.temporary_bytes(program) < WIDTH**2 // 4


def test_a_donated_cache_is_updated_and_read_in_place(sm90):
    cache = spec(4, 2, 4096, 2, 64)
    program = deviceless.compiled(jc.fuse(decoded), spec(2, 1, 8, 64), spec(4, 64), cache, cache, donate_argnums=(2, 3))
    assert deviceless.kernels(program) and deviceless.temporary_bytes(program) < cache.size // 4


def test_a_chain_copies_no_layer_of_a_weight_or_a_cache(sm90):
    model = decoding.scanned_int4_8b(Size(3, 1, 4096, 2048))
    program = deviceless.compiled(jc.fuse(model.generate), *jax.eval_shape(model.start), donate_argnums=1)
    assert len(deviceless.kernels(program)) == 1 and deviceless.temporary_bytes(program) < 2**19


@pytest.mark.parametrize("rows", [1, 16])
@pytest.mark.parametrize("layer", [lambda w: w[1], lambda w: w.mT[1]], ids=["stored", "transposed"])
def test_a_layer_that_xla_multiplies_takes_no_more_memory(sm90, rows, layer):
    function, shapes = (
        lambda x, w: x @ layer(w).astype(x.dtype),
        (spec(rows, WIDTH), spec(4, WIDTH, WIDTH, dtype="int4")),
    )
    plain, fused = (deviceless.temporary_bytes(deviceless.compiled(x, *shapes)) for x in (function, jc.fuse(function)))
    assert fused <= plain + WIDTH**2 // 8
