"""Plans a pass that kernels can run on one device: its config, and whether XLA is faster, by the tuning file."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
from jax.sharding import AbstractMesh

from jax_cutlass.attention import configs, gain, reference
from jax_cutlass.attention.configs import AttentionConfig
from jax_cutlass.attention.decoding import call as decoding
from jax_cutlass.attention.decoding import configs as decoding_configs
from jax_cutlass.attention.decoding import cost
from jax_cutlass.attention.decoding.configs import DecodingConfig
from jax_cutlass.attention.decoding.tiles import Tiles, is_decoding
from jax_cutlass.attention.kernels import buffers, calls, tiling
from jax_cutlass.attention.key import key_of
from jax_cutlass.attention.passes import FIRST_OPERAND, Backward, Forward, Pass, flattened
from jax_cutlass.attention.spec import Arrays, Attention
from jax_cutlass.ir import scopes
from jax_cutlass.plan import Gpu, tuning_file
from jax_cutlass.plan.tuning_file import Tuned
from jax_cutlass.runtime import environment
from jax_cutlass.runtime.compiler import Source

PassConfig = AttentionConfig | DecodingConfig


def decodes(work: Pass, arrays: Arrays, gpu: Gpu) -> bool:
    """Returns whether the pass is one for the decoding kernel, which keeps nothing for a backward pass."""
    return isinstance(work, Forward) and not work.has_remainder and is_decoding(work.spec, arrays, gpu)


def _offered(work: Pass, arrays: Arrays, gpu: Gpu) -> Sequence[PassConfig]:
    if decodes(work, arrays, gpu):
        return decoding_configs.offered(Tiles.of(work.spec, arrays), gpu)
    kind = tiling.Pass.QUERIES if isinstance(work, Backward) else tiling.Pass.FORWARD
    return configs.offered(kind, arrays.query.shape[-1], arrays.value.shape[-1], calls.is_crowded(work.spec, kind))


def _before_clearing(spec: Attention, arrays: Arrays, gradients: Arrays) -> Arrays:
    """Returns the gradients of the arrays, from those of what `reference.cleared` made of them."""

    def cleared(key: jax.Array, value: jax.Array) -> tuple[jax.Array, ...]:
        return reference.cleared(spec, arrays._replace(key=key, value=value))[1:3]

    if arrays.lengths is None:
        return gradients
    key, value = jax.vjp(cleared, arrays.key, arrays.value)[1]((gradients.key, gradients.value))
    return gradients._replace(key=key, value=value)


@dataclass(frozen=True, eq=False)
class PlannedPass:
    """A forward or backward pass on inputs of known types, with the config of its kernels."""

    work: Pass
    inputs: tuple[jax.ShapeDtypeStruct, ...]
    gpu: Gpu
    key: str
    offered: Sequence[PassConfig]  # The untuned one comes first.
    config: PassConfig
    tuned: Tuned | None = None
    is_steady: bool = False  # This is as for `staging.encode`. Only the decoding kernel is short enough to gain by it.

    @classmethod
    def of(cls, work: Pass, inputs: Sequence[Any], gpu: Gpu) -> "PlannedPass":
        """Plans the pass with its tuning entry, if it has one. An unusable entry is skipped with a warning."""
        types = tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in inputs)
        offered = _offered(work, work.arrays(types), gpu)
        untuned = cls(work, types, gpu, key_of(work, types), offered, offered[0])
        for file, entry in tuning_file.find(gpu.model, untuned.key):
            try:
                return replace(untuned.configured(entry.config or offered[0].name), tuned=Tuned(file, entry))
            except ValueError as error:
                tuning_file.warn_skipped(file, untuned.key, str(error))
        return untuned

    def configured(self, name: str) -> "PlannedPass":
        """Returns the pass with the config of this name, or raises a ValueError if that cannot run it."""
        known = {each.name: each for each in self.offered}
        if name not in known:
            raise ValueError(f"the config {name!r} cannot run this {self.work.name}, and {', '.join(known)} can")
        return replace(self, config=known[name], tuned=None)

    @property
    def forward(self) -> "PlannedPass":
        """The forward pass that precedes a backward pass of the same attention."""
        work = Forward(self.work.spec, self.work.has_sinks, has_remainder=True)
        return PlannedPass.of(work, self.inputs[: len(work.input_labels)], self.gpu)

    @property
    def may_use_xla(self) -> bool:
        """Whether XLA may run the pass where it is faster: no kernel is demanded, and batch invariance is off."""
        return self.work.spec.implementation != "cutlass" and not environment.batch_invariant()

    def why_xla(self, is_shard: bool = False) -> str | None:
        """Returns why the pass is left to XLA, or None. For a shard, the estimate has already judged the whole."""
        if not self.may_use_xla:
            return None
        if self.tuned and self.tuned.entry.path == "xla":
            outcome = "no kernel was right" if self.tuned.entry.failed else "XLA was faster"
            return f"{outcome} when it was tuned, as {self.tuned.file} says"
        if not (self.tuned or is_shard) and (reason := self._why_slower()):
            return reason
        # XLA's forward pass gives no remainder, and its maxima may be of scores that it has rounded otherwise.
        if isinstance(self.work, Backward) and self.forward.why_xla(is_shard):
            return "its forward pass runs in XLA, and the kernels need the statistics of their own"
        return None

    def suits_chain(self) -> bool:
        """Returns whether the pass is to be a stage of a chain. Alone, it may have been timed slower than XLA."""
        if not isinstance(self.config, DecodingConfig) or (self.tuned and self.tuned.entry.failed):
            return False
        tiles = Tiles.of(self.work.spec, self.work.arrays(self.inputs))
        return not (self.why_xla() and cost.why_slower(tiles, self.config.splits, self.gpu, in_chain=True))

    def _why_slower(self) -> str | None:
        spec, arrays = self.work.spec, self.work.arrays(self.inputs)
        if isinstance(self.config, DecodingConfig):
            return cost.why_slower(Tiles.of(spec, arrays), self.config.splits, self.gpu)
        return gain.why_slower(spec, arrays, self.gpu)

    def launch(self, *inputs: jax.Array) -> list[jax.Array]:
        """Runs the kernels."""
        if self.tuned and self.tuned.entry.failed:
            warnings.warn(
                f'A kernel is demanded for "{self.key}", but none was right when it was tuned, as {self.tuned.file} '
                "says. Do not trust its results.",
                stacklevel=1,
            )
        work, given = self.work, self.work.arrays(inputs)
        if isinstance(self.config, DecodingConfig):
            return list(decoding.forward(work.spec, given, self.gpu, self.config.splits, self.is_steady)[:3])
        arrays, columns = reference.cleared(work.spec, given), self.config.columns
        if isinstance(work, Forward):
            return work.listed(calls.forward(work.spec, arrays, self.gpu, work.has_remainder, columns))
        assert isinstance(work, Backward)
        d_out, d_log_sum = inputs[work.fixed], inputs[-1] if work.has_d_log_sum else None
        wanted = tuple(index for index in range(len(arrays.operands)) if FIRST_OPERAND + index in work.moving)
        found = calls.backward(work.spec, arrays, work.results(inputs), d_out, d_log_sum, wanted, self.gpu, columns)
        found = _before_clearing(work.spec, given, found)
        return [flattened(found)[index] for index in work.moving]

    def sources(self) -> list[Source]:
        """Returns the sources that `launch` needs, without compiling them."""
        no_mesh = jax.sharding.use_abstract_mesh(AbstractMesh((), ()))
        with buffers.dry_run() as found, scopes.as_traced(self.inputs), no_mesh:
            jax.eval_shape(lambda *inputs: replace(self, tuned=None).launch(*inputs), *self.inputs)
        return found
