"""The products of a random program. Each takes a value, and multiplies it so that entries stay near unit size."""

import string
from collections.abc import Sequence

from soak.programs.graph import Graph, Value, promoted
from soak.programs.program import MERGING, Axes

_FEATURE_AXES = ("m", "n", "k")


def _operand(graph: Graph, value: Value, axes: Axes, summed: Axes) -> tuple[Value, str]:
    """Returns the other operand, and the text that scales the product if that operand is not a scaled weight."""
    scale = f" * ({' * '.join(summed)}) ** -0.5" if summed else ""
    if (known := [x for x in graph.values if x.axes == axes]) and graph.chance(0.4):
        return graph.pick(*known), scale
    if graph.chance(0.08):
        graph.features.add("integer operand")
        return graph.input("q", axes, graph.pick("i32", "i32", "i8"), "integers"), scale
    return graph.input("w", axes, graph.nearby_dtype(value), over=summed), ""


def _options(graph: Graph, dtype: str) -> tuple[str, str]:
    """Returns the text of a product's keywords, and the dtype of its result."""
    if dtype != "f32" and graph.chance(0.15):
        return ", preferred_element_type=f32", "f32"
    return ', precision="highest"' if dtype == "f32" and graph.chance(0.15) else "", dtype


def matmul(graph: Graph, value: Value, keep_shape: bool = False) -> Value:
    summed = value.axes[-1]
    fitting = [x for x in _FEATURE_AXES if graph.fits((summed, x), (*value.axes[:-1], x))]
    if not graph.fits((summed, summed)) and (keep_shape or not fitting):
        return einsum(graph, value, keep_shape)
    column = summed if keep_shape or not fitting else graph.pick(*fitting)
    transposed = graph.chance(0.25)
    other, scale = _operand(graph, value, (column, summed) if transposed else (summed, column), (summed,))
    options, dtype = _options(graph, promoted(value, other))
    right = f"{other}.T" if transposed else str(other)
    product = f"jnp.matmul({value}, {right}{options})" if options else f"{value} @ {right}"
    return graph.let(product + scale, value, axes=(*value.axes[:-1], column), dtype=dtype)


def einsum(graph: Graph, value: Value, keep_shape: bool = False) -> Value:
    """Makes each axis free, summed or a batch axis, which gives outer, matrix-vector and row-by-row products too."""
    own = string.ascii_lowercase[: len(value.axes)]
    while True:
        roles = {x: graph.weighted({"free": 4, "summed": 4, "batch": 2}) for x in own}
        extents = dict(zip(own, value.axes))
        summed = [x for x in own if roles[x] == "summed"]
        if keep_shape:
            new = {x.upper(): extents[x] for x in summed}
            out = [x.upper() if x in summed else x for x in own]
        else:
            new = {x: graph.pick(*_FEATURE_AXES, "b") for x in "yz"[: graph.weighted({0: 4, 1: 6, 2: 1})]}
            out = [x for x in own if x not in summed] + list(new)
            out = graph.rng.sample(out, len(out)) if graph.chance(0.3) else out
        extents |= new
        theirs = [x for x in own if roles[x] != "free"] + list(new)
        graph.rng.shuffle(theirs)
        other_axes, axes = (tuple(extents[x] for x in labels) for labels in (theirs, out))
        if theirs and out and graph.fits(other_axes, axes):
            break
    if not summed:
        graph.features.add("outer product")
    elif not new or "free" not in roles.values():
        graph.features.add("row-by-row product" if "batch" in roles.values() else "matrix-vector product")
    other, scale = _operand(graph, value, other_axes, tuple(extents[x] for x in summed))
    options, dtype = _options(graph, promoted(value, other))
    (left, a), (right, b) = graph.rng.sample([(own, value), ("".join(theirs), other)], 2)
    formula = f"{left},{right}->{''.join(out)}"
    return graph.let(f'jnp.einsum("{formula}", {a}, {b}{options}){scale}', value, axes=axes, dtype=dtype)


def ragged_dot(graph: Graph, value: Value, keep_shape: bool = False) -> Value:
    summed = value.axes[-1]
    column = summed if keep_shape else graph.pick("n", "k")
    # JAX cannot map a ragged dot over its rows alone.
    if graph.under_vmap or len(value.axes) != 2 or not graph.fits((summed, column), (value.axes[0], column)):
        return matmul(graph, value, keep_shape)
    graph.features.add("ragged dot")
    weights = graph.input("w", ("groups", summed, column), value.dtype, over=(summed,))
    sizes = graph.input("sizes", ("groups",), "i32", "sizes", value.axes[:1])
    return graph.let(f"lax.ragged_dot({value}, {weights}, {sizes})", value, axes=(value.axes[0], column))


def convolution(graph: Graph, value: Value, keep_shape: bool = False) -> Value:
    """Treats the last axis as channels, and up to two axes before it as an image's."""
    channels = value.axes[-1]
    features = channels if keep_shape else graph.pick("n", "k")
    axes = (*value.axes[:-1], features)
    if len(axes) < 2 or not graph.fits((channels, features), axes):
        return matmul(graph, value, keep_shape)
    graph.features.add("convolution")
    spatial = "HW" if len(axes) == 4 or (len(axes) == 3 and graph.chance(0.6)) else "W"
    window = ("taps",) * len(spatial)
    weights = graph.input("w", (*window, channels, features), value.dtype, over=(*window, channels))
    add, drop = ("[None]", "[0]") if len(axes) == len(spatial) + 1 else ("", "")
    numbers = f"N{spatial}C", f"{spatial}IO", f"N{spatial}C"
    arguments = f'{value}{add}, {weights}, {(1,) * len(spatial)}, "SAME", dimension_numbers={numbers}'
    return graph.let(f"lax.conv_general_dilated({arguments}){drop}", value, axes=axes)


def gate(graph: Graph, value: Value, keep_shape: bool = False) -> Value:
    summed = value.axes[-1]
    column = summed if keep_shape else graph.pick("n", "k")
    axes = (*value.axes[:-1], column)
    if not graph.fits((summed, column), axes):
        return matmul(graph, value, keep_shape)
    graph.features.add("gate")
    graph.products += 1
    first, second = (graph.input("w", (summed, column), value.dtype, over=(summed,)) for _ in range(2))
    activation = graph.pick("jax.nn.silu", "jax.nn.gelu", "jax.nn.sigmoid")
    return graph.let(f"{activation}({value} @ {first}) * ({value} @ {second})", value, axes=axes)


def _alike(graph: Graph, values: Sequence[Value], column: str) -> list[Value]:
    """Multiplies each value by a weight. Most of those lie alike, as they must for the products to share a kernel."""
    usual, results = (graph.chance(0.3), _options(graph, values[0].dtype)[0]), []
    for value in values:
        transposed, options = (graph.chance(0.5), "") if graph.chance(0.08) else usual
        summed = value.axes[-1]
        weight, scale = _operand(graph, value, (column, summed) if transposed else (summed, column), (summed,))
        product = f"jnp.matmul({value}, {weight}{'.T' if transposed else ''}{options}){scale}"
        dtype = "f32" if "f32" in options else promoted(value, weight)
        results.append(graph.let(product, value, axes=(*value.axes[:-1], column), dtype=dtype))
    return results


def siblings(graph: Graph, value: Value, keep_shape: bool = False) -> Value:
    """Projects the value several times, as to queries, keys and values. No epilogue can follow the projections."""
    graph.features.add("siblings")
    column = value.axes[-1] if keep_shape else graph.pick("n", "k")
    parts = _alike(graph, [value] * graph.pick(2, 3, 3, 4), column)
    mixed = " + ".join(f"jnp.roll({part}, {shift}, -1)" for shift, part in enumerate(parts, 1))
    return graph.let(f"({mixed}) / 2", parts[0], dtype=promoted(*parts))


def total(graph: Graph, value: Value, keep_shape: bool = False) -> Value:
    """Adds up products of the value and of other arrays, perhaps with a bias or a residual among them."""
    graph.features.add("sum of products")
    rows, column = value.axes[:-1], value.axes[-1] if keep_shape else graph.pick("n", "k")
    others = (graph.input("x", (*rows, graph.pick("n", "k")), value.dtype) for _ in range(graph.pick(1, 1, 2, 3, 4)))
    terms = _alike(graph, [value, *others], column)
    if graph.chance(0.4):
        terms.append(graph.input("c", graph.pick((column,), (*rows, column)), terms[0].dtype))
    first, *later = graph.rng.sample(terms, len(terms))
    text = "".join(f" {graph.weighted({'+': 14, '-': 1, '+ 0.5 *': 1})} {term}" for term in later)
    return graph.let(f"({first}{text}) / 2", terms[0], dtype=promoted(*terms))


def normalized(graph: Graph, value: Value, keep_shape: bool = False) -> Value:
    """Applies two products with an RMSNorm or a LayerNorm between them, whose statistics are in float32."""
    graph.features.add("norm")
    inner = graph.weighted({matmul: 3, total: 1})(graph, value, keep_shape)
    wide = graph.cast(inner, "f32")
    form = graph.pick(
        "{0} * lax.rsqrt(jnp.square({0}).mean(-1, keepdims=True) + 0.125)", "jax.nn.standardize({0}, epsilon=0.125)"
    )
    return matmul(graph, graph.cast(graph.let(form.format(wide), wide), inner.dtype), keep_shape)


def product(graph: Graph, value: Value, keep_shape: bool = False) -> Value:
    graph.products += 1
    weights = {matmul: 10, einsum: 7, ragged_dot: 1.2, convolution: 1.2, gate: 0.8}
    if MERGING in graph.features and value.axes[-1] in _FEATURE_AXES:
        weights |= {siblings: 30, total: 30, normalized: 20}
    return graph.weighted(weights)(graph, value, keep_shape)
