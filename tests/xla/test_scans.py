"""What XLA makes of training under `scan`: which stacks it keeps, and how it writes them."""

import functools
import re

import deviceless
import jax
import jax.numpy as jnp
import pytest
import scans
from jax import lax
from support import BF16, F32, spec

import jax_cutlass as jc

pytestmark = deviceless.passes_slices_in_place
fuse = functools.partial(jc.fuse, implementation="cutlass")
LAYERS, ROWS, WIDTH = 3, 2048, 1024


def arguments(rows=ROWS):
    weights, x = scans.shapes(LAYERS, rows, WIDTH)
    return {name: spec(*shape, dtype=F32) for name, shape in weights.items()}, spec(*x)


@functools.cache
def trained(side):
    return deviceless.compiled(scans.step(side, fuse), *arguments())


def stacks(program, dtype, *layer):
    """Returns how many stacks of such layers each loop holds, from the fewest on."""
    name = re.escape(f"{dtype}[{','.join(map(str, (LAYERS, *layer)))}]")
    return sorted(len(re.findall(name, loop.shape)) for loop in deviceless.instructions(program, "while"))


def fills(program):
    """Returns the broadcasts that make a whole stack."""
    found = deviceless.instructions(program, "broadcast")
    return [x for x in found if f"[{LAYERS},{ROWS},{WIDTH}]" in x.shape]


@pytest.mark.parametrize("side", ["inside", "outside"])
class TestTraining:
    def test_no_stack_is_filled(self, side):
        assert not fills(trained(side))

    def test_only_the_input_and_the_products_and_their_operands_are_stacked(self, side):
        assert stacks(trained(side), "f32", ROWS, WIDTH) == [0, 0]
        assert stacks(trained(side), "bf16", ROWS, WIDTH) == [5, 5]

    def test_gradients_are_stacked_in_16_bits(self, side):
        assert stacks(trained(side), "f32", WIDTH, WIDTH) == [0, 3]

    def test_the_gate_writes_all_its_results_in_place_and_no_kernel_runs_twice(self, side):
        program = trained(side)
        beside = ([x.opcode for x in deviceless.beside(program, each)] for each in deviceless.kernels(program))
        assert max(opcodes.count("dynamic-update-slice") for opcodes in beside) == 3
        text = deviceless.lowered(scans.step(side, fuse), *arguments()).as_text(dialect="hlo")
        assert len(deviceless.kernels(program)) == text.count("jax_cutlass_launch")


def test_gradients_that_are_returned_are_stacked_as_they_are():
    program = deviceless.compiled(jax.grad(fuse(scans.loss_of(scans.scanned))), *arguments())
    assert stacks(program, "f32", WIDTH, WIDTH) == [3, 3]


def test_gradients_stay_wide_where_narrow_ones_could_need_more_memory():
    program = deviceless.compiled(scans.step("inside", fuse), *arguments(rows=128))
    assert stacks(program, "f32", WIDTH, WIDTH) == [3, 3]


@pytest.mark.parametrize(("dtype", "count"), [(BF16, 0), (F32, 1)])
def test_a_centred_input_stays_stacked_if_xla_may_skip_the_cast_before_it(dtype, count):
    def block(x, weights):
        wide = (x.astype(dtype) + 100).astype(BF16).astype(F32)
        centred = wide - wide.mean(-1, keepdims=True)
        return (centred * weights["scale"]).astype(BF16) @ weights["up"].astype(BF16)

    step = scans.step("inside", fuse, functools.partial(scans.scanned, block=block))
    assert stacks(deviceless.compiled(step, *arguments()), "f32", ROWS, WIDTH) == [count, count]


def test_stacks_inside_another_loop_are_neither_filled_nor_copied():
    def accumulated(weights, x):
        def add(total, x):
            return jax.tree.map(jnp.add, total, scans.step("inside", fuse)(weights, x)), None

        return lax.scan(add, weights, x)[0]

    program = deviceless.compiled(accumulated, arguments()[0], spec(4, ROWS, WIDTH))
    assert not fills(program)
    assert not [
        x for x in deviceless.instructions(program, "copy", "copy-start") if x.elements == LAYERS * ROWS * WIDTH
    ]


@pytest.mark.parametrize("is_carried", [False, True])
def test_a_stack_that_nothing_needs_is_dropped_inside_a_while_loop(is_carried):
    def layer(x, w):
        return jnp.tanh((y := jnp.tanh(x @ w)) @ w), y

    def repeated(count, x, weights):
        def step(_, carry):
            x, stack = fuse(lambda x: lax.scan(layer, x, weights))(carry[0])
            return x, stack if is_carried else carry[1]

        return lax.fori_loop(0, count, step, (x, jnp.stack([x] * LAYERS)))[0]

    program = deviceless.compiled(repeated, spec(dtype=jnp.int32), spec(ROWS, WIDTH), spec(LAYERS, WIDTH, WIDTH))
    assert stacks(program, "bf16", ROWS, WIDTH) == [0, 0]


def test_a_kernel_runs_once_if_its_own_region_reads_the_result_too():
    def layer(x, w):
        y, ordered = fuse(lambda: (y := x @ w, jnp.sort(y)))()
        return jc.gemm(y, w, implementation="cutlass") + ordered, y

    program = deviceless.compiled(lambda *args: lax.scan(layer, *args), spec(ROWS, WIDTH), spec(LAYERS, WIDTH, WIDTH))
    assert len(deviceless.kernels(program)) == 2


def test_a_scan_beside_a_fused_function_is_left_alone():
    def beside(weights, x):
        return scans.step("inside", lambda f: f)(weights, x), fuse(jnp.matmul)(x, x.T)

    program = deviceless.compiled(beside, *arguments())
    assert fills(program)
    assert stacks(program, "f32", ROWS, WIDTH) == [3, 3]


def test_an_exported_program_fills_its_stacks(sm90):
    export = jax.export.export(
        jax.jit(scans.step("inside", fuse)),
        platforms=["cuda"],
        disabled_checks=[jax.export.DisabledSafetyCheck.custom_call("jax_cutlass_launch")],
    )
    assert "AllocateBuffer" not in export(*arguments()).mlir_module()


def test_stacks_on_a_mesh_are_left_alone():
    mesh = deviceless.mesh(data=2)
    weights, x = arguments()
    place = lambda x, *axes: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=jax.NamedSharding(mesh, jax.P(*axes)))
    lowered = deviceless.lowered(scans.step("inside", fuse), jax.tree.map(place, weights), place(x, "data"))
    assert "AllocateBuffer" not in lowered.as_text()
