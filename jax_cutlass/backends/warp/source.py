"""Generates the constants that instantiate gemm.cuh or gemv.cuh."""

from jax_cutlass.backends import headers
from jax_cutlass.backends.instance import Instance
from jax_cutlass.backends.kernel import Kernel
from jax_cutlass.plan.maths import FLOAT8, MATHS

# This names the struct of multipliers.cuh for each way to multiply.
_MULTIPLIERS = {
    "bfloat16": "Packed<cute::SM80_16x8x16_F32BF16BF16F32_TN>",
    "float16": "Packed<cute::SM80_16x8x16_F32F16F16F32_TN>",
    "int8": "Packed<cute::SM80_16x8x32_S32S8S8S32_TN, Sum>",
    "uint8": "Packed<cute::SM80_16x8x32_S32U8U8S32_TN, Sum>",
    "tf32": "Tf32",
    "float32": "Simt<Sum>",
    "complex64": "Simt<Sum>",
    "complex_tf32": "Itemwise<Tf32Numbers, Sum, true>",
    **dict.fromkeys(("float64", "widened"), "Itemwise<Doubles<kTallDoubles>, Sum, false>"),
    **dict.fromkeys(("complex128", "complex_widened"), "Itemwise<Doubles<kTallDoubles>, Sum, true>"),
    **{
        name: f"Packed<cute::SM89_16x8x32_F32{''.join(FLOAT8[x] for x in each.dtypes).upper()}F32_TN>"
        for name, each in MATHS.items()
        if each.unit == "fp8"
    },
}


def instance(kernel: Kernel) -> Instance:
    problem = kernel.problem
    constants: dict[str, int] = {
        "Threads": kernel.resources.shape.threads,
        "AlignmentA": _alignment(kernel, problem.alignment_a),
        "AlignmentB": _alignment(kernel, problem.alignment_b),
    }
    if kernel.config.schedule == "gemv":
        return Instance("Gemv", constants, [f"using Element = {headers.ELEMENTS[problem.math.dtype]};"])
    constants |= {"Stages": kernel.resources.stages, "Skewed": kernel.resources.skewed}
    constants |= {"TallDoubles": kernel.gpu.architecture.tall_doubles}
    return Instance("Gemm", constants, [f"using Multiplier = {_MULTIPLIERS[problem.math.name]};"])


def _alignment(kernel: Kernel, alignment: int) -> int:
    """Returns the alignment to compile for. All small ones are read alike, so they become 1 and share a kernel."""
    return alignment if alignment >= (16 if kernel.config.schedule == "gemv" else 4) else 1
