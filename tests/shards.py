"""Lowers for the CPU as for an H100, with each kernel's formula in JAX in place of its launch.

XLA's partitioner takes no callbacks, so the emulator cannot run there.
"""

import re
from collections import Counter
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np

from jax_cutlass.fusion import lower
from jax_cutlass.lowering import cpu, kernel_call
from jax_cutlass.lowering.kernel_call import Call
from jax_cutlass.plan.arch import Gpu

H100 = Gpu.typical(90)


def install(monkeypatch, gpu=H100):
    """Returns a list that collects the problem of each kernel that a device would launch."""
    problems, plan = [], lower.plan

    def launch(call, operands):
        problems.append(call.kernel.problem)
        call = replace(call, spec=replace(call.spec, dtype=jnp.dtype(call.traced.accumulator)))
        return call.in_xla(operands)

    monkeypatch.setattr(lower, "plan", lambda site, target: plan(site, replace(target, gpu=gpu)))
    monkeypatch.setattr(Call, "launch", launch)
    monkeypatch.setattr(kernel_call, "reference", cpu.reference_on_cpu)
    return problems


def mesh_of(*kinds):
    return jax.make_mesh((4, 2), ("data", "model"), (kinds * 2)[:2], devices=jax.devices("cpu")[:8])


def collectives(compiled):
    """The elements that each kind moves. XLA may combine several into one, or split an all-reduce."""
    found = Counter()
    kinds = "all-gather|all-reduce|all-to-all|reduce-scatter|collective-permute"
    for types, kind in re.findall(rf" = (\(.*?\)|\S+) ({kinds})(?:-start)?\(", compiled.as_text()):
        for shape in re.findall(r"\[([\d,]*)\]", types):
            elements = np.prod([int(x) for x in shape.split(",") if x], dtype=int)
            found["all-reduce" if kind == "reduce-scatter" else kind] += elements
    return found
