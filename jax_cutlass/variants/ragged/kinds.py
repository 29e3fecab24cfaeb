"""Tells which ragged products may become a variant that only Hopper's kernels run, and only on one device."""

from jax_cutlass.epilogue.operations import NARROW_FLOATS
from jax_cutlass.ir.program import Step
from jax_cutlass.lowering import dispatch
from jax_cutlass.lowering.target import Target
from jax_cutlass.plan.arch import HOPPER
from jax_cutlass.primitives.product import Product, with_spec
from jax_cutlass.variants.ragged.variant import Ragged

# With fewer rows in a group, the weights take the time. Swap-AB tiles read those fastest, and cannot gather.
MIN_GROUP_ROWS = 64


def plain_on_hopper(product: Step, target: Target) -> Ragged | None:
    """Returns the variant of a ragged product of 16-bit operands and one vector of sizes, if it gets such a kernel."""
    spec: Product = product.params["spec"]
    dtypes = {value.aval.dtype.name for value in product.inputs[:2]}
    if type(spec.variant) is not Ragged or spec.quantizer or len(dtypes) > 1 or dtypes.isdisjoint(NARROW_FLOATS):
        return None
    if not target.gpu or target.gpu.capability != HOPPER or target.partitioned or dispatch.mesh_of(product, target):
        return None
    # A product that demands a kernel and has none raises its error when it is planned.
    lenient = with_spec(product, implementation="auto") if spec.implementation == "cutlass" else product
    if len(spec.variant.sizes) > 1 or dispatch.fallback_reason(lenient, target):
        return None
    rows = dispatch.sizes_of(product)[spec.variant.axis]
    return spec.variant if rows >= max(2, MIN_GROUP_ROWS * spec.variant.groups) else None
