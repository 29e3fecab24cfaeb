"""Writes a graph as a C++ function object, for the GPU or the host."""

from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np

from jax_cutlass.epilogue.graph import Graph, Node
from jax_cutlass.epilogue.operations import EXPRESSIONS, VALUE_TYPES


@dataclass(frozen=True)
class Function:
    text: str  # defines `Function`, whose Values have the members acc0, in0, in1, ..., out0, out1, ...
    constants: bytes  # the object's value. Floats are arguments, so other values reuse the kernel.


def generate(graph: Graph) -> Function:
    constants: list[float] = []
    body = []
    for index, node in enumerate(graph.nodes):
        kind = VALUE_TYPES[node.dtype]
        if node.op == "accumulator":
            expression = f"v.acc{node.attribute}"
        elif node.op == "input":
            expression = f"v.in{node.attribute}"
        elif node.op == "constant" and kind == "float":
            expression = f"constants[{len(constants)}]"
            constants.append(_constant(node))
        elif node.op == "constant":
            expression = str(int(_constant(node)))
        else:
            expression = EXPRESSIONS[node.op].format(*(f"x{arg}" for arg in node.args))
        if node.args and node.dtype in ("bfloat16", "float16"):
            body.append(f"const float exact{index} = {expression};")
            expression = f"round_{node.dtype}(exact{index})"
        body.append(f"const {kind} x{index} = {expression};")
    for index, output in enumerate(graph.outputs):
        # Storing rounds anyway.
        unrounded = graph.nodes[output.node].args and output.dtype in ("bfloat16", "float16")
        body.append(f"v.out{index} = {'exact' if unrounded else 'x'}{output.node};")

    members = ["float acc0;"]
    members += [f"{VALUE_TYPES[array.dtype]} in{index};" for index, array in enumerate(graph.inputs)]
    members += [f"{VALUE_TYPES[array.dtype]} out{index};" for index, array in enumerate(graph.outputs)]
    packed = np.array(constants or [0], "<f4")
    lines = [
        "struct Function {",
        f"  float constants[{packed.size}];",
        f"  struct Values {{ {' '.join(members)} }};",
        "  JC_MATH void operator()(Values& v) const {",
        "    using namespace jc::math;",
        *(f"    {line}" for line in body),
        "  }",
        "};",
    ]
    return Function("\n".join(lines), packed.tobytes())


def _constant(node: Node) -> float:
    assert isinstance(node.attribute, bytes)
    return np.frombuffer(node.attribute, jnp.dtype(node.dtype))[0].item()
