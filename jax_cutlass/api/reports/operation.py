"""Holds what `explain` says of one product."""

from dataclasses import dataclass
from typing import Literal

from jax_cutlass.plan.config import Config

Phase = Literal["forward", "backward", "recomputed"]


@dataclass(frozen=True, kw_only=True)
class Operation:
    """One product, convolution or pass of attention, or several products in one kernel. Print it to read it all.

    Attributes:
      description: Its operands and its result.
      path: "cutlass" if it runs on a kernel, and "xla" if not.
      reason: Why it runs in XLA.
      config: The kernel's config. That of attention is among its details.
      chain: Its launch, if it is a product in a chain, which has no config.
      flops: Twice its multiplications, over all of its repeats.
      repeats: How often it runs, over the steps of scans and the devices of shard maps.
      is_rare: Whether it only repairs a loss with extreme logits. It then counts no repeats and no FLOPs.
      scope: The named scopes around it, such as the path of a Linen module.
      source: The file, the line and the function of the user's that it comes from.
      phase: Whether it belongs to the function itself, to a gradient, or to a checkpoint's recomputation.
      epilogue: The work that its kernel does on the sums, by the names of the functions that were called.
      blocker: Why `fuse` found no epilogue for it.
      copies: Each array that XLA pads or rearranges for the kernel.
      unfused: Each operation of its epilogue that runs in XLA, with the reason.
      details: More about the kernel, for people to read.
    """

    description: str
    path: Literal["cutlass", "xla"]
    reason: str | None = None
    config: Config | None = None
    chain: str | None = None
    flops: int
    repeats: int
    is_rare: bool = False
    scope: str
    source: str
    phase: Phase
    epilogue: tuple[str, ...] = ()
    blocker: str | None = None
    copies: tuple[str, ...] = ()
    unfused: tuple[str, ...] = ()
    details: tuple[str, ...] = ()

    def remarks(self, details: bool) -> list[str]:
        """Returns the lines that say how it runs."""
        outcome = f"{self.path}: {self.config or self.reason or self.chain or 'fused attention'}"
        if self.epilogue:
            outcome += f", with {', '.join(self.epilogue)}"
        elif self.blocker and self.blocker not in outcome:
            outcome += f". No epilogue: {self.blocker}"
        lines = [
            outcome,
            *(["rarely run: only for extreme logits"] if self.is_rare else ()),
            *(self.details if details else ()),
        ]
        return lines + [f"copy: {copy}" for copy in self.copies] + [f"in XLA: {step}" for step in self.unfused]

    def __str__(self) -> str:
        return "\n".join([self.description, *(f"   {line}" for line in self.remarks(details=True))])
