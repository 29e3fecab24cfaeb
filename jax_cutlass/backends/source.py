"""Generates the source that instantiates a family's templates. It holds no extents, so shapes share cubins."""

from jax_cutlass.backends import headers, launch, scale_factors, segments
from jax_cutlass.backends.backend import templates_of
from jax_cutlass.backends.instance import Binding, declared
from jax_cutlass.backends.kernel import Kernel
from jax_cutlass.epilogue.codegen import generate
from jax_cutlass.epilogue.operations import VALUE_TYPES
from jax_cutlass.plan.split_k import finish_ahead_bytes, max_finish_teams
from jax_cutlass.runtime.compiler import Source

# These make division and square roots accurate to two units in the last place, as XLA's are, and need no subroutine.
ARITHMETIC_FLAGS = ("-prec-div=false", "-prec-sqrt=false")


def emit(kernel: Kernel) -> Source:
    config, problem, shape = kernel.config, kernel.problem, kernel.resources.shape
    backend = templates_of(config)
    instance, halves = backend.instance(kernel), problem.demands.halves
    majors = "".join("k" if k_major else axis for k_major, axis in zip((problem.k_major_a, problem.k_major_b), "mn"))
    additions = kernel.fused.variant.additions(kernel)
    name = f"jax_cutlass_{config.schedule}_{config.tile_m}x{config.tile_n}_{problem.math.name}_{majors}"
    name += additions.suffix
    # The epilogue reads these constants. Their values here are those of the split-K reduction kernel.
    finish = {
        "Overlaps": kernel.gpu.architecture.overlaps,
        "Batched": kernel.layout.batched,
        **dict.fromkeys(("HasTileList", "MGrouped", "KGrouped", "Grouped"), False),
        "Halves": halves,
        "Interleaved": False,
        "RowBlocks": 1,
        "BlockPitch": 16,
        "WarpN": 32 * halves,
        "BoxN": 32,
        "Unrolled": True,
        "SubtileParts": kernel.parts.sliced,
        "PartRows": kernel.parts.rows,
        **additions.constants,
    }
    main = finish | {
        "Interleaved": problem.demands.interleaved,
        "RowBlocks": shape.row_blocks,
        "BlockPitch": shape.block_pitch,
        "WarpN": shape.warp_columns,
        "Unrolled": problem.demands.unrolled(shape),
        "TileM": shape.rows,
        "TileN": shape.columns,
        "ItemBytes": problem.math.item_size,
        "TileK": problem.math.tile_k,
        "PartsB": 1 if problem.demands.interleaved else halves,
        **dict.fromkeys(("ClusterM", "ClusterN", "ClusterK"), 1),
        "Promotes": problem.math.promotes,
        "KMajorA": problem.k_major_a,
        "KMajorB": problem.k_major_b,
        **dict(zip(("ConjugateA", "ConjugateB"), kernel.fused.conjugates[:: -1 if kernel.layout.swapped else 1])),
        "WholeTiles": config.split_k == 1,
        "SplitK": bool(kernel.finish_ports),
        "SharedBytes": kernel.resources.shared_bytes,
    }
    main |= segments.constants(kernel.graph, problem.demands.segments, shape.warp_columns, kernel.ports)
    finish |= segments.constants(kernel.graph, problem.demands.segments, 32, kernel.finish_ports)
    # The atoms for integers take unsigned ones, which also wrap around.
    total = f"using Sum = {VALUE_TYPES[problem.math.accumulator].replace('int32', 'uint32')};"
    # A skewed kernel loses more from one resident block fewer than from a few spills in a large epilogue.
    resident = kernel.resources.resident if kernel.resources.staging or kernel.resources.skewed else 1
    quantized, formats = scale_factors.declarations(problem, shape, len(kernel.factor_parts))
    includes, arguments = [f"backends/{backend.name}/{instance.template.lower()}.cuh"], "C"
    if own := problem.demands.policies:
        includes, arguments = [*includes, f"{own.folder}/{backend.name}.cuh"], "C, OwnPolicies<C>"
    aliases = [total, *formats, *instance.aliases, *additions.aliases]
    lines = [
        *(f'#include "{header}"' for header in includes),
        "using namespace jc;",
        f"using namespace jc::{backend.name};\n",
        *declared("C", main | quantized | dict(instance.constants), aliases),
        generate(kernel.graph).text + "\n",
        entry(name, f"{shape.threads}, {resident}", f"{instance.template}<{arguments}>::run", launch.of_main(kernel)),
    ]
    if kernel.finish_ports:
        teams = max_finish_teams(problem)
        lines += declared("S", finish | {"AheadBytes": finish_ahead_bytes(config), "MaxTeams": teams}, [total])
        lines.append(entry(name + launch.FINISH, str(128 * teams), "SplitKReduction<S>::run", launch.of_finish(kernel)))
    lines += [line.replace("{name}", name) for line in additions.entries]
    flags = [f"-arch=sm_{kernel.gpu.capability}{backend.arch_suffix}", *ARITHMETIC_FLAGS]
    if problem.invariant:  # Otherwise, kernels could differ in which products and sums the compiler merges.
        flags.append("-fmad=false")
    elif any(node.op in ("segment_max", "segment_min") for node in kernel.graph.nodes):
        flags.append("-fmad=false")  # An extreme must be one of the values, which each round computes again.
    return Source(name, "\n".join(lines), (*flags, *instance.flags), headers.FOLDER, headers.SKIPPED)


def entry(name: str, launch_bounds: str, function: str, binding: Binding) -> str:
    """Returns the text of one kernel, which passes its parameters to the function."""
    parameters = (x if "* " in x else f"const __grid_constant__ {x}" for x in binding.parameters)
    signature = f"{name}(\n    " + ",\n    ".join(parameters) + ")"
    call = f"{function}(\n      {binding.arguments})"
    return f'extern "C" __global__ __launch_bounds__({launch_bounds}) void {signature} {{\n  {call};\n}}\n'
