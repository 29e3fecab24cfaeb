"""Generates the source of attention's kernels. It holds no extents but the widths, so shapes share cubins."""

from collections.abc import Iterable, Mapping, Sequence

from jax_cutlass.attention.kernels.functions import FIRST_GRADIENT, INDICES
from jax_cutlass.attention.kernels.tiling import Pass, Tiling, padded
from jax_cutlass.attention.spec import KEY
from jax_cutlass.backends import headers
from jax_cutlass.backends.instance import Binding, declared
from jax_cutlass.backends.source import ARITHMETIC_FLAGS, entry
from jax_cutlass.epilogue.codegen import generate, member
from jax_cutlass.epilogue.graph import Graph
from jax_cutlass.plan.maths import round_up
from jax_cutlass.runtime.compiler import Source

START, THREADS = "_start", 384
_REGISTERS = 504  # A thread of each of the three warpgroups has so many in all.
_ATOMS = {"bfloat16": "F32BF16BF16", "float16": "F32F16F16"}


def constants(tiling: Tiling, dtype: str, widths: tuple[int, int], **others: int) -> list[str]:
    """Returns the lines of the struct that instantiates one kernel."""
    kind, (width, value_width) = tiling.kind, widths
    values = {
        **{"Forward": kind is Pass.FORWARD, "Transposed": kind.is_transposed},
        **{"HasSlopes": kind.has_slopes, "HasWeights": kind.has_weights},
        **{"Width": round_up(width, 16), "ValueWidth": round_up(value_width, 16)},
        **{"PaddedWidth": padded(width), "PaddedValueWidth": padded(value_width)},
        **{"Columns": tiling.columns, "Stages": tiling.stages, "RowStages": tiling.row_stages},
        "SharedBytes": tiling.shared_bytes,
        **{"Registers": tiling.registers, "ProducerRegisters": _REGISTERS - 2 * tiling.registers},
    }
    atom = f"cute::SM90::GMMA::MMA_64x{{}}x16_{_ATOMS[dtype]}_{{}}<Major::K, Major::{{}}>"
    aliases = {
        "Element": headers.ELEMENTS[dtype],
        "ScoreAtom": atom.format(tiling.columns, "SS", "K"),
        "Atom": atom.format(padded(width), "RS", "MN"),
        "ValueAtom": atom.format(padded(value_width), "RS", "MN"),
    }
    return declared(kind.name, values | others, [f"using {name} = {kind};" for name, kind in aliases.items()])


def score(graph: Graph, wanted: Sequence[int]) -> list[str]:
    """Returns the lines of the struct that reads a score's operands, runs its function, and records its gradients.

    The gradient of an operand that varies with the key is written for each score, and any other is summed by rows.
    """
    operands = dict(enumerate(graph.inputs[INDICES:]))
    reads = [f"v.{member('in', index, 0)} = at.{name};" for index, name in enumerate(("query", "key"))]
    for index, operand in operands.items():
        bits, minor = sum(1 << label for label in operand.labels), operand.labels[-1] if operand.labels else -1
        load = f"load<{headers.ELEMENTS[operand.dtype]}, {bits}, {minor}>(operand{index}, at)"
        reads.append(f"v.{member('in', INDICES + index, 0)} = {load};")
    records, finishes = list[str](), list[str]()
    for place, index in enumerate(wanted):
        term = f"v.{member('out', FIRST_GRADIENT + place, 0)}"
        if KEY in operands[index].labels:
            records.append(f"*gradient{index}.at(at.plane, at.query, at.key) = {term};")
        else:
            records.append(f"sums[{place}] += {term};")
            write = f"*gradient{index}.at(plane, query, 0) = sum;"
            finishes.append(f"if (const float sum = row_sum(sums[{place}]); writes) {write}")
    members = [
        f"using RowSums = float[{max(len(wanted), 1)}];",
        "const Function& function;",
        "float fill;",
        *(f"Array<const {headers.ELEMENTS[x.dtype]}::Bits> operand{index};" for index, x in operands.items()),
        *(f"Array<float> gradient{index};" for index in wanted),
        *_method(
            "Function::Values operator()(const Position& at, float product, float cotangent)",
            ["Function::Values v{product, cotangent};", *reads, "function(v);", "return v;"],
        ),
        *_method("void record(const Function::Values& v, const Position& at, RowSums& sums)", records),
        *_method("void finish(const RowSums& sums, Plane plane, int query, bool writes)", finishes),
    ]
    return [generate(graph).text, "", *declared("Score", {}, members)]


def _method(signature: str, body: Iterable[str]) -> list[str]:
    return [f"JC_INLINE {signature} const {{", *(f"  {line}" for line in body), "}"]


def unit(name: str, header: str, declarations: Sequence[str], kernels: Mapping[Pass, Binding]) -> Source:
    """Returns the source with these kernels, and with the one that clears their counters."""
    lines = [
        f'#include "attention/kernels/{header}.cuh"',
        "namespace jc::attention {\n",
        *declarations,
        entry(name + START, "1", "start", Binding("counters", {"Counters* counters": b""})),
        *(entry(name + kind.value, f"{THREADS}, 1", f"run<{kind.name}>", each) for kind, each in kernels.items()),
        "}  // namespace jc::attention\n",
    ]
    return Source(name, "\n".join(lines), ("-arch=sm_90a", *ARITHMETIC_FLAGS), headers.FOLDER, headers.SKIPPED)
