"""Quantized products in the tuner and on the command line."""

import json

import jax
import jax.numpy as jnp
import pytest
from quantized_support import E2M1, E4M3
from support import command, plan_of, spec

import jax_cutlass as jc
from jax_cutlass.lowering.kernel_call import Call


def shaped(dtype, block, *shape):
    return jax.eval_shape(lambda x: jc.quantize(x, dtype, block=block), spec(*shape))


@pytest.mark.thorough
def test_autotune_finds_checks_and_stores_each(anywhere):
    def step(x, grouped, blocks, a, b):
        return jc.gemm(x, grouped), jc.gemm(x, blocks, trans_b=True), jc.gemm(a, b)

    args = spec(24, 256), shaped(jnp.uint4, (64, 1), 256, 64), shaped(E2M1, (32, 1), 96, 256)
    args += shaped(E4M3, (1, 128), 24, 256), shaped(E4M3, (128, 128), 256, 160)
    outcomes = jc.autotune(step, *args, progress=False).operations
    assert sorted(each.problem.split(" out=")[0] for each in outcomes) == [
        "gemm bfloat16 m=24 n=64 k=256 layout=nn weights=uint4,scales,zero_points,k64",
        "gemm bfloat16 m=24 n=96 k=256 layout=nt weights=float4_e2m1fn,scales,n32",
        "gemm float8_e4m3fn m=24 n=160 k=256 layout=nn blocks=128,128x128",
    ]
    assert all(each.status == "tuned" and not each.rejected for each in outcomes)
    assert all("tuned" in str(each) for each in plan_of(step, *args))


def test_a_kernel_that_takes_the_wrong_scales_is_rejected(bench, emulated, monkeypatch):
    launch = Call.launch
    monkeypatch.setattr(Call, "launch", lambda call, arrays: launch(call, [*arrays[:-1], arrays[-1][::-1]]))
    with pytest.warns(UserWarning, match="gave wrong values"):
        (outcome,) = jc.autotune(jc.gemm, spec(8, 64), shaped(jnp.int4, (32, 1), 64, 32), progress=False).operations
    assert outcome.status == "failed"


@pytest.mark.parametrize(
    "options", ["--weights int4 --block 32", "--weights e4m3 --dtype e4m3 --verify host", "--dtype e5m2"]
)
@pytest.mark.thorough
def test_profile(options, anywhere):
    (row,) = json.loads(command(f"profile -m 24 -n 64 -k 256 --rounds 1 --json {options}").stdout)
    assert row["verdict"] == "passed"


def test_a_format_that_no_kernel_has():
    assert (
        "dtype=int8 is not allowed with weights=int4" in command("emit --arch sm90 --weights s4 --dtype s8", 2).output
    )
