"""The kernel of a sum of two products is exact under each schedule, layout, cluster and division of K."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import BF16, F16, F32, assert_same, integers, spec, wide

import jax_cutlass as jc
from jax_cutlass.backends import heuristic, kernels
from jax_cutlass.lowering import kernel_call
from jax_cutlass.plan import Gpu
from jax_cutlass.runtime import compiler
from jax_cutlass.tuning import discovery
from jax_cutlass.variants.summed.variant import Summed

pytestmark = pytest.mark.usefixtures("always_merged")


class Case(NamedTuple):
    config: str
    layouts: str  # A letter for each of the four operands, which is "t" if it is stored transposed.
    k: int
    rank: int
    dtype: type = BF16
    result: type = F32
    ending: str = ""


CASES = {
    "cooperative": Case("cooperative_128x256_c1x1_m8", "nnnn", 200, 16, result=BF16),
    "pingpong": Case("pingpong_128x192_c2x1_m8", "ntnt", 136, 8, result=BF16),
    "rows_contiguous": Case("pingpong_64x96_c1x2_m8", "tntn", 256, 24),
    "two_steps": Case("cooperative_128x128_c2x2_m8", "tttt", 584, 72),
    "unlike_and_unaligned": Case("cooperative_192x96_c1x1_m8", "nntt", 100, 4, F16),
    "split_k": Case("cooperative_128x64_c1x1_split19_m8", "nnnn", 1032, 128),  # Each step is a part.
    "cluster_k": Case("cooperative_64x64_c1x1_k8_m8", "ntnt", 584, 72),  # The last block has the second product.
    "stream_k": Case("cooperative_128x128_c1x1_stream_m8", "nnnn", 1032, 128),
    "swap_ab": Case("swapped_128x32_c2x1_m8", "tnnt", 200, 16),
    "transposed_result": Case("pingpong_64x128_c2x1_m8", "nnnt", 200, 16, ending="transpose"),
    "batched": Case("cooperative_64x128_c1x2_m8", "nnnn", 200, 16, ending="bias of each sequence"),
}


def layer(case, numpy=False):
    def dot(a, b):
        return a @ b if numpy else jnp.matmul(a, b, preferred_element_type=case.result)

    def function(*arrays):
        x, w, t, b = (each.T if letter == "t" else each for each, letter in zip(arrays, case.layouts))
        total = dot(x, w) + dot(t, b)
        if case.ending == "bias of each sequence":
            return total.reshape(2, -1, total.shape[1]) + arrays[4]
        return total.T * 2 if case.ending == "transpose" else total

    return function


def shapes(case, m, n):
    plain = (m, case.k), (case.k, n), (m, case.rank), (case.rank, n)
    operands = [spec(*x[:: -1 if letter == "t" else 1], dtype=case.dtype) for x, letter in zip(plain, case.layouts)]
    return [*operands, spec(2, 1, n, dtype=case.result)]


@pytest.fixture(params=CASES)
def case(request, monkeypatch):
    """Each case in turn, whose config the heuristic chooses for a sum."""
    case, choose = CASES[request.param], heuristic.choose
    config = jc.Config.parse(f"hopper_{case.config}")
    monkeypatch.setattr(heuristic, "choose", lambda x, gpu: config if x.demands.policies else choose(x, gpu))
    return case


def test_one_kernel_is_exact(case, on_kernels):
    # On the GPU, each block has several tiles unless K is split.
    m, n = (2600, 2824) if on_kernels and "split" not in case.config else (136, 200)
    rng = np.random.default_rng(0)
    arrays = [integers(rng, *each.shape, dtype=each.dtype) for each in shapes(case, m, n)]
    with kernel_call.watching() as calls:
        result = jax.jit(jc.fuse(layer(case)))(*arrays)
    (kernel,) = (call.kernel for call in calls)
    assert isinstance(kernel.fused.variant, Summed) and kernel.config.name == f"hopper_{case.config}"
    assert kernel.layout.swapped == (case.ending == "transpose")
    assert kernel.layout.batched == case.ending.startswith("bias")
    assert bool(kernel.split.spans) == (kernel.config.split_k > 1 or kernel.config.stream_k)
    assert_same(result, layer(case, numpy=True)(*map(wide, arrays)))


@pytest.mark.thorough
def test_its_loaders_need_no_local_memory(case):
    (kernel,) = discovery.kernels_of(jc.fuse(layer(case)), shapes(case, 2600, 2824), Gpu.typical(90))
    binary = compiler.build(kernels.emit(kernel))
    code = compiler.sass(binary)
    assert not binary.spilled_bytes and " STL" not in code and " LDL" not in code
