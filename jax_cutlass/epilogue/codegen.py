"""Generates C++ for an epilogue graph: a function object that computes one element, on the GPU or on the host."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from jax_cutlass.epilogue import rounds
from jax_cutlass.epilogue.graph import Graph, Input, Node, Output, constant_of
from jax_cutlass.epilogue.operations import COMPLEX, EXPONENTIALS, OPERATIONS, ROUNDED_FLOATS, VALUE_TYPES

# These are the function that combines two terms of each kind of total, and the bits of the float that it starts from.
_COMBINING = {"segment_sum": ("add", 0), "segment_max": ("maximum", 0xFF800000), "segment_min": ("minimum", 0x7F800000)}


@dataclass(frozen=True)
class Function:
    """The generated C++ of an epilogue, with the value that the kernel receives for it.

    `text` defines the struct `Function`, whose `Values` have the members acc0, acc1 and those that `member` names.
    `constants` holds the bytes of that struct. Numeric constants are thus kernel arguments, and an epilogue that
    differs only in them reuses the kernel.
    """

    text: str
    constants: bytes


def member(direction: str, index: int, half: int) -> str:
    """Returns the name in `Values` of one gate half of an input or an output. `direction` is "in" or "out"."""
    return f"{direction}{index}_{half}"


def members(graph: Graph, direction: str) -> dict[str, str]:
    """Returns the C++ type of each member of `Values` for the graph's inputs ("in") or outputs ("out"), by name."""
    arrays: Sequence[Input | Output] = graph.inputs if direction == "in" else graph.outputs
    return {
        member(direction, index, half): VALUE_TYPES[array.dtype]
        for index, array in enumerate(arrays)
        for half in range(graph.halves(array))
    }


def generate(graph: Graph) -> Function:
    """Returns the graph as C++, with one statement for each node.

    A value of a 16-bit or 8-bit float type is held in a float and rounded explicitly. An output takes the unrounded
    value where its store rounds anyway.
    """
    constants: list[bytes] = []
    body, totals = [], rounds.totals(graph)
    for index, node in enumerate(graph.nodes):
        if index in totals:
            node = replace(node, attribute=[*totals].index(index))
            body.append(f"v.terms[{node.attribute}] = x{node.args[0]};")
        expression = _expression(node, constants)
        if _is_rounded(node):
            body.append(f"const float exact{index} = {expression};")
            expression = f"round_{node.dtype}(exact{index})"
        body.append(f"const {VALUE_TYPES[node.dtype]} x{index} = {expression};")
    for index, output in enumerate(graph.outputs):
        for half, result in enumerate(output.nodes):
            storing_rounds = _is_rounded(graph.nodes[result]) and not output.reduction
            value = f"{'exact' if storing_rounds else 'x'}{result}"
            if output.reduction == EXPONENTIALS:  # This is the state of one value. That of moments has a 0 there.
                value = f"{{{value}, 1}}"
            body.append(f"v.{member('out', index, half)} = {value};")

    declared = (
        dict.fromkeys(("acc0", "acc1"), VALUE_TYPES[graph.accumulator]) | members(graph, "in") | members(graph, "out")
    )
    if graph.segment:
        declared |= {"partner": VALUE_TYPES[graph.accumulator], "side": "bool"}
        declared |= {f"{name}[{max(len(totals), 1)}]": "float" for name in ("terms", "totals")}
    packed = b"".join(constants) or bytes(4)
    lines = [
        "struct Function {",
        f"  uint32_t constants[{len(packed) // 4}];",
        f"  struct Values {{ {' '.join(f'{kind} {name};' for name, kind in declared.items())} }};",
        *(f"  {line}" for line in _about_totals(graph)),
        "  JC_MATH void operator()(Values& v) const {",
        "    using namespace jc::math;",
        *(f"    {line}" for line in body),
        "  }",
        "};",
    ]
    return Function("\n".join(lines), packed)


def _about_totals(graph: Graph) -> list[str]:
    """Returns the static members that tell segments.cuh in which round each total is taken, and how."""
    if not graph.segment:
        return []
    totals = rounds.totals(graph)
    kinds = [_COMBINING[graph.nodes[index].op] for index in totals]

    def by_total(choices: Sequence[object]) -> str:
        return "{ return " + "".join(f"total == {i} ? {each} : " for i, each in enumerate(choices)) + "0; }"

    return [
        f"static constexpr int kTotals = {len(totals)}, kRounds = {len({*totals.values()})};",
        "static constexpr int round_of(int total) " + by_total([*totals.values()]),
        "static JC_MATH float identity(int total) " + by_total([f"jc::math::bit_cast<float>({x}u)" for _, x in kinds]),
        "static JC_MATH float combine(int total, float x, float y) "
        + by_total([f"jc::math::{name}(x, y)" for name, _ in kinds]),
    ]


def _is_rounded(node: Node) -> bool:
    """Returns whether the node is computed in float and must then be rounded to its narrower dtype."""
    return bool(node.args) and node.dtype in ROUNDED_FLOATS


def _expression(node: Node, constants: list[bytes]) -> str:
    """Returns the C++ expression for a node. A numeric constant's words are appended to `constants`."""
    kind = VALUE_TYPES[node.dtype]
    if node.op == "accumulator":
        return f"v.acc{node.attribute}"
    if node.op in ("partner", "side"):
        return f"v.{node.op}"
    if node.op == "input":
        assert isinstance(node.attribute, tuple)
        return f"v.{member('in', *node.attribute)}"
    if node.op == "constant":
        return str(int(constant_of(node))) if kind == "bool" else _constant(constant_of(node), node.dtype, constants)
    args = [f"x{arg}" for arg in node.args]
    return OPERATIONS[node.op].expression.format(
        *args, all=", ".join(args), type=kind, attribute=node.attribute, f="f" if kind == "float" else ""
    )


def _constant(value: Any, dtype: str, constants: list[bytes]) -> str:
    """Appends the value's 32-bit words to `constants`, and returns the C++ expression that reads it back."""
    kind, first = VALUE_TYPES[dtype], len(constants)
    if dtype in COMPLEX:
        parts = (
            _constant(x, "float32" if dtype == "complex64" else "float64", constants) for x in (value.real, value.imag)
        )
        return f"{kind}({', '.join(parts)})"
    if kind == "double":
        packed = struct.pack("<d", value)
        constants += packed[:4], packed[4:]
        return f"join_words(constants[{first}], constants[{first + 1}])"
    constants.append(np.array(value, "<f4" if kind == "float" else "<i8").tobytes()[:4])
    return f"bit_cast<float>(constants[{first}])" if kind == "float" else f"constants[{first}]"
