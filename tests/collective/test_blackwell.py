"""What can be checked of sm100 and sm120 without one: the arrays that their kernels get, and what runs by default."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from quantized_support import E2M1, E4M3, E5M2, E8M0, exact_array, meaning
from support import F32, assert_same, command, integers, spec, wide

import jax_cutlass as jc

FORMATS = {"NVFP4": (E2M1, E2M1, E4M3, 16), "MXFP8": (E4M3, E5M2, E8M0, 32)}
ARCHES = pytest.mark.parametrize("arch", ["sm100", "sm120"])
rng = np.random.default_rng(0)


def operands(name, m, k, n, left=(), right=()):
    first, second, scales, block = FORMATS[name]
    factor = np.float32(0.5) if name == "NVFP4" and not left + right else None
    a = exact_array(rng, (*left, m, k), first, (*[1] * len(left), 1, block), scales, tensor_scale=factor)
    return a, exact_array(rng, (*right, k, n), second, (*[1] * len(right), block, 1), scales, tensor_scale=factor)


def config_for(arch, name):
    return jc.configs(arch, FORMATS[name][0], family="collective", block_scaled=True)[0]


@ARCHES
@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.thorough
def test_block_scaled_operands_reach_the_kernel_as_they_are(arch, name, emulated, monkeypatch):
    monkeypatch.setenv("JAX_CUTLASS_ARCH", arch)
    function = functools.partial(jc.gemm, config=config_for(arch, name), preferred_element_type=F32)
    for shape, left, right in [((130, 200, 140), (), ()), ((5, 96, 24), (2,), (2,)), ((1, 64, 8), (), (3,))]:
        a, b = operands(name, *shape, left, right)
        assert_same(function(a, jc.prepare(b) if left else b), meaning(a) @ meaning(b))
    (operation,) = jc.explain(function, a, b).operations
    assert "with the scales of its blocks" in str(operation) and "dequantized" not in str(operation)
    assert all(kernel.config.collective == arch for kernel in emulated)


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.thorough
def test_without_a_config_the_warp_family_decodes_the_weight(name, emulated, monkeypatch):
    monkeypatch.setenv("JAX_CUTLASS_ARCH", "sm120")
    (a, b), (_, c) = operands(name, 20, 96, 48), operands(name, 20, 96, 48)
    assert_same(jc.gemm(a, b, preferred_element_type=F32), meaning(a) @ meaning(b))
    for config in (None, config_for("sm120", name)):
        found = jc.gemm(a, (b, c), epilogue=jnp.subtract, preferred_element_type=F32, config=config)
        assert_same(found, meaning(a) @ (meaning(b) - meaning(c)))
    assert emulated[0].config.family == "warp"
    explained = str(jc.explain(jc.gemm, a, b))
    assert "the left operand is dequantized" in explained and "collective=True" in explained


@pytest.mark.thorough
def test_a_negative_nvfp4_scale_gives_nan_and_no_wrong_sign(emulated, monkeypatch):
    monkeypatch.setenv("JAX_CUTLASS_ARCH", "sm100")
    a, b = operands("NVFP4", 4, 64, 8)
    scales = np.array(a.scales)
    scales[2, 1] = -1
    a = jc.QuantizedArray(a.values, scales, block=a.block, dtype=a.dtype)
    found = wide(jc.gemm(a, b, config=config_for("sm100", "NVFP4")))
    assert np.isnan(found).all(1).tolist() == np.isnan(found).any(1).tolist() == [False, False, True, False]


def test_a_gradient_through_a_frozen_weight_drops_a_config_that_cannot_read_it():
    _, w = operands("MXFP8", 8, 64, 32)
    config = config_for("sm100", "MXFP8")

    def loss(x, w):
        rounded = jc.quantize(x, E4M3, block=(1, 32), scale_dtype=E8M0)
        return (jc.gemm(rounded, w, config=config) * jc.gemm(x, w, implementation="cutlass")).astype(F32).sum()

    found = jc.explain(jax.grad(loss), spec(8, 64), w, arch="sm100").operations
    assert [each.config.family for each in found] == ["collective", "warp"]


@pytest.mark.parametrize("dtype", [jnp.bfloat16, F32, E4M3])
@pytest.mark.parametrize("trans_a, trans_b", [(False, False), (True, True)])
def test_sm100_reads_every_layout_in_place(dtype, trans_a, trans_b, emulated, monkeypatch):
    monkeypatch.setenv("JAX_CUTLASS_ARCH", "sm100")
    config = jc.configs("sm100", dtype, family="collective")[0]
    function = functools.partial(jc.gemm, trans_a=trans_a, trans_b=trans_b, config=config)
    a, b = integers(rng, 32, 32, dtype=dtype), integers(rng, 32, 32, dtype=dtype)
    assert_same(function(a, b), wide(a.T if trans_a else a) @ wide(b.T if trans_b else b))
    assert not jc.explain(function, a, b).operations[0].copies


def test_on_sm100_explain_and_doctor_say_how_to_get_native_kernels(monkeypatch):
    a, b = operands("NVFP4", 512, 512, 512)
    for arguments in ((spec(4096, 4096),) * 2, (a, b)):
        (operation,) = jc.explain(jc.gemm, *arguments, arch="sm100").operations
        assert operation.path == "xla" and "autotune(fn, *args, collective=True)" in operation.reason
    monkeypatch.setenv("JAX_CUTLASS_ARCH", "sm100")
    assert "collective=True" in " ".join(command("doctor").output.split())
