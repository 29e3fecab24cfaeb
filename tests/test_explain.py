import functools

import jax
import jax.numpy as jnp
import pytest
from support import F32, spec

import jax_cutlass as jc

X = spec(512, 512)


def test_each_operation_has_its_path_config_and_reason():
    config = jc.Config(tile_n=64)

    def model(x, y):
        return jc.gemm(x, x, config=config), jc.gemm(y, y)

    explanation = jc.explain(model, X, spec(8, 8, dtype="int32"), arch="sm90")
    kernel, fallback = explanation.operations
    assert (kernel.path, kernel.config, kernel.reason) == ("cutlass", config, None)
    assert (fallback.path, fallback.config) == ("xla", None)
    assert all(text in str(explanation) for text in (config.name, fallback.reason, "1 of 2", "bfloat16[512,512]"))


def test_it_looks_inside_control_flow_and_skips_dead_code():
    def model(x):
        jc.gemm(x, x)
        inner = jax.checkpoint(lambda x, _: (jc.gemm(x, x), None))
        return jax.lax.cond(True, lambda: jax.lax.scan(inner, x, length=3)[0], lambda: jc.gemm(x, x, x))

    assert len(jc.explain(jax.jit(model), X, arch="sm90").operations) == 2


def test_padding_is_reported():
    (operation,) = jc.explain(jc.gemm, spec(8192, 768), spec(768, 50257), arch="sm90").operations
    (copy,) = operation.copies
    assert "the right operand bfloat16[768,50257] is padded to [768, 50304]" in copy


def test_arguments_that_are_not_arrays_are_static():
    def model(inputs, flip, dtype):
        return {
            "y": jc.gemm(inputs["x"], inputs["x"], trans_b=flip, preferred_element_type=dtype),
            "note": "done",
        }

    assert "-> float32[512,512]" in str(jc.explain(model, {"x": spec(512, 8)}, True, F32, arch="sm90"))


def test_it_compiles_on_request():
    assert "0 bytes spilled" in str(jc.explain(jc.gemm, X, X, arch="sm90", compile=True))


def test_bad_arguments():
    with pytest.raises(ValueError, match="arch='H100' is not an architecture"):
        jc.explain(jc.gemm, X, X, arch="H100")
    with pytest.raises(TypeError, match="is not callable"):
        jc.explain(jnp.ones(2))
    with pytest.raises(ValueError, match="leaves too little of the 227 KiB"):
        jc.explain(
            functools.partial(jc.gemm, config=jc.Config(tile_n=192, stages=5), preferred_element_type=F32),
            X,
            X,
            spec(512, 512, dtype=F32),
            arch="sm90",
        )
