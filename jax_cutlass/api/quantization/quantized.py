"""The types of quantized arrays."""

import itertools
import json
import math
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jax_cutlass.api import arguments
from jax_cutlass.api.quantization.operators import Operators
from jax_cutlass.api.quantization.scale_bytes import check_unambiguous, read_scales
from jax_cutlass.api.quantization.stored import ARRAYS, decoded, encoded, read_format
from jax_cutlass.lowering.target import Destination, find_target
from jax_cutlass.plan.arch import ARCHITECTURES
from jax_cutlass.plan.maths import FLOAT8
from jax_cutlass.plan.quantization import BITS, BLOCK_UNIT, MICROSCALED
from jax_cutlass.primitives.product import vary_alike
from jax_cutlass.runtime import jax_internals
from jax_cutlass.variants.quantized.blocks import extents_of, reshaped_extents, table_shape
from jax_cutlass.variants.quantized.dequantize import Encoding, as_floats, dequantize_p


def checked_block(block: Any, shape: Sequence[int]) -> tuple[int, ...]:
    is_sequence = isinstance(block, tuple | list) and all(isinstance(x, int | np.integer) for x in block)
    if not is_sequence or len(block) != len(shape):
        raise ValueError(
            f"block={arguments.shortened(block)} is not allowed for the shape {tuple(shape)}: give one int for each of "
            f"its {len(shape)} axes, such as {(1,) * (len(shape) - 2) + (-1, 1)[: len(shape)]}"
        )
    for axis, (size, extent) in enumerate(zip(block, shape)):
        # A block may hold several whole lines of the next axis, as of attention's heads.
        lines = shape[axis + 1] if tuple(block[axis + 1 : -1])[:1] == (-1,) else 1
        if not (size in (-1, 1) or (size > 1 and (size * lines % BLOCK_UNIT == 0 or size >= extent))):
            raise ValueError(
                f"block={tuple(block)} is not allowed for the shape {tuple(shape)}: use 1, a multiple of {BLOCK_UNIT} "
                f"such as 32 or 128, or -1 for a whole axis, in place of {size}"
            )
    return tuple(map(int, block))


def _table(name: str, value: Any, block: Sequence[int], shape: Sequence[int]) -> jax.Array:
    """Checks the scales or the zero points against the blocks, and returns them with the rank of the values."""
    array, wanted = arguments.reals(name, value), table_shape(block, shape)
    squeezed = tuple(extent for extent in wanted if extent != 1)
    if array.shape not in (wanted, squeezed) and not array.size == 1 == np.prod(wanted):
        raise ValueError(
            f"{name} has shape {array.shape}, and values of shape {tuple(shape)} with block={tuple(block)} need "
            + " or ".join(map(str, dict.fromkeys((wanted, squeezed))))
        )
    return array.reshape(wanted)


def _checked_values(values: Any) -> Any:
    if values.dtype.name not in BITS:
        raise TypeError(f"values has dtype {values.dtype}, and must have one of {', '.join(BITS)}")
    return values


def _with_read_scales(arrays: Sequence[Any], block: Sequence[int]) -> tuple[Any, ...]:
    """Returns the arrays, which are in the order of ARRAYS, with any scale bytes viewed as floats."""
    values, scales, zero_points, factor = arrays
    return values, read_scales(scales, values.dtype, block), zero_points, factor


def _float_dtype(dtype: Any) -> np.dtype:
    found = arguments.dtype("dtype", dtype)
    if not jnp.issubdtype(found, jnp.floating) or found.itemsize < 2:
        raise TypeError(f"dtype={found} is not allowed for the dequantized array: use bfloat16, float16 or float32")
    return found


class _Form(NamedTuple):
    """The static part of the pytree."""

    block: tuple[int, ...]
    dtype: np.dtype
    # For each entry of `block`, the axis's extent if the last of its several blocks is short, and else 0. A part of
    # such an axis can have the right count of scales, for other blocks.
    uneven: tuple[int, ...]
    small: bool = False  # This field and the next three mean what they do in `Encoding`.
    moderate: bool = False
    transposed: bool = False
    widened: str | None = None

    @classmethod
    def of(cls, block: tuple[int, ...], dtype: np.dtype, shape: Sequence[int]) -> Self:
        return cls(block, dtype, tuple(x * (1 < size < x and x % size > 0) for size, x in zip(block, shape)))

    def fields(self) -> dict[str, Any]:
        """Returns the format of version 1. Pickles and exported functions hold it, beside the leaves as they are."""
        fields = {"version": 1, "block": list(self.block), "dtype": self.dtype.name}
        return fields | ({"uneven": list(self.uneven)} if any(self.uneven) else {})

    @classmethod
    def from_fields(cls, fields: Mapping[str, Any]) -> Self:
        block = tuple(fields["block"])
        return cls(block, jnp.dtype(fields["dtype"]), tuple(fields.get("uneven", [0] * len(block))))


class Quantized(Operators):
    """The base of `QuantizedArray` and `PreparedArray`. JAX's own functions see the dequantized array."""

    _arrays: tuple[Any, ...]  # These are in the order of ARRAYS.
    _form: _Form

    def __init_subclass__(cls, suffix: str = "") -> None:
        """Registers the subclass as a pytree, with `suffix` appended to the keys of its leaves."""
        super().__init_subclass__()
        keys = [jax.tree_util.GetAttrKey(name + suffix) for name in ARRAYS]
        jax.tree_util.register_pytree_with_keys(
            cls, lambda x: (list(zip(keys, x._arrays)), x._form), cls._assembled, lambda x: (x._arrays, x._form)
        )

    @classmethod
    def _assembled(cls, form: Any, arrays: Iterable[Any]) -> Self:
        """Builds an instance from its static part and its arrays, with no checks."""
        made = object.__new__(cls)
        made._arrays, made._form = tuple(arrays), form
        return made

    @property
    def block(self) -> tuple[int, ...]:
        return self._form.block

    @property
    def dtype(self) -> np.dtype:
        """The dtype of the dequantized array."""
        return self._form.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        shape = self._arrays[0].shape
        return (*shape[:-2], *shape[-2:][:: -1 if self._form.transposed else 1])

    def astype(self, dtype: DTypeLike) -> Self:
        """Returns an array with the same values and scales, which dequantizes to another dtype."""
        return self._assembled(self._form._replace(dtype=_float_dtype(dtype)), self._arrays)

    def dequantize(self) -> jax.Array:
        """Returns `(values - zero_points) * scales`, computed in float32 and rounded to `dtype`.

        No gradient flows back.
        """
        block = self._aligned().block
        values, *tables, factor = _with_read_scales(self._arrays, block)  # A loader may have replaced the leaves.
        self._check_blocks()
        arrays = [_table(name, x, block, self.shape) for name, x in zip(ARRAYS[1:], tables) if x is not None]
        if factor is not None:
            if any(own not in (1, extent) for own, extent in zip(np.shape(factor), self.shape)):
                raise ValueError(
                    f"tensor_scale has shape {np.shape(factor)}, and values of shape {self.shape} need a scalar or one "
                    "entry for each of their leading ones: take a layer of all the leaves, as array[index] does"
                )
            arrays.append(jnp.expand_dims(factor, range(np.ndim(factor), self.ndim)))
        extents, shifted = extents_of(block, self.shape), tables[1] is not None
        encoding = Encoding(extents, self.dtype, shifted, *self._ranges(), self._form.transposed, self._form.widened)
        return dequantize_p.bind(*vary_alike(*lax.stop_gradient([jnp.asarray(values), *arrays])), encoding=encoding)

    def _check_values(self) -> None:
        """Raises if a function that was mapped over a model's leaves has cast the values."""
        values = self._arrays[0]
        if getattr(getattr(values, "dtype", None), "name", None) not in BITS:
            found = f"dtype {values.dtype}" if hasattr(values, "dtype") else f"become {arguments.shortened(values)}"
            raise TypeError(
                f"the values of this {type(self).__name__} have {found}, and must have one of {', '.join(BITS)}. Its "
                "leaves were cast or replaced, as by jax.tree.map(lambda x: x.astype(dtype), model): cast before "
                f"quantizing, or pass is_leaf=lambda x: isinstance(x, jax_cutlass.{type(self).__name__})"
            )

    def _aligned(self) -> _Form:
        """Returns the form with one entry for each axis, some of which `vmap` or `scan` may have added or removed.

        Those are the leading axes, unless the shape of the scales shows that a stack lies on a later one.
        """
        self._check_values()
        form, rank = self._form, self.ndim
        if rank == len(form.block):
            return form
        shared = [axis for axis, size in enumerate(form.block) if size != 1]

        def placed(axes: Sequence[int]) -> _Form:
            """Returns the form with its shared axes at these places."""
            found = {axis: (form.block[old], form.uneven[old]) for axis, old in zip(axes, shared)}
            block, uneven = (tuple(found.get(axis, (1, 0))[part] for axis in range(rank)) for part in range(2))
            return form._replace(block=block, uneven=uneven)

        last = placed([axis + rank - len(form.block) for axis in shared])
        others = map(placed, itertools.combinations(range(rank), len(shared)))
        counts = np.shape(self._arrays[1])
        return next((x for x in itertools.chain([last], others) if table_shape(x.block, self.shape) == counts), last)

    def _ranges(self) -> tuple[bool, bool]:
        """Returns the `small` and `moderate` flags of `Encoding`, from the stored form and the arrays' dtypes."""
        values, scales, zero_points, _ = self._arrays
        small = self._form.small or (zero_points is not None and zero_points.dtype == values.dtype)
        narrow = BITS[values.dtype.name] == 4 and scales.dtype == jnp.float8_e4m3fn and (small or zero_points is None)
        return small, self._form.moderate or narrow

    def _check_blocks(self) -> None:
        """Raises if sharding or slicing has left the values with the scales of other blocks."""
        form = self._aligned()
        if form.transposed and self._arrays[1].shape != table_shape(form.block, self.shape):
            raise ValueError(
                f"this PreparedArray has values of shape {self._arrays[0].shape} and scales of shape "
                f"{self._arrays[1].shape}, which do not match. Its values are transposed, so one spec cannot divide "
                "both: give them a spec each, or pass the QuantizedArray"
            )
        for size, whole, extent in zip(form.block, form.uneven, self.shape):
            if whole not in (0, extent):
                raise ValueError(
                    f"the quantized array has a part of {extent} of an axis of {whole}, whose blocks of {size} do not "
                    f"divide it: shard or slice another axis, or quantize with a block that divides {extent}"
                )

    def __getitem__(self, index: Any) -> Any:
        """Indexes the array. One of a stack of matrices, or `[...]`, stays quantized, and the rest is dequantized."""
        if index is ...:
            return self
        is_scalar = isinstance(index, int | np.integer | jax.Array) and np.ndim(index) == 0
        if not (is_scalar and self.ndim > 2 and len(self._arrays[1]) == len(self._arrays[0])):
            return self.dequantize()[index]
        form = self._aligned()
        form = form._replace(block=form.block[1:], uneven=form.uneven[1:])
        arrays = self._arrays
        if isinstance(index, jax.Array):  # The leaves may be NumPy's, which take no traced index.
            arrays = jax.tree.map(jnp.asarray, arrays)
        return self._assembled(form, (x if x is None or np.ndim(x) == 0 else x[index] for x in arrays))

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(self.shape[0]))

    def __repr__(self) -> str:
        values = self._arrays[0]
        held = f"{values.dtype}{list(self.shape)}" if hasattr(values, "dtype") else repr(self._arrays)
        return f"{type(self).__name__}({held}, block={self.block}, dtype={self.dtype})"


class QuantizedArray(Quantized):
    """A pytree that means `(values - zero_points) * scales`. It is the form to save, and it runs on kernels too.

    >>> q = QuantizedArray(jnp.array([[1, 2], [3, 4]], jnp.int8), jnp.array([0.5, 2]), block=(-1, 1), dtype=jnp.float32)
    >>> q.dequantize().tolist()
    [[0.5, 4.0], [1.5, 8.0]]

    Args:
      values: int8, uint8, int4, uint4, float8_e4m3fn, float8_e5m2 or float4_e2m1fn.
      scales: Real numbers, one for each block. Axes that have only one block may be left out. Beside float4 or fp8
        values, uint8 is read as the bytes of MXFP4 or MXFP8 (blocks of 32) or of NVFP4 (blocks of 16, with a
        `tensor_scale`), and is otherwise refused as ambiguous.
      zero_points: One for each block too, for integer values.
      block: For each axis, how many neighbours share a scale: 1, a multiple of 16, or -1 for all. The last block of an
        axis may be shorter.
      dtype: That of the dequantized array. By default float16 if the scales are, and otherwise bfloat16.
      tensor_scale: One more factor, as NVFP4 has: a scalar, or one for each entry of some leading axes.
    """

    def __init__(
        self,
        values: ArrayLike,
        scales: ArrayLike,
        zero_points: ArrayLike | None = None,
        *,
        block: Sequence[int],
        dtype: DTypeLike | None = None,
        tensor_scale: ArrayLike | None = None,
    ) -> None:
        values = _checked_values(arguments.array("values", values))
        if dtype is None:
            dtype = jnp.float16 if getattr(scales, "dtype", None) == jnp.float16 else jnp.bfloat16
        self._form = _Form.of(checked_block(block, values.shape), _float_dtype(dtype), values.shape)
        if zero_points is not None:
            if not jnp.issubdtype(values.dtype, jnp.integer):
                raise ValueError(f"zero_points is given, and values of {values.dtype} take none: only integers do")
            zero_points = _table("zero_points", zero_points, self.block, values.shape)
        if tensor_scale is not None:
            tensor_scale = arguments.reals("tensor_scale", tensor_scale)
            allowed = [values.shape[:axes] for axes in range(max(1, values.ndim - 1))]
            if tensor_scale.shape not in allowed:
                raise ValueError(
                    f"tensor_scale has shape {tensor_scale.shape}, and values of shape {values.shape} need "
                    + " or ".join(map(str, allowed))
                )
        scales = _table("scales", scales, self.block, values.shape)
        check_unambiguous(scales, values.dtype, self.block, tensor_scale is not None)
        self._arrays = _with_read_scales((values, scales, zero_points, tensor_scale), self.block)

    @property
    def values(self) -> jax.Array:
        return self._arrays[0]

    @property
    def scales(self) -> jax.Array:
        """The scale factors, which have the rank of the values."""
        return self._arrays[1]

    @property
    def zero_points(self) -> jax.Array | None:
        return self._arrays[2]

    @property
    def tensor_scale(self) -> jax.Array | None:
        return self._arrays[3]

    @property
    def mT(self) -> "QuantizedArray":
        """The quantized array with its last two axes swapped."""
        form = self._aligned()
        (*leading, rows, columns), (*others, height, width) = form.block, form.uneven
        arrays = [None if x is None else x.mT for x in self._arrays[:3]]
        form = _Form((*leading, columns, rows), self.dtype, (*others, width, height))
        return self._assembled(form, [*arrays, self.tensor_scale])

    @property
    def T(self) -> Any:
        """The array with its axes reversed. A matrix stays quantized."""
        return self.mT if self.ndim == 2 else super().T

    def reshape(self, *shape: Any, **options: Any) -> Any:
        """Reshapes the array. It stays quantized if the entries that share a scale still form blocks.

        >>> jc.quantize(jnp.ones((64, 4, 8)), jnp.int8, block=(32, 1, 1)).reshape(64, -1)
        QuantizedArray(int8[64, 32], block=(32, 1), dtype=float32)
        """
        self._check_blocks()
        new = jax.eval_shape(lambda x: x.reshape(*shape), jax.ShapeDtypeStruct(self.shape, self.dtype)).shape
        extents, stack = reshaped_extents(self._aligned().block, self.shape, new), np.shape(self._arrays[3])
        keeps_stack = not stack or (new[: len(stack)] == stack and len(new) >= len(stack) + 2)
        if options or extents is None or not keeps_stack or any(jax.typeof(self.values).sharding.spec):
            return self.dequantize().reshape(*shape, **options)
        tables = [None if x is None else x.reshape(table_shape(extents, new)) for x in self._arrays[1:3]]
        block = tuple(-1 if 1 < size == extent else size for size, extent in zip(extents, new))
        return self._assembled(_Form.of(block, self.dtype, new), [self.values.reshape(new), *tables, self.tensor_scale])

    def to_dict(self) -> dict[str, Any]:
        """Returns only arrays of plain dtypes, which NumPy, safetensors, Orbax and Equinox all store.

        An array of a dtype that NumPy lacks is held as its bits, under a key such as "values_bits", and entries of 4
        bits are packed in pairs. "format" holds the bytes of a JSON text. Every later version reads the result.

        >>> stored = jc.quantize(jnp.ones((32, 8)), jnp.int4, block=(32, 1)).to_dict()
        >>> stored["values_bits"].dtype, stored["values_bits"].shape
        (dtype('uint8'), (32, 4))
        """
        self._check_values()
        return encoded(self._named(), self._form.fields())

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> "QuantizedArray":
        """Rebuilds the array that `to_dict` described. Its leaves are NumPy's or JAX's, as the stored arrays are."""
        if not isinstance(stored, Mapping) or "format" not in stored:
            raise ValueError(f"stored={arguments.shortened(stored)} is not allowed: use what to_dict gave")
        fields = read_format(stored["format"])
        try:
            form, named = _Form.from_fields(fields), decoded(stored, fields)
            arrays = [named["values"], named["scales"], *map(named.get, ARRAYS[2:])]
        except (AttributeError, KeyError, TypeError) as error:
            raise ValueError(
                f'stored is damaged: it has {[*stored]}, and its "format" is {fields}: {error!r}'
            ) from error
        _checked_values(arrays[0])
        return cls._assembled(form, _with_read_scales(arrays, form.block))

    def _named(self) -> dict[str, Any]:
        return {name: x for name, x in zip(ARRAYS, self._arrays) if x is not None}

    def __reduce__(self) -> tuple[Any, ...]:
        return QuantizedArray.from_dict, ({**self._named(), "format": json.dumps(self._form.fields())},)


QuantizedArray.__module__ = "jax_cutlass"  # Pickles name this module.
# A checkpoint may be leaves and a pickled PyTreeDef. Those of 0.1.0 look for `_Form` at this path.
for _path in ("ops", "ops.quantization", "ops.quantization.quantized"):
    sys.modules[f"jax_cutlass.{_path}"] = sys.modules[__name__]
jax.export.register_pytree_node_serialization(
    QuantizedArray,
    serialized_name="jax_cutlass.QuantizedArray",
    serialize_auxdata=lambda form: json.dumps(form.fields()).encode(),
    deserialize_auxdata=lambda text: _Form.from_fields(read_format(text)),
)


# The suffix versions the layout, so that leaves which were saved anyway never load as those of another layout.
class PreparedArray(Quantized, suffix="_prepared_1"):
    """What `prepare` gives: a pytree whose leaves suit this version's kernels. It is not for saving.

    >>> q = jc.quantize(jnp.ones((2, 2)), jnp.float8_e4m3fn, block=(-1, 1))
    >>> bool((jc.prepare(q).dequantize() == q.dequantize()).all())
    True
    """

    def __init__(self, source: QuantizedArray) -> None:
        block = source._aligned().block
        values, scales, zero_points, factor = _with_read_scales(source._arrays, block)
        narrow = jnp.dtype(jnp.float16 if source.dtype == jnp.float16 else jnp.bfloat16)
        transposed = is_prepared_transposed(source)
        small, moderate = source._ranges()
        self._form = source._form._replace(small=small, moderate=moderate, transposed=transposed)
        if scales.dtype.itemsize == 1 and jnp.issubdtype(scales.dtype, jnp.floating):
            self._form = self._form._replace(widened=scales.dtype.name)
            scales = scales.astype(jnp.bfloat16 if scales.dtype == jnp.float8_e8m0fnu else narrow)
        zero_points = as_floats(zero_points, narrow) if small else zero_points
        self._arrays = jnp.asarray(values).mT if transposed else values, scales, zero_points, factor

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError("a PreparedArray is not for saving: save the QuantizedArray, and prepare it after loading")

    def __deepcopy__(self, memo: Any) -> Self:
        return self


def is_prepared_transposed(source: QuantizedArray) -> bool:
    """Returns whether `prepare` swaps the last two axes of the weight's values."""
    block = source._aligned().block
    values, scales, zero_points, _ = _with_read_scales(source._arrays, block)
    if values.ndim > 2:
        # The last two axes of attention's projections are not the terms and the columns, and would be copied back.
        is_projection = {*block[:-2]} - {1} and 1 in block[-2:]
        # Either of them may index the layers: one before the summed axis, or a short last one.
        if is_projection or block[-2] == 1 != block[-1] or values.shape[-1] < min(values.shape[0], 128):
            return False
    # Tensor cores for 8 bits read only along the summed axis. What they cannot take decodes faster along the other,
    # unless its lines would have to be padded.
    whole_sums = values.dtype == jnp.int8 and zero_points is None and scales.shape[-2] == 1
    odd_rows, odd_columns = (extent * BITS[values.dtype.name] % 128 > 0 for extent in values.shape[-2:])
    native = _is_native(values, scales.dtype, block)
    return whole_sums or native or values.dtype.name in FLOAT8 or odd_columns > odd_rows


def _check_specs(mesh: Any, tree: Any, arrays: Mapping[int, tuple[Any, Any]], start: int = 0) -> None:
    """Raises if a `shard_map` divides a transposed weight's values and scales by one spec, unnoticed by their shapes.

    That happens where both axes are cut into equally many parts. The tree's first leaf has the index `start`.
    """
    node = tree.node_data()
    if node and node[0] is PreparedArray and node[1].transposed and start in arrays and start + 1 in arrays:
        (values, spec), (_, other) = arrays[start], arrays[start + 1]
        parts = [math.prod(mesh.shape[x] for x in jax.tree.leaves(axes)) for axes in tuple(spec)[values.ndim - 2 :]]
        if spec == other and len(parts) == 2 and parts[0] == parts[1] > 1:
            raise ValueError(
                "shard_map has one spec for all of a PreparedArray. Its values are transposed, so one spec cannot "
                "divide both them and its scales: give them a spec each, or pass the QuantizedArray"
            )
    for child in tree.children():
        _check_specs(mesh, child, arrays, start)
        start += child.num_leaves


jax_internals.check_shard_maps(_check_specs)


def _is_native(values: Any, scales: np.dtype, block: Sequence[int]) -> bool:
    """Returns whether the tensor cores of the values' own GPU read a weight of that format with its scales."""
    if MICROSCALED.get(values.dtype.name) != (scales.name, block[-2]):
        return False
    is_placed = isinstance(values, jax.Array) and not isinstance(values, jax.core.Tracer)
    gpu = find_target(Destination.of([values.sharding] if is_placed else [])).gpu
    return gpu is not None and gpu.capability in ARCHITECTURES and gpu.architecture.microscales
