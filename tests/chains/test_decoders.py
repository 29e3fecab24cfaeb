"""A whole step of decoding is one chain, with five launches for a layer, whether its layers are stacked or not."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from architectures import GatedBlock
from jax import lax
from support import F32, assert_close, assert_same, integers, normal, on_cpu, spec
from zoo import decoding
from zoo.model import Size

import jax_cutlass as jc
from jax_cutlass.runtime import ffi
from soak.chains import ChainTrial

rng = np.random.default_rng(0)
LAYER = ["product", "attention", "product", "product", "product"]


@pytest.mark.parametrize(
    "rows, options", [(1, {}), (2, {"stacked": True, "int4": True})], ids=["plain", "stacked int4"]
)
@pytest.mark.thorough
def test_a_llama(chains, rows, options):
    model = decoding.llama(GatedBlock(384, 256, 4, 2, head=64, norm_heads=True), Size(2, rows, 512, 128), **options)
    with jax.default_device(jax.devices("cpu")[0]):
        arrays = jax.tree.map(np.asarray, (*model.start(), np.ones((rows, 1), np.int32), np.int32(300)))
    (logits, cache), (exact, wanted) = jax.jit(jc.fuse(model.step))(*arrays), on_cpu(model.step, *arrays)
    assert_close(logits, exact, 0.02)
    assert_close(*(jax.tree.map(lambda x: x[..., 299:302, :, :], each) for each in (cache, wanted)), 0.01)
    assert chains == [LAYER * 2 + ["product"]]


@pytest.mark.thorough
def test_the_sanitizers_layer_with_a_launch_of_its_own_for_a_norm(chains):
    trial = ChainTrial(1, "uint4")
    trial.run()
    assert chains == [["product", "rows", *LAYER[1:]]]


def layers(x, stack, **options):
    def layer(carry, each):
        x, count = carry
        x = jax.checkpoint(lambda x, w: x @ w @ w)(x, each[0]) * each[1]
        return (x, count + 1), (x, count)

    return lax.scan(layer, (x, 0), (stack, jnp.arange(len(stack), dtype=x.dtype) - 4), **options)


def twice(x, stack):
    return lax.scan(lambda x, pair: (x @ pair[0] @ pair[1], None), x, stack.reshape(-1, 2, 64, 64))[0]


def scanned(layer):
    return lambda x, stack, **options: lax.scan(lambda x, w: (layer(x, w), x @ w), x, stack, **options)


def nested(x, stack):
    return lax.scan(scanned(lambda x, w: x @ w @ w), x, stack.reshape(2, -1, 64, 64))


def permutations():
    return np.stack([np.eye(64, dtype="bfloat16")[rng.permutation(64)] for _ in range(4)])


LOOPS = {
    "reversed": jc.fuse(lambda x, stack: layers(x, stack, reverse=True)),
    "pairs": jc.fuse(twice),
    "nested": jc.fuse(nested),
    "only the layer is fused": scanned(jc.fuse(lambda x, w: x @ w @ w)),
}


@pytest.mark.parametrize("name", LOOPS)
def test_a_loop_over_layers_becomes_one_chain(chains, monkeypatch, name):
    arrays = integers(rng, 2, 64), permutations()
    found = jax.jit(LOOPS[name])(*arrays)
    assert len(chains) == 1 and len(chains[0]) >= 4
    monkeypatch.setenv("JAX_CUTLASS_DISABLE", "1")
    jax.clear_caches()
    jax.tree.map(assert_same, found, on_cpu(LOOPS[name], *arrays))


def test_a_loop_with_an_effect_stays_and_its_kernels_read_the_layers(sm90):
    def layer(x, w):
        jax.debug.print("a layer")
        return jnp.tanh(x @ w) @ w

    explanation = jc.explain(jc.fuse(scanned(layer)), spec(1, 1024), spec(4, 1024, 1024))
    assert [(each.repeats, each.chain) for each in explanation.operations] == [(4, None)] * 2


def cached(x, w, cache, reads_old=False):
    x = x @ w @ w
    new = lax.dynamic_update_slice_in_dim(cache, x, x[0, 0].astype(int), 0)
    return x + jnp.sort(x * (cache if reads_old else new), 0)[:1], new


def carried(x, stack, caches, reads_old):
    def layer(carry, w):
        x, caches, index = carry
        x, new = cached(x, w, caches[index], reads_old)
        return (x, caches.at[index].set(new), index + 1), None

    return lax.scan(layer, (x, caches, 0), stack)


def over_layers(layer):
    return lambda x, *stacks: lax.scan(lambda x, each: layer(x, *each), x, stacks)


# Each has whether it is unrolled.
COPIES = {
    "a stacked cache": (over_layers(cached), True),
    "a carried cache": (lambda *x: carried(*x, reads_old=False), True),
    "a stacked cache that is read as it was": (over_layers(lambda *x: cached(*x, reads_old=True)), False),
    "a carried cache that is read as it was": (lambda *x: carried(*x, reads_old=True), False),
    "computed stacks": (lambda x, stack, caches: over_layers(cached)(x, stack * 2, caches), False),
    "a converted layer": (over_layers(lambda x, w, other: (x @ w @ w, x @ jnp.cumsum(other, 0))), False),
}


@pytest.mark.parametrize("name", COPIES)
def test_a_loop_stays_where_unrolling_it_would_copy_its_stacks(sm90, name):
    (function, is_unrolled), stack = COPIES[name], spec(4, 1024, 1024)
    operations = jc.explain(jc.fuse(function), spec(1, 1024), stack, stack).operations
    assert {each.repeats for each in operations} == {1 if is_unrolled else 4}


def test_a_loop_of_tokens_stays(sm90):
    function = lambda x, w: lax.scan(lambda x, bias: (x @ w @ w + bias, x), x, jnp.ones((9, 1024), x.dtype))
    operations = jc.explain(jc.fuse(function), spec(1, 1024), spec(1024, 1024)).operations
    assert [(each.repeats, bool(each.chain)) for each in operations] == [(9, True)] * 2


def test_explain_names_the_work_on_both_sides_of_a_product(sm90):
    model = decoding.llama_1b(Size(1, 1, 1024, 2048))
    text = jc.explain(jc.fuse(model.generate), *jax.eval_shape(model.start)).text()
    assert "in a chain of 6 stages, in one launch with 2 more, after rms_norm, with rotated, an update in place" in text
    assert "after rms_norm, with argmax\n" in text and "fused attention" in text


@pytest.mark.gpu
@pytest.mark.parametrize("rows, int4", [(1, False), (16, False), (1, True)])
def test_overlapping_launches_give_the_bits_of_those_that_take_turns(monkeypatch, rows, int4):
    """Stages reuse the workspace, so a stale line in a cache or a missed wait would show."""
    model = decoding.llama(GatedBlock(2048, 4096, 16, 4), Size(6, rows, 1024, 70016), stacked=True, int4=int4)
    arrays, launch, counts = model.start(), ffi.launch, []
    overlapping = jax.jit(jc.fuse(model.generate)).lower(*arrays).compile()

    def in_turn(source, recipe, *args):
        counts.append(sum(each.overlaps for each in recipe.launches))
        launches = tuple(dataclasses.replace(each, overlaps=False) for each in recipe.launches)
        return launch(source, dataclasses.replace(recipe, launches=launches), *args)

    monkeypatch.setattr(ffi, "launch", in_turn)
    jax.clear_caches()
    wanted = jax.jit(jc.fuse(model.generate))(*arrays)
    assert counts == [30] and jnp.isfinite(wanted[2].astype(F32)).all()
    is_same = jax.jit(lambda *trees: jnp.array(jax.tree.leaves(jax.tree.map(jnp.array_equal, *trees))).all())
    assert all(is_same(overlapping(*arrays), wanted) for _ in range(30))


@pytest.mark.gpu
def test_an_exported_chain_runs_on_slices_in_a_loop():
    function, arrays = (
        lambda x, w: jnp.tanh(x @ w) @ w,
        (normal(rng, 3, 1, 1024), normal(rng, 1024, 1024, scale=1 / 32)),
    )
    allowed = [jax.export.DisabledSafetyCheck.custom_call(ffi.TARGET)]
    exported = jax.export.export(jax.jit(jc.fuse(function)), disabled_checks=allowed)(arrays[0][0], arrays[1])
    assert "jax_cutlass_chain" in exported.mlir_module()
    mapped = lambda call: lambda inputs, w: lax.map(lambda x: call(x, w), inputs)
    assert_close(jax.jit(mapped(exported.call))(*arrays), on_cpu(mapped(function), *arrays), 0.01)
