"""The machine code orders its memory accesses as PTX demands: between kernels that overlap, and between proxies.

These races are too rare to show in a run, so the tests read the SASS of a kernel of each kind.
"""

import functools
import re

import jax
import jax.numpy as jnp
import pytest
from architectures import GatedBlock
from attentions import compiled_passes
from support import compiled_kernels, spec
from zoo import decoding
from zoo.model import Size

import jax_cutlass as jc
from jax_cutlass.backends import kernels
from jax_cutlass.backends import launch as recipes
from jax_cutlass.plan.arch import Gpu
from jax_cutlass.runtime import compiler
from jax_cutlass.tuning import discovery

WAIT, TRIGGER, PROXY_FENCE = "ACQBULK", "PREEXIT", "FENCE.VIEW.ASYNC"  # the first two are griddepcontrol's
GLOBAL_ACCESS = re.compile(r"\b(LDG|STG|LD\.|ST\.|ATOMG|REDG|UTMALDG|UTMASTG)")
X, E4M3 = spec(512, 512), jnp.float8_e4m3fn


def quantized(dtype, block, *shape):
    return jax.eval_shape(lambda x: jc.quantize(x, dtype, block=block), spec(*shape))


def gemm(config=None, **options):
    return functools.partial(jc.gemm, config=config, implementation="cutlass", **options)


INT4 = quantized(jnp.uint4, (128, 1), 4096, 4096)
BLOCK_SCALED = quantized(E4M3, (1, 128), 512, 512), quantized(E4M3, (128, 128), 512, 512)
STREAM_K = gemm("hopper_cooperative_128x64_c1x1_stream_m8")
SMALL_TILE = {"schedule": "multistage", "tile_m": 32, "tile_n": 64, "warp_m": 16, "warp_n": 32}
# Each has a piece of source that shows which kind it is, a function and its arguments.
HOPPER = {
    "residual": ("TmaLoad", gemm("hopper_pingpong_64x64_c2x1_m8"), X, X, X),
    "stream_k": ("SplitKReduction<S>", STREAM_K, spec(512, 8192), spec(8192, 512)),
    "swapped": ("kSwapAB = true", gemm("hopper_swapped_128x16_c1x1_k2_m8"), spec(16, 512), X),
    "complex": ("kComplex = true", gemm("hopper_swapped_128x16_c1x1_m8"), *[spec(512, 512, dtype="complex64")] * 2),
    "decoding": ("kWarpwise = false", gemm(), spec(64, 4096), INT4),
    "decoding_few_rows": ("kWarpwise = true", gemm(), spec(1, 4096), INT4),
    "promoted": ("kPromotes = true", gemm("hopper_cooperative_128x64_c1x1_m8"), *BLOCK_SCALED),
    "ragged": (
        "TileListBuilder<C>",
        functools.partial(jc.ragged_dot, config="hopper_cooperative_128x64_c1x1_m8"),
        *(X, spec(4, 512, 512), spec(4, dtype="int32")),
    ),
    "gathered": (
        "kPacksTaps = true",
        functools.partial(jc.conv, strides=2, implementation="cutlass"),
        *(spec(8, 224, 224, 3), spec(3, 3, 3, 64)),
    ),
}
WARP = {
    "gemv": ("SplitKReduction<S>", gemm(jc.Config(schedule="gemv", tile_m=1, tile_n=32, split_k=2)), spec(1, 512), X),
    "unaligned": ("kAlignmentA = 1;", gemm(jc.Config(**SMALL_TILE)), spec(64, 501), spec(501, 64)),
}


def planned(function, *arguments, capability=90):
    (kernel,) = discovery.kernels_of(function, arguments, Gpu.typical(capability))
    return kernel


def instructions(binary):
    """Returns the instructions of each kernel, by its name."""
    _, *pieces = re.split(r"^\.text\.(\w+):", compiler.sass(binary), flags=re.MULTILINE)
    return {name: re.findall(r"/\*[0-9a-f]{4,}\*/\s+(.*?) ?;", text) for name, text in zip(pieces[::2], pieces[1::2])}


@functools.cache
def launches(case, capability=90):
    """Returns the instructions of each kernel that a case launches, in the order of the launches."""
    sign, *call = (HOPPER | WARP)[case]
    kernel = planned(*call, capability=capability)
    source = kernels.emit(kernel)
    assert sign in source.text
    code = instructions(compiler.build(source))
    return [code[source.name + launch.suffix] for launch in recipes.recipe(kernel).launches]


def places(pattern, code):
    return [index for index, instruction in enumerate(code) if re.search(pattern, instruction)]


EVERY_KIND = pytest.mark.parametrize("case, capability", [*((x, 90) for x in HOPPER | WARP), ("gemv", 120)])


@EVERY_KIND
def test_no_load_can_pass_the_wait_for_the_predecessor(case, capability):
    for code in launches(case, capability):
        assert places(WAIT, code)[0] < places(GLOBAL_ACCESS, code)[0]
        assert not places(r"LDG\S*\.CONSTANT", code)


@EVERY_KIND
def test_only_a_kernels_own_successor_may_start_early(case, capability):
    *earlier, last = launches(case, capability)
    assert not places(TRIGGER, last)
    for code in earlier:
        assert places(WAIT, code)[0] < places(TRIGGER, code)[0]


@pytest.mark.thorough
def test_stream_k_starts_no_successor_where_no_reduction_follows():
    """One cubin serves shapes with and without partial sums, so its trigger depends on its arguments."""
    whole = planned(STREAM_K, spec(128 * Gpu.typical(90).multiprocessors, 8192), spec(8192, 128))
    assert len(recipes.recipe(whole).launches) == 1
    assert kernels.emit(whole) == kernels.emit(planned(*HOPPER["stream_k"][1:]))
    code, _ = launches("stream_k")
    (wait,), (trigger,) = places(WAIT, code), places(TRIGGER, code)
    assert places(rf"^@\S+ (BRA|{TRIGGER})", code[wait : trigger + 1])


def loaded_registers(instruction):
    """Returns the registers that a load from shared memory fills, or none for another instruction."""
    if not (load := re.search(r"\b(LDSM?)(\S*) R(\d+)", instruction)):
        return frozenset()
    counts = {"2": 2, "4": 4} if load[1] == "LDSM" else {"64": 2, "128": 4}
    return frozenset(range(int(load[3]), int(load[3]) + counts.get(load[2].rpartition(".")[2], 1)))


@pytest.mark.parametrize("case", HOPPER)
@pytest.mark.thorough
def test_shared_loads_are_complete_before_tma_may_overwrite_their_source(case):
    assert_loads_precede_handovers(max(launches(case), key=lambda each: len(places("UTMALDG", each))))


def assert_loads_precede_handovers(code):
    """A load is complete once an instruction has used its result, or a proxy fence has followed it."""
    handovers, in_flight = places(r"SYNCS\.ARRIVE\S*\.A1T0|UTMALDG", code), []
    assert places(r"SYNCS\.ARRIVE\S*\.A1T0", code)  # which releases a stage
    for index, instruction in enumerate(code):
        used = set(map(int, re.findall(r"\bR(\d+)", instruction)))
        in_flight = [] if PROXY_FENCE in instruction else [x for x in in_flight if not loaded_registers(x) & used]
        assert not (in_flight and index in handovers), instruction
        if loaded_registers(instruction):
            in_flight.append(instruction)


@pytest.mark.parametrize(
    "case, write, read", [("residual", r"\bSTSM?\b", "UTMASTG"), ("gathered", r"SYNCS\.PHASECHK", "GMMA")]
)
def test_a_proxy_fence_lies_between_the_writes_of_threads_and_asynchronous_reads(case, write, read):
    """Gathered pixels are written by other warps, so there the barrier that awaits them stands for the write."""
    (code,) = launches(case)
    assert places(read, code)
    for reader in places(read, code):
        assert places(PROXY_FENCE, code[places(write, code[:reader])[-1] : reader])


@pytest.mark.thorough
def test_attentions_kernels_wait_for_their_predecessors_and_for_their_shared_loads():
    """Each call starts with the kernel that clears its counters, which alone may start its successor early."""
    found = {name: code for _, binary in compiled_passes() for name, code in instructions(binary).items()}
    assert sorted(name.partition("bfloat16")[2] for name in found) == ["", "_dkv", "_dq", "_start", "_start"]
    for name, code in found.items():
        wait = places(WAIT, code)[0]
        assert wait < places(GLOBAL_ACCESS, code)[0] and not places(r"LDG\S*\.CONSTANT", code)
        if name.endswith("_start"):
            assert wait < places(TRIGGER, code)[0]
        else:
            assert not places(TRIGGER, code)
            assert_loads_precede_handovers(code)


@pytest.mark.parametrize("int4", [False, True])
@pytest.mark.thorough
def test_a_chains_kernels_load_only_weights_before_their_wait(int4):
    model = decoding.llama(GatedBlock(4096, 8192, 8, 2), Size(1, 2, 1024, 40000), int4=int4)
    ((_, binary),) = compiled_kernels(jc.fuse(model.generate), *jax.eval_shape(model.start))
    found = instructions(binary)
    assert len(found) == 6 and not binary.spilled_bytes
    for name, code in found.items():
        (wait,) = places(WAIT, code)
        assert wait < places(r"\b(LDG|STG|LD\.|ST\.)", code)[0] and not places(r"LDG\S*\.CONSTANT", code)
        assert all(code[index].startswith("@") or "BRA" in code[index - 1] for index in places(TRIGGER, code))
        if "product" in name and places(r"SYNCS\.ARRIVE\S*\.A1T0", code):
            assert_loads_precede_handovers(code)
