"""Tuning entries of the kernels around an RMSNorm go on applying, though `fuse` would now divide that norm."""

import math
import types

import jax.numpy as jnp
import pytest
from jax import lax, nn
from support import F32, spec

import jax_cutlass as jc
from jax_cutlass.fusion.idioms import norms, row_scales

SHAPES = spec(64, 72), spec(72, 136), spec(64, 136), spec(136), spec(136, 80)


def block(x, down, residual, scale, up):
    h = residual + x @ down
    inverse = lax.rsqrt(jnp.mean(jnp.square(h.astype(F32)), -1, keepdims=True))
    return nn.gelu((h * inverse * scale).astype(h.dtype) @ up), h


@pytest.mark.thorough
def test_tuned_kernels_keep_their_norm_whole(emulated, bench, monkeypatch):
    monkeypatch.setattr(norms, "_MIN_ELEMENTS", 0)
    monkeypatch.setattr(norms, "_MIN_TERMS", 0)
    monkeypatch.setattr(row_scales, "cost", types.SimpleNamespace(moving=lambda *_: math.inf))
    fused = lambda: jc.fuse(lambda *args: block(*args), implementation="cutlass")
    assert "float32[64]" in jc.explain(fused(), *SHAPES).operations[0].description
    with monkeypatch.context() as whole:
        whole.setattr(row_scales._Estimates, "gains", lambda *_: False)
        jc.autotune(fused(), *SHAPES, progress=False)
    assert ["tuned, as" in str(x) for x in jc.explain(fused(), *SHAPES).operations] == [True, True]
