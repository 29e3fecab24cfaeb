"""At each limit there is a kernel whose numbers fit their fields. Past it, the reason names the limit."""

import functools
import re
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import BF16, F16, F32, assert_same, integers, plan_of, spec, wide

import jax_cutlass as jc
from jax_cutlass.backends import launch as recipes
from jax_cutlass.fusion import partition
from jax_cutlass.lowering.target import find_gpu
from jax_cutlass.tuning import discovery

EXTENT, BLOCKS, GROUPS = 2**31 - 1024, 2**31 - 1, 2**16
SMALL = spec(256, 256)


def sizes(*shape):
    return spec(*shape, dtype=jnp.int32)


def summed(a, b, **options):
    return jc.gemm(a, b, epilogue=jnp.sum, **options)


def conv(x, w, groups=1, **options):
    numbers = ("NWC", "WIO", "NWC")
    return jc.conv_general_dilated(x, w, (1,), "SAME", None, None, numbers, groups, **options)


def filter_gradient(x, w, **options):
    return jax.grad(lambda w: conv(x, w, 2, **options).astype(F32).sum())(w)


def batched_ragged_dot(*args, **options):
    return jax.vmap(functools.partial(jc.ragged_dot, **options), (0, None, 0))(*args)


# A function, its arguments for a size, a size that fits, one that does not, and what the reason says.
LIMITS = {
    "rows": (jc.gemm, lambda x: (spec(x, 8), spec(8, 8)), EXTENT, EXTENT + 1, f"extent .* {EXTENT}"),
    "columns": (jc.gemm, lambda x: (spec(8, 8), spec(8, x)), EXTENT, EXTENT + 1, f"extent .* {EXTENT}"),
    "terms": (jc.gemm, lambda x: (spec(8, x), spec(x, 8)), EXTENT, EXTENT + 1, f"extent .* {EXTENT}"),
    "batch": (jc.gemm, lambda x: (spec(x, 8, 8),) * 2, EXTENT, EXTENT + 1, f"extent .* {EXTENT}"),
    "complex terms": (
        functools.partial(jc.gemm, trans_b=True),
        lambda x: (spec(1024, x, dtype="complex64"),) * 2,
        EXTENT // 2,
        EXTENT // 2 + 2,
        f"real numbers.* {EXTENT}",
    ),
    "tiles": (summed, lambda x: (spec(x, 8), spec(8, x)), 2**21, 2**24, f"tiles.* {BLOCKS}"),
    "groups": (
        jc.ragged_dot,
        lambda x: (spec(64, 8), spec(x, 8, 8), sizes(x)),
        GROUPS,
        GROUPS + 1,
        f"groups.* {GROUPS}",
    ),
    "groups of a batch": (
        batched_ragged_dot,
        lambda x: (spec(x, 2, 8), spec(4094, 8, 8), sizes(x, 4094)),
        2**19 - 1,
        2**19,
        f"groups in all.* {BLOCKS}",
    ),
    "pixels": (conv, lambda x: (spec(1, x, 8), spec(3, 8, 8)), 2**26, 2**30, f"counts .* {2**30}"),
    "a convolution's tiles": (conv, lambda x: (spec(1, 2**26, 8), spec(3, 8, x)), 2**10, 2**24, f"tiles.* {BLOCKS}"),
    "a group's terms": (
        functools.partial(conv, groups=2),
        lambda x: (spec(1, 8, 2 * x), spec(9, x, 128)),
        2**27,
        2**28,
        f"terms.* {EXTENT}",
    ),
    "a group's filter": (
        filter_gradient,
        lambda x: (spec(1, 16, 2 * x), spec(9, x, 128)),
        2**27,
        2**28,
        f"rows.* {EXTENT}",
    ),
    "all groups' channels": (
        functools.partial(conv, groups=1024),
        lambda x: (spec(1, 8, 1024 * x), spec(3, x, 2**16)),
        2**20,
        2**21,
        f"channels.* {EXTENT}",
    ),
}


@pytest.mark.parametrize("name", LIMITS)
def test_at_and_past_a_limit(name):
    function, arguments, most, too_many, reason = LIMITS[name]
    demanded = functools.partial(function, implementation="cutlass")
    (kernel,) = discovery.kernels_of(demanded, arguments(most), find_gpu("sm90"))
    assert all(0 < launch.blocks <= BLOCKS for launch in recipes.recipe(kernel).launches)
    (operation,) = plan_of(function, *arguments(too_many))
    assert operation.path == "xla" and re.search(reason, operation.reason)
    with pytest.raises(NotImplementedError, match=reason):
        plan_of(demanded, *arguments(too_many))


@pytest.mark.parametrize(
    "config, extent, reason",
    [
        ("warp_gemv_1x32_m8", 2**18, "tiles and parts"),
        ("hopper_cooperative_128x128_c2x1_split1024_m8", 2**18, "tiles and parts"),
        ("hopper_cooperative_128x128_c1x1_split2_m8", 2**20, "slices of partial sums"),
    ],
)
def test_a_config_can_make_too_many_blocks(config, extent, reason):
    with pytest.raises(NotImplementedError, match=f"{reason}.* {BLOCKS}"):
        plan_of(functools.partial(jc.gemm, config=config), spec(extent, 2**16), spec(2**16, extent))


@pytest.mark.parametrize("fields, extent, reason", [({}, 2**23, "tiles"), ({"stream_k": True}, 2**17, "steps")])
def test_the_collective_family_counts_in_ints(fields, extent, reason):
    config = jc.Config(
        collective="sm90", schedule="cooperative", tile_m=128, tile_n=128, tile_k=64, alignment=8, **fields
    )
    gemm = functools.partial(jc.gemm, config=config)
    assert discovery.kernels_of(gemm, [spec(extent // 2, extent // 2)] * 2, find_gpu("sm90"))[0].config == config
    with pytest.raises(ValueError, match=f"takes {BLOCKS} {reason}"):
        plan_of(gemm, *[spec(extent, extent)] * 2)


def test_a_huge_member_has_a_launch_of_its_own():
    grouped = lambda a, b, c: jc.grouped_gemm([(a, b), (c, c), (c, c)], implementation="cutlass")
    for columns, launches in ((2**14, 1), (2**14 + 1, 2)):
        found = plan_of(grouped, spec(2**14, 8), spec(8, columns), SMALL)
        assert [each.path for each in found] == ["cutlass"] * launches


def chain(count, step):
    return lambda acc: functools.reduce(step, range(count), acc)


@pytest.mark.parametrize(
    "epilogue",
    [
        chain(3000, lambda x, _: jax.lax.sin(x)),
        chain(1500, lambda x, i: x.astype((F16, BF16)[i % 2])),
        lambda acc: [acc + i for i in range(250)],
    ],
    ids=["operations", "casts", "results"],
)
@pytest.mark.thorough
def test_a_long_epilogue_is_cut_in_few_attempts(epilogue):
    with mock.patch.object(partition, "Builder", wraps=partition.Builder) as attempts:
        (operation,) = plan_of(functools.partial(jc.gemm, epilogue=epilogue), SMALL, SMALL)
    assert "24 arrays, 1024 instructions" in operation.unfused[0] and attempts.call_count <= 20


def test_a_chain_of_casts_after_the_cut_needs_no_recursion():
    casts = chain(2000, lambda x, i: x.astype((jnp.int32, F32)[i % 2]))
    assert plan_of(functools.partial(jc.gemm, epilogue=casts), SMALL, SMALL)[0].unfused


@pytest.mark.parametrize("dtype, most", [(BF16, 16), (F32, 8)])
def test_how_many_results_a_kernel_has(dtype, most):
    for count in (most, most + 1):
        epilogue = lambda acc, count=count: [acc + i for i in range(count)]
        gemm = functools.partial(jc.gemm, epilogue=epilogue, preferred_element_type=dtype)
        assert bool(plan_of(gemm, SMALL, SMALL)[0].unfused) == (count > most)


@pytest.mark.gpu
def test_the_most_groups(poisoned):
    rng = np.random.default_rng(0)
    x, w = integers(rng, 300, 8), integers(rng, GROUPS, 8, 8)
    groups = np.sort([0, GROUPS - 1, *rng.integers(GROUPS, size=298)])
    found = jc.ragged_dot(x, w, np.int32(np.bincount(groups)), implementation="cutlass")
    assert_same(found, np.einsum("mk,mkn->mn", wide(x), wide(w[groups])))


def test_a_sum_of_no_terms_is_the_epilogue_of_zeros(emulated):
    a, b, bias = np.ones((5, 0), BF16), np.ones((0, 8), BF16), np.arange(-4, 4).astype(BF16)
    epilogue = lambda acc: (acc + 1, acc.sum(0))
    shifted, sums = jc.gemm(a, b, bias=bias, activation="relu", epilogue=epilogue, implementation="cutlass")
    exact = np.broadcast_to(np.maximum(wide(bias), 0), (5, 8))
    assert_same(shifted, exact + 1)
    assert_same(sums, exact.sum(0))
    assert not emulated
