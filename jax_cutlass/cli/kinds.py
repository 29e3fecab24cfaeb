"""Lists the fields that describe a problem, picks the class of problem that they imply, and builds the problem."""

import dataclasses
from collections.abc import Callable, Collection
from typing import Any

from jax_cutlass.cli import values
from jax_cutlass.cli.attention_problems import ATTENTIONS, Attention
from jax_cutlass.cli.conv_problems import PADDINGS, Conv
from jax_cutlass.cli.group_problems import Grouped, Ragged, RaggedSum
from jax_cutlass.cli.problems import Gemm, Problem
from jax_cutlass.cli.quantized_problems import Quantized
from jax_cutlass.variants.conv.windows import CONVOLUTIONS

KINDS: dict[str, Any] = {"gemm": Gemm, "ragged": Ragged, "ragged_sum": RaggedSum, "grouped": Grouped}
KINDS |= dict.fromkeys(CONVOLUTIONS.values(), Conv) | {"quantized": Quantized} | dict.fromkeys(ATTENTIONS, Attention)
read_op = values.one_of({name: (name.replace("_", "-"), name.replace("_", " ")) for name in KINDS})

# Each field is an option and a column of a file. It has a function that parses it, and a text for the help.
FIELDS: dict[str, tuple[Callable[..., Any], str]] = {
    "m": (values.extent, "Rows. Lists and ranges: 1,8 or 512:4096:512 or 16:4096:x2."),
    "n": (values.extent, "Columns."),
    "k": (values.extent, "Summed terms."),
    "batch": (values.extent, "Products in a batch, images or sequences. 1 by default."),
    "dtype": (values.dtype, "Of the operands, such as bf16,f32,c64. bfloat16 by default."),
    "precision": (values.precision, "default, which allows TF32, or highest."),
    "alpha": (values.scale, "Scales the product. 1 by default."),
    "beta": (values.scale, "Scales a matrix that is added. 0 by default."),
    "layout": (values.layout, "For A and B: n as it is, t transposed, c also conjugated. nn by default."),
    "op": (read_op, f"{', '.join(KINDS)}. By default the first that fits the options."),
    "groups": (
        values.extent,
        "Into how many the rows fall, or with ragged_sum the terms: 8 by default. Or a convolution's channels: 1.",
    ),
    "sizes": (values.sizes, "Of ragged groups: even, random or skewed. random by default."),
    "weights": (values.weights, "Quantizes B, as int4,uint4,fp4,int8,e4m3. A dtype of 8 bits is scaled too."),
    "block": (values.extent, "How many terms share a scale. All by default."),
    "input": (values.along_axes(least=1), "The spatial extents of a convolution's input, such as 56x56."),
    "filter": (values.along_axes(least=1), "The window, such as 3 or 3x5."),
    "stride": (values.along_axes(least=1), "Of the window. 1 by default."),
    "dilation": (values.along_axes(least=1), "Of the window. 1 by default."),
    "channels": (values.extent, "Of that input."),
    "features": (values.extent, "The channels of the forward result."),
    "padding": (values.along_axes(0, PADDINGS), "same, same_lower, valid, or zeros at both ends. same by default."),
    "queries": (values.extent, "The length of attention's queries."),
    "keys": (values.extent, "The length of its keys. That of the queries by default."),
    "heads": (values.extent, "Of the queries."),
    "key_heads": (values.extent, "Of the keys and values. As many as the queries have by default."),
    "width": (values.extent, "Of one head."),
    "value_width": (values.extent, "Of one head of the values. The same by default."),
    "causal": (values.yes_or_no, "yes or no. no by default."),
}


def required(op: str) -> list[str]:
    """Returns the fields that a problem with that `op` must have, which are those without a default."""
    return [field.name for field in dataclasses.fields(KINDS[op]) if field.default is dataclasses.MISSING]


def implied(names: Collection[str]) -> str:
    """Returns the `op` that these field names suggest when the user gives none."""
    for op in ("conv", "attention"):
        if {*names} & {*required(op)} and not {*names} & {*required("gemm")}:
            return op
    if {*names} & {"weights", "block"}:
        return "quantized"
    return "ragged" if {*names} & {"groups", "sizes"} else "gemm"


def problem_of(fields: dict[str, Any]) -> Problem:
    """Builds the problem from its parsed fields, or raises a ValueError for a missing or inapplicable one."""
    op = fields.pop("op", implied(fields))
    known = {field.name for field in dataclasses.fields(KINDS[op])}
    if unknown := [name for name in fields if name not in known]:
        raise ValueError(f"{unknown[0]}={fields[unknown[0]]} is not allowed with op={op}: drop it, or use another op")
    if missing := [name for name in required(op) if name not in fields]:
        raise ValueError(f"{missing[0]} is missing, and op={op} needs {', '.join(required(op))}")
    return KINDS[op](**fields, **({"op": op} if "op" in known else {}))
