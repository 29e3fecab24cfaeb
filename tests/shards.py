"""Lowers for the CPU as for an H100, with each kernel's formula in JAX in place of its launch.

XLA's partitioner takes no callbacks, so the emulator cannot run there.
"""

from dataclasses import replace

import jax.numpy as jnp

from jax_cutlass.epilogue.evaluate import evaluate
from jax_cutlass.ops import lowering
from jax_cutlass.ops.kernel_call import Call
from jax_cutlass.ops.product import reference, vary_alike
from jax_cutlass.plan.arch import Gpu


def install(monkeypatch):
    """Returns a list that collects the problem of each kernel that a device would launch."""
    problems, fuse = [], lowering.fuse

    def launch(call, operands):
        problems.append(call.kernel.problem)
        operands = vary_alike(*operands)
        count, spec = len(call.kernel.operands), replace(call.spec, dtype=jnp.dtype(jnp.float32))
        return evaluate(
            call.traced, [reference(operands[0], x, spec=spec) for x in operands[1:count]], operands[count:]
        )

    monkeypatch.setattr(
        lowering, "fuse", lambda program, target, reuse: fuse(program, replace(target, gpu=Gpu.typical(90)), reuse)
    )
    monkeypatch.setattr(Call, "launch", launch)
    return problems
