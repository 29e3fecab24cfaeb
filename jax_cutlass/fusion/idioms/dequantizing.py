"""Recognises dequantizing by hand, such as `(w.astype(bf16) - zeros) * scales`, so that kernels read the values.

It also moves transposes of the values after a dequantization, and reshapes that merge axes before it. In those places
they cost nothing, and the product still sees its blocks.
"""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_cutlass.epilogue.operations import NARROW_FLOATS
from jax_cutlass.fusion.idioms.blocked import Blocked, is_exact
from jax_cutlass.fusion.idioms.decodable import is_strided, may_gain, may_gain_in_pieces
from jax_cutlass.fusion.idioms.steps import emitted, is_fused, is_typed_whole
from jax_cutlass.ir import views
from jax_cutlass.ir.program import Program, Step, Value
from jax_cutlass.plan.maths import FLOAT8
from jax_cutlass.plan.quantization import BITS, BLOCK_UNIT
from jax_cutlass.primitives.product import product_p, rewrite_products, vary_alike
from jax_cutlass.variants.conv.variant import Conv
from jax_cutlass.variants.quantized.blocks import table_shape
from jax_cutlass.variants.quantized.dequantize import Encoding, as_floats, dequantize_p, repeat_blocks

_CAST = "convert_element_type"
_FLOATS = (*NARROW_FLOATS, "float32")
_INVERSES = {"add": jnp.negative, "div": jnp.reciprocal}  # These give a zero point or a scale from the step's operand.


@dataclass(frozen=True)
class _Form:
    """A value, as quantized values with the arrays that have been applied to them so far."""

    arrays: Mapping[str, Blocked]  # These have the names and the order of `Encoding.named`.
    encoding: Encoding  # Its dtype is that of the arithmetic. Its block is not yet known.
    inverses: tuple[tuple[str, str], ...] = ()  # Each is the name of an array, with its key in _INVERSES.
    casts: tuple[Step, ...] = ()  # These follow the arithmetic.

    @property
    def is_exact(self) -> bool:
        """Whether every float holds the entries so far, which no cast then rounds."""
        return "scales" not in self.arrays and self.encoding.small >= self.encoding.shifted

    @property
    def has_nested_blocks(self) -> bool:
        """Whether, along each axis, the blocks of the scales hold whole blocks of the zero points, or the reverse."""
        blocks = [self.arrays[name].extents for name in ("scales", "zero_points") if name in self.arrays]
        axes = zip(self.arrays["values"].shape, *blocks)
        return all(size == extent or size % min(sizes) == 0 for extent, *sizes in axes for size in sizes)

    @property
    def block(self) -> tuple[int, ...]:
        """The extents of the blocks that share both a scale and a zero point."""
        blocks = [self.arrays[name].extents for name in ("scales", "zero_points") if name in self.arrays]
        return tuple(min(sizes) for sizes in zip(self.arrays["values"].shape, *blocks))

    @property
    def is_fp8_tensor(self) -> bool:
        """Whether it is fp8 with one scale at most. XLA gives a product of two such arrays to cuBLASLt."""
        values, *tables = self.arrays.values()
        return values.dtype.name in FLOAT8 and all(each.extents == each.shape for each in tables)


def with_dequantizations(program: Program) -> Program:
    """Returns the program with a dequantization in place of the steps that compute a product's operand as one does."""
    if not any(getattr(aval, "dtype", np.dtype(bool)).name in BITS for aval in program.avals()):
        return program
    consumers = program.consumers()
    program = rewrite_products(program, lambda step, _, steps: _with_casts(step, consumers, steps))
    makers, forms, chosen = program.makers(), dict[Value, _Form](), dict[Value, _Form]()
    ends: dict[Value, Value] = {}  # Each maps to the last value before it that has to be computed in another way.
    demanded: set[Value] = set()  # A product of each of these must have a kernel.
    for step in program.steps:
        if step.primitive is dequantize_p and is_typed_whole(step):
            forms[step.outputs[0]] = form = _opened(step, forms)
            if _transposition(form) and not step.params["encoding"].transposed:
                ends[step.outputs[0]] = step.outputs[0]
        elif found := _followed(step, forms, makers):
            (source, form), (result,) = found, step.outputs
            forms[result] = form
            is_move = step.name == _CAST or views.is_view(step) or _only_splits(step)
            is_first_float = source.aval.dtype.name not in _FLOATS
            if result.aval.dtype.name in _FLOATS and (is_first_float or not is_move or source in ends):
                ends[result] = ends[source] if is_move and not is_first_float else result
        elif _may_decode(step):
            pair = [forms.get(value) for value in step.inputs[:2]]
            if not all(each and each.encoding.by_hand and each.is_fp8_tensor for each in pair):
                for value, other in (step.inputs[:2], step.inputs[1::-1]):
                    if value in ends and _is_wanted(forms[value], step, other, forms, makers, consumers):
                        chosen[ends[value]] = forms[ends[value]]
                        demanded |= {ends[value]} if step.params["spec"].implementation != "auto" else set()
    for value, end in ends.items():
        if end in chosen and chosen[end].encoding.by_hand and end not in demanded:
            source = chosen[end].arrays["values"].source
            is_copied = value in program.outputs or is_strided(makers.get(source), source)
            if is_copied or any(_needs_copy(reader, value, forms, ends) for reader in consumers[value]):
                del chosen[end]
    return _replaced(program, chosen) if chosen else program


def _needs_copy(reader: Step, value: Value, forms: Mapping[Value, _Form], ends: Mapping[Value, Value]) -> bool:
    """Returns whether a step is best given the dequantized array, which all its other readers may then share."""
    if not _may_decode(reader):
        return reader.name != "gather" and not any(ends.get(result) is ends[value] for result in reader.outputs)
    form, side = forms[value], int(reader.inputs[1] is value)
    order = np.argsort(_transposition(form) or range(value.aval.ndim)).tolist()
    return not may_gain(
        reader, side, order, BITS[form.arrays["values"].dtype.name], reader.inputs[1 - side] in ends, form.block
    )


def _replaced(program: Program, chosen: Mapping[Value, _Form]) -> Program:
    """Returns the program with each of these values computed by a dequantization."""
    renamed: dict[Value, Value] = {}

    def dequantization(step: Step, steps: list[Step]) -> Sequence[Value] | None:
        if not (form := chosen.get(step.outputs[0]) if step.outputs else None):
            return None
        sources = [renamed.get(each.source, each.source) for each in form.arrays.values()]
        function = functools.partial(_dequantize, form, step.outputs[0].aval.manual_axis_type.varying)
        (renamed[step.outputs[0]],) = results = emitted(function, sources, step, steps)
        return results

    return program.substituted(dequantization).pruned()


def _may_decode(step: Step) -> bool:
    if step.primitive is not product_p or not is_fused(step):
        return False
    spec = step.params["spec"]
    return spec.implementation != "xla" and not (spec.quantizer or isinstance(spec.variant, Conv))


def _is_scaled(product: Step, consumers: Mapping[Value, list[Step]]) -> bool:
    """Returns whether a product's result is multiplied or divided, after any casts, transposes and reshapes."""
    pending = list(product.outputs)
    for value in pending:
        for step in consumers[value]:
            if step.name in ("mul", "div"):
                return True
            pending += step.outputs if step.name in (_CAST, "transpose", "reshape") else ()
    return False


def _with_casts(step: Step, consumers: Mapping[Value, list[Step]], steps: list[Step]) -> Step:
    """Writes out the cast in a scaled product of 16-bit floats and quantized values, such as `x @ w * scales`."""
    names, inputs = [value.aval.dtype.name for value in step.inputs[:2]], list(step.inputs)
    for side in range(2):
        is_mixed = names[side] in BITS and names[1 - side] in NARROW_FLOATS
        is_plain = _may_decode(step) and is_typed_whole(step) and step.params["spec"].dtype.name in _FLOATS
        if is_mixed and is_plain and _is_scaled(step, consumers):
            (inputs[side],) = emitted(lambda x: x.astype(names[1 - side]), [inputs[side]], step, steps)  # noqa: B023
            return step.reading(inputs)
    return step


def _is_wanted(
    form: _Form,
    product: Step,
    other: Value,
    forms: Mapping[Value, _Form],
    makers: Mapping[Value, Step],
    consumers: Mapping[Value, list[Step]],
) -> bool:
    """Returns whether an operand has a scale, before or after the product, and the other operand may suit a kernel."""
    maker = makers.get(other)
    source = maker.inputs[0] if maker and maker.name == _CAST else other
    is_narrow = other in forms or any(value.aval.dtype.name in NARROW_FLOATS for value in (other, source))
    is_narrow = is_narrow or may_gain_in_pieces(product, other, BITS[form.arrays["values"].dtype.name])
    has_blocks = math.prod(form.block) >= BLOCK_UNIT or not form.encoding.by_hand
    return is_narrow and has_blocks and (len(form.arrays) > 1 or _is_scaled(product, consumers))


def _only_splits(step: Step) -> bool:
    """Returns whether the step is a reshape that merges no axes."""
    if not views.is_reshape(step):
        return False
    before, after = ({*np.cumprod([1, *value.aval.shape])} for value in (step.inputs[0], step.outputs[0]))
    return before <= after


def _plain(value: Value, forms: Mapping[Value, _Form]) -> _Form | None:
    """Returns the value's form, which for an array of 4 or 8 bits has nothing but values."""
    if value in forms or getattr(value.aval, "dtype", np.dtype(bool)).name not in BITS:
        return forms.get(value)
    return _Form({"values": Blocked.of(value)}, Encoding((), value.aval.dtype, by_hand=True))


def _opened(step: Step, forms: Mapping[Value, _Form]) -> _Form:
    """Returns the form of a dequantization's result."""
    encoding, shape, arrays = step.params["encoding"], step.outputs[0].aval.shape, {}
    for name, value in encoding.named(step.inputs).items():
        sizes = zip(value.aval.shape, encoding.block, shape)
        extents = tuple(extent if count == 1 else 1 if count == extent else size for count, size, extent in sizes)
        arrays[name] = Blocked(value, shape, extents)
    values, rank = step.inputs[0], len(shape)
    known = forms.get(values)
    is_moved = known and len(known.arrays) == 1 and known.arrays["values"].dtype == values.aval.dtype
    arrays["values"] = known.arrays["values"] if known and is_moved else Blocked.of(values)
    if encoding.transposed:
        arrays["values"] = arrays["values"].transposed([*range(rank - 2), rank - 1, rank - 2])
    return _Form(arrays, replace(encoding, transposed=False))


def _followed(step: Step, forms: Mapping[Value, _Form], makers: Mapping[Value, Step]) -> tuple[Value, _Form] | None:
    """Returns the operand that holds the values, and the form of the step's result, if it has one."""
    is_move = views.is_view(step) or views.is_reshape(step)
    if not (is_move or step.name in (_CAST, "add", "sub", "mul", "div")):
        return None
    for side, value in enumerate(step.inputs[: 2 if step.name in ("add", "mul") else 1]):
        form = _plain(value, forms)
        if not (form and is_typed_whole(step) and value.aval.size == step.outputs[0].aval.size > 0):
            continue
        if is_move:
            form = _moved(form, step)
        elif step.name == _CAST:
            form = _cast(form, step)
        else:
            form = _applied(form, step, Blocked.behind(step.inputs[1 - side], makers, value.aval.shape))
        if form and form.has_nested_blocks:
            return value, form
    return None


def _moved(form: _Form, step: Step) -> _Form | None:
    arrays = {name: moved for name, each in form.arrays.items() if (moved := each.after(step))}
    factor = form.arrays.get("factor")
    keeps_factor = not factor or factor.extents == factor.shape or step.name == "transpose"
    return replace(form, arrays=arrays) if len(arrays) == len(form.arrays) and keeps_factor else None


def _cast(form: _Form, step: Step) -> _Form | None:
    dtype = step.outputs[0].aval.dtype
    if dtype.name not in _FLOATS:
        widens = jnp.issubdtype(dtype, jnp.integer) and is_exact(step)
        return replace(form, encoding=replace(form.encoding, dtype=dtype)) if widens else None
    if form.is_exact or form.encoding.dtype.name not in _FLOATS:
        return replace(form, encoding=replace(form.encoding, dtype=dtype))
    return replace(form, casts=(*form.casts, step))


def _applied(form: _Form, step: Step, table: Blocked) -> _Form | None:
    """Returns the form after a step has applied a zero point or a scale to it, if a dequantization can do the same."""
    arrays, dtype, values = form.arrays, step.outputs[0].aval.dtype, form.arrays["values"].dtype
    is_shift = step.name in ("add", "sub")
    name = "zero_points" if is_shift else "factor" if "scales" in arrays else "scales"
    encoding = replace(form.encoding, dtype=dtype)
    if is_shift:
        encoding = replace(encoding, shifted=True, small=_is_small(table, step, values))
        cannot_wrap = dtype == jnp.int32 or (dtype == jnp.int16 and encoding.small)
        fits = len(arrays) == 1 and jnp.issubdtype(values, jnp.integer) and (dtype.name in _FLOATS or cannot_wrap)
    elif name == "factor":
        fits = name not in arrays and table.extents == table.shape
        scales = arrays["scales"].dtype
        encoding = replace(
            encoding, moderate=BITS[values.name] == 4 and scales == jnp.float8_e4m3fn and len(arrays) == 2
        )
    else:
        fits = dtype.name in _FLOATS
    is_plain = form.encoding.by_hand and is_fused(step) and all(map(is_exact, form.casts))
    if not (fits and is_plain and math.prod(table.extents) > 1):
        return None
    inverses = (*form.inverses, (name, step.name)) if step.name in _INVERSES else form.inverses
    named = {**arrays, name: table}
    return _Form({x: named[x] for x in ("values", "scales", "zero_points", "factor") if x in named}, encoding, inverses)


def _is_small(table: Blocked, step: Step, values: np.dtype) -> bool:
    """Returns whether the zero points are known to be integers in the range of the values."""
    constant = table.source.constant
    if not jnp.issubdtype(values, jnp.integer):
        return False
    if constant is not None and np.ndim(constant) == 0 and table.dtype == table.source.aval.dtype:
        number = float(constant) * (-1 if step.name == "add" else 1)
        return number.is_integer() and jnp.iinfo(values).min <= number <= jnp.iinfo(values).max
    return step.name == "sub" and table.dtype == values


def _transposition(form: _Form) -> tuple[int, ...] | None:
    """Returns the order of the axes, if the last thing done to the values is to transpose them."""
    return next((order for name, order in form.arrays["values"].moves[-1:] if name == "transpose"), None)


def _dequantize(form: _Form, varying: frozenset[str], *sources: jax.Array) -> jax.Array:
    """Computes the form from the sources of its arrays, with the values as they lie.

    Inside `shard_map`, the result varies over these mesh axes.
    """
    order = _transposition(form)
    arrays = {name: x.transposed(np.argsort(order).tolist()) if order else x for name, x in form.arrays.items()}
    tables = {name: each.table(source) for (name, each), source in zip(arrays.items(), sources)}
    for name, step in form.inverses:
        tables[name] = _INVERSES[step](as_floats(tables[name], jnp.float32))
    shape, values = arrays["values"].shape, tables["values"]
    block = replace(form, arrays=arrays).block
    tables.setdefault("scales", jnp.ones([1] * len(shape), jnp.float32))
    if form.encoding.shifted and "scales" in arrays:  # A kernel reads both by the same blocks.
        counts = table_shape(block, shape)
        for name in ("scales", "zero_points"):
            repeats = [own // size for own, size in zip(arrays[name].extents, block)]
            tables[name] = jnp.broadcast_to(repeat_blocks(tables[name], repeats, counts), counts)
    if missing := tuple(sorted(varying - jax.typeof(values).manual_axis_type.varying)):
        values = lax.pcast(values, missing, to="varying")
    operands = [values, *(tables[name] for name in ("scales", "zero_points", "factor") if name in tables)]
    result = dequantize_p.bind(*vary_alike(*operands), encoding=replace(form.encoding, block=block))
    for cast in form.casts:
        result = result.astype(cast.outputs[0].aval.dtype)
    return result.transpose(order) if order else result
