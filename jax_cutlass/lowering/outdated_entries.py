"""Warns of tuning entries that no longer apply, since the library now plans their products under other keys."""

import contextlib
import contextvars
import re
from collections.abc import Iterator
from typing import NamedTuple

from jax_cutlass.backends import kernels
from jax_cutlass.epilogue.operations import STATES
from jax_cutlass.lowering import accuracy
from jax_cutlass.plan import Gpu, Problem, tuning_file
from jax_cutlass.primitives.product import Product

_EPILOGUE_WORDS = re.compile(r" (segment|gathered|in|ops|out)=\S+")
_GATHERED = re.compile(r" gathered=\S+")
_OPERAND_WORDS = re.compile(r" (weights|blocks|left)=")
_EXTENTS = re.compile(
    r"(?P<name>(?!gated)\w+ )?(?P<gated>gated )?(?P<multiplier>\S+) m=(?P<m>\d+) n=(?P<n>\d+) (?P<terms>k=.*?)"
    r"(?: batch=(?P<batch>\d+))? (?P<layout>layout=.*)"
)
_RESIZED = "fuse now slices or concatenates the product's operands"
_IS_TRIAL = contextvars.ContextVar("is_trial", default=False)


class _Words(NamedTuple):
    """The parts of a key that describe its product."""

    name: str
    rows: int
    columns: int
    multiplier: str
    terms: str
    layout: str


@contextlib.contextmanager
def on_trial() -> Iterator[None]:
    """Within this, kernels are planned only for an estimate. They may never run, so they outdate no entry."""
    token = _IS_TRIAL.set(True)
    try:
        yield
    finally:
        _IS_TRIAL.reset(token)


def warn(spec: Product, kernel: kernels.Kernel) -> None:
    """Warns of each entry for the untuned kernel's product that is in TF32, or that an earlier release made."""
    is_raised = accuracy.is_raised(spec, kernel.problem.math)
    along_rows = kernel.graph.segment or any(output.reduction in STATES for output in kernel.graph.outputs)
    is_replanned = is_raised or spec.loose or along_rows or spec.dequantized or kernel.problem.demands.gathered
    if _IS_TRIAL.get() or kernel.tuned or spec.config or not is_replanned:
        return
    dtype, product = kernel.problem.math.dtype, _product(kernel.key)
    in_tf32 = is_raised and kernel.key.replace(f" {dtype} ", f" {dtype}/tf32 ", 1)
    for file in tuning_file.in_use():
        for (gpu, key), entry in tuning_file.read(file).items():
            if gpu != kernel.gpu.model or key == kernel.key:
                continue
            is_earlier = spec.loose and entry.fusion != tuning_file.FUSION
            if key == in_tf32:
                tuning_file.warn_skipped(file, key, "it needs full precision")
            elif key == _GATHERED.sub("", kernel.key) and entry.fusion != tuning_file.FUSION:
                tuning_file.warn_skipped(file, key, "the product's kernel now gathers its rows")
            elif spec.dequantized and entry.fusion != tuning_file.FUSION and _is_dequantized(kernel.key, key):
                tuning_file.warn_skipped(file, key, "the weight is now dequantized before the product")
            elif is_earlier and _product(key) == product:
                tuning_file.warn_skipped(file, key, "fuse now gives the product another epilogue")
            elif along_rows and entry.fusion != tuning_file.FUSION and _product(key) == product:
                tuning_file.warn_skipped(file, key, "the product's kernel now runs the work along its rows too")
            elif is_earlier and spec.by_hand and _is_dequantized(key, kernel.key):
                tuning_file.warn_skipped(file, key, "fuse now gives the kernel its quantized values")


def warn_replanned(problem: Problem, gpu: Gpu, reason: str = _RESIZED) -> None:
    """Warns of each earlier entry with the extents of a product that no longer has a kernel of its own."""
    for file in tuning_file.in_use():
        for (model, key), entry in tuning_file.read(file).items():
            found = _EXTENTS.fullmatch(_EPILOGUE_WORDS.sub("", key))
            if found and model == gpu.model and entry.fusion != tuning_file.FUSION:
                sides = {int(found["m"]) * int(found["batch"] or 1), int(found["n"])}
                if sides == {problem.m * problem.batch, problem.n} and found["terms"].split()[0] == f"k={problem.k}":
                    tuning_file.warn_skipped(file, key, reason)


def _is_dequantized(key: str, quantized: str) -> bool:
    """Returns whether a key is for the other key's product in floats, with its operands in either order."""
    plain, own = _product(key), _product(quantized)
    if _OPERAND_WORDS.search(key) or isinstance(plain, str) or isinstance(own, str):
        return False
    is_float = plain.multiplier.startswith(("bfloat16", "float16", "float32"))
    return is_float and len({(x.name, frozenset((x.rows, x.columns)), x.terms) for x in (plain, own)}) == 1


def _product(key: str) -> _Words | str:
    """Returns what no epilogue changes in a key, although it may make a gate of the columns or a batch of the rows."""
    words = _EPILOGUE_WORDS.sub("", key).replace(" interleaved", "")
    if not (found := _EXTENTS.fullmatch(words)):
        return words
    rows, columns = int(found["m"]) * int(found["batch"] or 1), int(found["n"]) * (2 if found["gated"] else 1)
    return _Words(found["name"] or "gemm ", rows, columns, *found.group("multiplier", "terms", "layout"))
