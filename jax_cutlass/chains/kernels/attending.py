"""Gives the decoding kernel the addresses that its arrays have in a chain."""

from dataclasses import replace
from typing import Any

import jax

from jax_cutlass.attention.decoding import call as decoding
from jax_cutlass.attention.decoding.configs import DecodingConfig
from jax_cutlass.chains.kernels.buffers import Buffers
from jax_cutlass.chains.kernels.entries import Entry
from jax_cutlass.chains.stages import AttentionStage, Chain
from jax_cutlass.runtime.recipe import Argument, Pointer


def entry(chain: Chain, number: int, buffers: Buffers) -> Entry:
    stage = chain.stages[number]
    assert isinstance(stage, AttentionStage) and isinstance(stage.planned.config, DecodingConfig)
    step, work = stage.step, stage.planned.work
    types: list[Any] = [jax.ShapeDtypeStruct(value.aval.shape, value.aval.dtype) for value in step.inputs]
    neighbours = number > 0, number + 1 < len(chain.stages)
    found = decoding.described(work.spec, work.arrays(types), chain.gpu, stage.planned.config.splits, *neighbours)
    values = dict(zip(map(id, types), step.inputs))
    pointers = [buffers.pointer(values[id(each)], number) for each in found.buffers.operands]
    for index, each in enumerate(found.buffers.results):
        if index < len(step.outputs) and step.outputs[index] in chain.places:
            pointers.append(buffers.pointer(step.outputs[index], number))
        else:
            pointers.append(buffers.scratch(each.size * each.dtype.itemsize, number, number))

    def moved(argument: Argument) -> Argument:
        if not isinstance(argument, Pointer):
            return argument
        return replace(argument, buffer=pointers[argument.buffer].buffer, offset=pointers[argument.buffer].offset)

    launches = [replace(each, arguments=tuple(map(moved, each.arguments))) for each in found.launches]
    parts = found.declarations, decoding.LAUNCH_BOUNDS, "decode", found.binding, launches
    return Entry(found.kind, "jc::attention", decoding.HEADER, *parts)
