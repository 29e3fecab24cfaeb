"""Puts a chain's kernels into one source and its launches into one recipe, and traces the custom call."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
from jax import lax

from jax_cutlass.backends import headers, source
from jax_cutlass.chains.kernels import attending, products
from jax_cutlass.chains.kernels.buffers import Buffers
from jax_cutlass.chains.kernels.entries import Entry
from jax_cutlass.chains.stages import AttentionStage, Chain
from jax_cutlass.ir.program import Value
from jax_cutlass.runtime import ffi
from jax_cutlass.runtime.compiler import Source
from jax_cutlass.runtime.recipe import Launch, Recipe

NAME = "jax_cutlass_chain"
# A value may be computed in several passes, and must have the same bits in each. So no product may merge with a sum.
_FLAGS = (*source.ARITHMETIC_FLAGS, "-fmad=false")


@dataclass(frozen=True, eq=False)
class ChainCall:
    """The custom call that runs a chain."""

    chain: Chain
    buffers: Buffers
    source: Source
    recipe: Recipe

    @classmethod
    def of(cls, chain: Chain) -> "ChainCall":
        buffers, launches = Buffers(chain), list[Launch]()
        kernels: dict[Hashable, tuple[str, Entry]] = {}
        for number, stage in enumerate(chain.stages):
            entry = (attending if isinstance(stage, AttentionStage) else products).entry(chain, number, buffers)
            key = *entry.declarations, entry.function, *entry.binding.parameters
            suffix, _ = kernels.setdefault(key, (f"_{len(kernels)}_{entry.kind}", entry))
            # The first launch starts only when all that precedes the call has ended. So no later one can start before
            # the call's operands are written, which is what lets it load its weights without waiting.
            for launch in entry.launches:
                launches.append(replace(launch, suffix=suffix, overlaps=bool(launches)))
        includes = dict.fromkeys(f'#include "{entry.header}"' for _, entry in kernels.values())
        text = "\n".join([*includes, *(_text(*each) for each in kernels.values())])
        unit = Source(NAME, text, (f"-arch=sm_{chain.gpu.capability}", *_FLAGS), headers.FOLDER, headers.SKIPPED)
        return cls(chain, buffers, unit, Recipe(tuple(launches)))

    def trace(self, operands: Sequence[jax.Array], is_steady: bool) -> list[jax.Array]:
        """Returns the chain's outputs. `is_steady` is as for `staging.encode`.

        Barriers hide the updated arrays and the results from XLA's fusion of slices, in which a result need not start
        out as the operand that it overwrites.
        """
        aliases = self.buffers.aliases
        given = [lax.optimization_barrier(x) if number in aliases else x for number, x in enumerate(operands)]
        written = ffi.launch(self.source, self.recipe, given, self.buffers.types, aliases, is_steady)
        arrays = dict(zip(self.buffers.results, lax.optimization_barrier(written[:-1])))
        return [self._part(value, arrays) for value in self.chain.program.outputs]

    def _part(self, value: Value, arrays: dict[Value, Any]) -> jax.Array:
        array, start = self.chain.places[value]
        found = arrays[array]
        if value.aval.size < array.aval.size:
            found = lax.slice_in_dim(found.reshape(-1), start, start + value.aval.size)
        return lax.reshape(found, value.aval.shape)


def _text(suffix: str, entry: Entry) -> str:
    kernel = source.entry(NAME + suffix, entry.launch_bounds, entry.function, entry.binding)
    return "\n".join([f"namespace {entry.namespace}::stage{suffix} {{\n", *entry.declarations, kernel, "}\n"])
