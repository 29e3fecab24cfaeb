"""Binds the parameters that address the operands of a kernel of the warp family."""

from jax_cutlass.backends import scale_factors
from jax_cutlass.backends.instance import Binding, braced
from jax_cutlass.backends.kernel import Kernel
from jax_cutlass.backends.structs import PITCHES, pack
from jax_cutlass.plan.layout import OUTER
from jax_cutlass.runtime.recipe import Argument, Pointer


def operands(kernel: Kernel) -> Binding:
    problem, entries = kernel.problem, ".items" if kernel.members else ""
    lines = ["m" if problem.k_major_a else "k", *["n" if problem.k_major_b else "k"] * 2]
    parameters: dict[str, Argument] = {}
    matrices = []
    for (buffer, placement, offset), name, line in zip(kernel.operand_parts, ("a", "b0", "b1"), lines):
        size, (pitch, *outer) = placement.size_bytes, map(placement.pitch, (line, *OUTER))
        parameters[f"const char* {name}"] = Pointer(buffer, size, 16)
        parameters[f"Pitches {name}_pitches"] = pack(PITCHES, line=pitch, outer=outer, offset=offset, size=size)
        matrices.append(f"{{{name}{entries}, {name}_pitches{entries}}}")
    arguments = f"{matrices[0]}, {braced(matrices[1:])}"
    if kernel.config.schedule == "gemv":  # It takes no scale factors.
        return Binding(arguments, parameters)
    factors = scale_factors.addressed(kernel.factor_parts, alignment=16 if problem.demands.dequant else 4)
    return Binding(f"{arguments}, {factors.arguments}", {**parameters, **factors.parameters})
