"""Generates the program that a seed and a number name.

Consecutive numbers share a structure, and so most of their kernels. They differ in their extents and their inputs.
"""

import random
import re
from collections.abc import Sequence
from typing import Literal

from soak.cases import PROGRAM_SHAPES
from soak.programs import blocks, operations
from soak.programs.graph import Graph, Value
from soak.programs.program import FLOATS, MERGING, Program

_FIXED = {"one": (1,), "two": (2,), "taps": (3,), "layers": (2, 3), "groups": (2, 3, 5), "b": (2, 3, 4)}
_ONE, _TINY, _ODD, _ALIGNED = (1,), range(2, 9), range(33, 64, 2), range(64, 129, 16)
_WIDE = range(192, 321, 32)
# A result can overwrite an operand that is still to be read only if some tiles start after others have finished. So
# these shapes have several tiles along each row, and more tiles than a GPU has multiprocessors.
_LARGE = {"m": range(8704, 9729, 256), "n": (384, 512), "k": (512,), "layers": (2,)}
_LARGE_EVERY, _MERGING_EVERY = 24, 8  # structures
_MODES = {"fuse(f)": 6, "fuse(grad(f))": 6, "grad(fuse(f))": 4, "jvp(fuse(f))": 2}


def _small_graph(rng: random.Random) -> Graph:
    kinds: list[Sequence[int]] = [_ONE, _TINY, _ODD, _ALIGNED, _WIDE]
    ranges = dict(zip("mnk", rng.choices(kinds, [1, 1.5, 2, 8, 3], k=3)))
    graph = Graph(rng, {**_FIXED, **ranges}, most_elements=2**17)
    if _ONE in ranges.values() or _TINY in ranges.values():
        graph.features.add("degenerate shape")
    shapes = {("m", "k"): 12, ("b", "m", "k"): 3, ("k",): 2, ("b", "taps", "m", "k"): 0.5}
    axes = graph.weighted({axes: weight for axes, weight in shapes.items() if graph.fits(axes)})
    return _with_blocks(graph, graph.input("x", axes, graph.weighted({"f32": 5, "bf16": 4, "f16": 1.5})))


def _merging_graph(rng: random.Random) -> Graph:
    """Returns a graph in 16 bits, most of whose products are siblings, terms of a sum, or the input of a norm."""
    kinds: list[Sequence[int]] = [_ODD, range(40, 137, 8)]
    graph = Graph(rng, {**_FIXED, **dict(zip("mnk", rng.choices(kinds, [1, 8], k=3)))}, most_elements=2**17)
    graph.features.add(MERGING)
    axes = graph.weighted({("m", "k"): 2, ("b", "m", "k"): 1})
    return _with_blocks(graph, graph.input("x", axes, graph.weighted({"bf16": 3, "f16": 1})))


def _with_blocks(graph: Graph, value: Value) -> Graph:
    products = graph.weighted({1: 4, 2: 6, 3: 0.7})
    while graph.products < products:
        value = blocks.block(graph, value)
        # Most values that a later product reads get other readers too, which must see the same numbers.
        counts = {0: 2, 1: 7, 2: 1} if graph.products < products else {0: 5, 1: 4, 2: 1}
        readers = [operations.reader(graph, value) for _ in range(graph.weighted(counts))]
        if readers and graph.chance(0.25):
            value = readers[-1] if graph.chance(0.5) else operations.elementwise(graph, readers[-1])
        elif graph.chance(0.15):
            value = graph.pick(*graph.values)
    return graph


def _large_graph(rng: random.Random) -> Graph:
    graph = Graph(rng, {**_FIXED, **_LARGE}, most_elements=max(_LARGE["m"]) * max(_LARGE["k"]))
    graph.features.add("many tiles")
    blocks.update(graph, Value("", ("m", graph.pick("n", "k")), graph.pick(*FLOATS)))
    return graph


def _reads(graph: Graph, name: str) -> int:
    """Counts the lines that read a value or an input."""
    return sum(bool(re.search(rf"\b{name}\b(?! = )", line)) for line in graph.lines)


def _results(graph: Graph) -> list[Value]:
    """Returns every value that nothing reads, and a few of the others."""
    results = [x for x in graph.values if x in graph.results or not _reads(graph, x.name) or graph.chance(0.1)]
    if any(_reads(graph, x.name) + (x in results) > 1 for x in graph.values):
        graph.features.add("several readers")
    return results


def _loss(graph: Graph, results: Sequence[Value]) -> str:
    """Returns a scalar that depends on every result, mostly through random cotangents."""
    terms = []
    for result in results:
        if graph.chance(0.25):
            terms.append(graph.pick("{}.astype(f32).mean()", "jnp.square({}.astype(f32)).mean()").format(result))
        else:
            terms.append(f"({result}.astype(f32) * {graph.input('cotangent', result.axes, result.dtype)}).sum()")
    return " + ".join(terms)


def _main(graph: Graph, mode: str) -> list[str]:
    """Ends the function `f`, and returns the lines that define `main` from it."""
    results = _results(graph)
    floats = [i for i, x in enumerate(graph.inputs) if x.dtype in FLOATS]
    varied = tuple(i for i in floats if graph.chance(0.6)) or (graph.pick(*floats),)
    if mode in ("fuse(grad(f))", "grad(fuse(f))"):
        kept = [x for x in results if x in graph.results or graph.chance(0.2)]
        graph.write(f"return {_loss(graph, results)}, [{', '.join(map(str, kept))}]")
        derivative = f"jax.{graph.pick('grad', 'value_and_grad')}({{}}, {varied}, has_aux=True)"
        return [
            f"main = fuse({derivative.format('f')})" if mode[0] == "f" else f"main = {derivative.format('fuse(f)')}"
        ]
    graph.write(f"return [{', '.join(map(str, results))}]")
    if mode == "fuse(f)":
        return ["main = fuse(f)"]
    primals = [graph.inputs[i] for i in varied]
    tangents = ", ".join(str(graph.input("tangent", x.axes, x.dtype, over=x.over)) for x in primals)
    names, everything = (", ".join(x.name for x in each) for each in (primals, graph.inputs))
    return [
        f"def main({everything}):",
        f"    return jax.jvp(lambda {names}: fuse(f)({everything}), [{names}], [{tangents}])",
    ]


def generate(seed: int, number: int) -> Program:
    structure = number // PROGRAM_SHAPES
    rng = random.Random(f"structure {seed} {structure}")
    if structure % _LARGE_EVERY == _LARGE_EVERY // 4:
        graph = _large_graph(rng)
    else:
        graph = _merging_graph(rng) if structure % _MERGING_EVERY == 1 else _small_graph(rng)
    mode = graph.weighted(_MODES | {"fuse(f)": 30} if "many tiles" in graph.features else _MODES)
    main = _main(graph, mode)
    source = "\n".join([f"def f({', '.join(x.name for x in graph.inputs)}):", *graph.lines, *main])
    used = {*re.findall(r"\w+", source), *(axis for x in graph.inputs for axis in (*x.axes, *x.over))}
    shapes = random.Random(f"shape {seed} {number}")
    extents = {name: shapes.choice(choices) for name, choices in graph.ranges.items() if name in used}
    implementation: Literal["auto", "cutlass"] = "auto" if graph.chance(0.8) else "cutlass"
    return Program(
        source, tuple(graph.inputs), extents, mode, implementation, frozenset(graph.features), (seed, number)
    )
