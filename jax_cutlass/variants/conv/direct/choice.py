"""Says which convolutions the direct family suits, and estimates its gain over XLA on them."""

from jax_cutlass.backends import cost as passes
from jax_cutlass.backends.kernel import Draft, Kernel
from jax_cutlass.plan import Config
from jax_cutlass.plan.arch import HOPPER
from jax_cutlass.plan.layout import GROUP
from jax_cutlass.variants.conv.direct import cost
from jax_cutlass.variants.conv.direct.problem import DTYPES, Oriented, Problem
from jax_cutlass.variants.conv.windows import RESULT

_NARROW = 16  # Where a group's channels times its features are no more, tensor cores would mostly multiply padding.
# With so many groups, an implicit GEMM's short lines lie far apart. On Hopper, it then loses up to these widths, by the
# item size. The tuner tries direct kernels up to the last.
_MANY_GROUPS, _WIDEST, _WORTH_TIMING = 8, {2: 32, 4: 16}, 64
# At best, cuDNN takes so long to start, and has these shares of the memory's rate and of that of plain multiply-adds.
# It has the second for every so many channels of a group.
_START, _BANDWIDTH, _RATE, _WIDTH = 13500, 0.72, 0.33, 4
_POINTWISE_BANDWIDTH = 0.85  # It has this share where wide groups and a single tap make a batch of plain products.


def is_narrow(channels: int, features: int) -> bool:
    """Returns whether a direct kernel is the one for groups of so many channels and features."""
    return min(channels, features) == 1 or channels * features <= _NARROW


def configs(draft: Draft) -> tuple[tuple[Config, ...], bool]:
    """Returns the direct configs that are worth timing, the best first, and whether they beat an implicit GEMM."""
    posed = draft.posed
    if GROUP not in draft.layout.sizes or posed.math.dtype not in DTYPES or posed.invariant or posed.demands.segments:
        return (), False
    problem = Problem.of(Oriented.of(draft), draft)
    widths = problem.channels, problem.features
    is_regular = problem.channels == problem.features or all(width % 8 == 0 for width in widths)
    is_many = problem.groups >= _MANY_GROUPS and draft.gpu.capability == HOPPER
    is_best = is_narrow(*widths) or (is_many and is_regular and max(widths) <= _WIDEST[problem.item_size])
    is_offered = is_best or max(widths) <= _WORTH_TIMING
    return cost.ranked(problem, draft.gpu) if is_offered else (), is_best


def cudnn_cycles(kernel: Kernel) -> float:
    """Returns the least time that XLA is expected to take for the convolution alone, with its channels last."""
    problem, gpu = Problem.of(Oriented.of(kernel), kernel), kernel.gpu
    terms = problem.multiplications / problem.count(RESULT)
    is_pointwise = terms <= problem.channels and not is_narrow(problem.channels, problem.features)
    moving = passes.moving(problem.image_bytes + problem.count(RESULT) * problem.item_size, gpu)
    moving /= _POINTWISE_BANDWIDTH if is_pointwise else _BANDWIDTH
    rate = _RATE * max(1, min(problem.channels, problem.features) / _WIDTH)
    multiplying = problem.multiplications / (rate * gpu.architecture.units["simt"] * gpu.multiprocessors)
    return _START * (1 + problem.is_wgrad) + max(moving, multiplying)
