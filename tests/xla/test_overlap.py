"""The slices that XLA passes to a kernel in place, and what lowering tells the launcher to expect of them."""

import functools
import re

import deviceless
import jax
import pytest
import slices
from support import spec

import jax_cutlass as jc
from jax_cutlass.runtime import ffi

N = 256
SHAPES = spec(slices.STEPS, N, N), spec(N, N)
PRODUCTS = {"gemm": jc.gemm, "fuse": jc.fuse(lambda x, w: jax.nn.relu(x @ w))}


def is_steady(kernel):
    return re.search(r'staging = "\\(\d\d)', kernel.attributes)[1] == "01"


def slices_beside(program, kernel):
    """Returns the array and the bytes that it moves by in each step, for the slices that are read and written."""
    read, written = [], []
    for each in deviceless.beside(program, kernel):
        if each.opcode.endswith("slice"):
            # From jax 0.12 on, the stride follows an unused field of the same name.
            *_, stride = 0, *re.findall(r'"byte_stride":"(-?\d+)"', each.attributes)
            (written if "update" in each.opcode else read).append((each.operands[0], int(stride)))
    return read, written


def needs_changing_copies(program, kernel):
    read, written = slices_beside(program, kernel)
    moves_apart = any(array == other and stride != own for array, stride in read for other, own in written)
    return moves_apart or any(stride % 16 for _, stride in read + written)


@deviceless.passes_slices_in_place
def test_xla_passes_one_slice_as_both_operand_and_result():
    """This is why the launcher compares its buffers."""
    program = deviceless.compiled(functools.partial(slices.STEADY["no loop"], jc.gemm), *SHAPES, donate_argnums=0)
    read, written = slices_beside(program, *deviceless.kernels(program))
    assert read == written != [] and deviceless.temporary_bytes(program) == 0


@pytest.mark.parametrize("product", PRODUCTS)
@pytest.mark.parametrize("name", slices.STEADY)
def test_ordinary_slices_are_steady(name, product):
    program = deviceless.compiled(functools.partial(slices.STEADY[name], PRODUCTS[product]), *SHAPES)
    (kernel,) = deviceless.kernels(program)
    assert is_steady(kernel) and not needs_changing_copies(program, kernel)


@deviceless.passes_slices_in_place
@pytest.mark.parametrize("product", PRODUCTS)
@pytest.mark.parametrize("name", sorted(slices.UNSTEADY.keys() - {"in place"}))
def test_a_call_whose_copies_change_from_step_to_step_is_unsteady(name, product):
    program = deviceless.compiled(functools.partial(slices.UNSTEADY[name], PRODUCTS[product]), *SHAPES)
    changing = [kernel for kernel in deviceless.kernels(program) if needs_changing_copies(program, kernel)]
    assert changing and not any(map(is_steady, changing))


def test_a_call_on_a_mesh_keeps_what_lowering_found():
    mesh = deviceless.mesh(data=8)
    shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=jax.NamedSharding(mesh, jax.P())) for x in SHAPES]
    for loop, steady in (slices.STEADY["indexed weights"], True), (slices.UNSTEADY["shifted operands"], False):
        (kernel,) = deviceless.kernels(deviceless.compiled(functools.partial(loop, jc.gemm), *shapes))
        assert is_steady(kernel) == steady


@deviceless.passes_slices_in_place
def test_slices_of_a_shard_can_be_misaligned_where_the_whole_arrays_are_not():
    mesh = deviceless.mesh(columns=8)
    x, w = (
        jax.ShapeDtypeStruct(shape, "float32", sharding=jax.NamedSharding(mesh, axes))
        for shape, axes in [((2 * N, 16), jax.P(None, "columns")), ((N, N), jax.P())]
    )
    body = lambda x, w, i, total: total + jc.gemm(w, jax.lax.dynamic_slice(x, (i, 0), (N, 16)))
    program = deviceless.compiled(lambda x, w: jax.lax.fori_loop(0, 4, functools.partial(body, x, w), x[:N]), x, w)
    (kernel,) = deviceless.kernels(program)
    assert needs_changing_copies(program, kernel) and not is_steady(kernel)


def test_an_exported_call_is_ready_for_any_loop(sm90):
    check = jax.export.DisabledSafetyCheck.custom_call(ffi.TARGET)
    exported = jax.export.export(jax.jit(jc.gemm), platforms=["cuda"], disabled_checks=[check])(SHAPES[1], SHAPES[1])
    program = deviceless.compiled(functools.partial(slices.UNSTEADY["shifted operands"], exported.call), *SHAPES)
    assert not is_steady(*deviceless.kernels(program))


def test_a_call_on_slices_of_a_reference_is_unsteady():
    def loop(x, w):
        stack = jax.new_ref(x)

        def step(i, _):
            stack[i] = jc.gemm(stack[1], w)

        jax.lax.fori_loop(0, slices.STEPS, step, None)
        return stack[...]

    (kernel,) = deviceless.kernels(deviceless.compiled(loop, *SHAPES))
    assert not is_steady(kernel)
