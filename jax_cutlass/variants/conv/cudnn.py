"""Estimates the time of a convolution in XLA, which calls cuDNN between passes of its own.

cuDNN sometimes takes many times longer than a similar shape does, and is never much quicker. So this describes its best
case. Times are in the cost model's cycles, and the constants come from an H100, by the method in docs/performance.md.
"""

import math
from collections.abc import Mapping

from jax_cutlass.backends import cost
from jax_cutlass.backends.kernel import Kernel
from jax_cutlass.epilogue import rounds
from jax_cutlass.epilogue.graph import Graph
from jax_cutlass.plan import Gpu, Math
from jax_cutlass.plan.layout import GROUP, TMA_ALIGNMENT
from jax_cutlass.plan.maths import STAGE_LINE_BYTES, round_up
from jax_cutlass.primitives import versus_xla
from jax_cutlass.primitives.product import Product
from jax_cutlass.variants.conv.windows import FILTER, IMAGE, RESULT, Convolution

# A call takes so long to start. It then has this share of the tensor cores' rate, besides its time in memory.
_START, _RATE = 13500, 0.82
_TILE_BYTES, _TILE_FEATURES = 64, 32  # Its smallest tile pads each tap's channels to these bytes, and the features.
# On an H100, it multiplies so many times slower for three spatial axes, and for a wgrad that must transpose TF32.
_VOLUME, _TRANSPOSING = 1.7, 3
_LAYOUT_PASSES = 1.75  # For groups or three axes, the time suggests so many transposes of the image and the result.
_UNEVEN_PADDING = 0.6  # cuDNN pads both ends alike. XLA adds the rest, in this share of the time of a copy.
_ZEROING = 0.7  # A result of which the filter reaches only part is cleared first, in this share of its time in memory.
# From so many features on, its stores overlap its multiplications, for this share of the shorter of the two.
_WIDE, _OVERLAP = 256, 0.25
_SECOND_KERNEL = 2600  # A wgrad splits its long sums, and takes so long to add the parts.
_LINE = 4  # However few the features are, a multiprocessor takes so long for each line of the unfolded image.
_STRADDLING = 1.25  # As for our kernels, lines that start halfway through a sector of 32 bytes take longer.
# An fprop can hold a bias, a residual and a ReLU.
_FUSED_OPERATIONS, _FUSED_WORK = {"add", "add_any", "max", "convert_element_type"}, 3


def cycles(spec: Product, given: Convolution, sizes: Mapping[int, int], kind: Math, gpu: Gpu) -> float:
    """Returns the least time that XLA is expected to take for a convolution with channels last and no epilogue."""
    convolution = _oriented(given)
    windows = convolution.windows
    images, channels, features, groups = convolution.kinds(spec.lhs, spec.rhs, spec.out).extents(sizes)
    pixels, positions = (images * groups * math.prod(x.extents[part] for x in windows) for part in (IMAGE, RESULT))
    image, result = pixels * channels * kind.item_size, positions * features * kind.item_size
    # A filter that is larger than the image has taps that meet only padding, and none multiplies an inserted zero.
    taps = math.prod(min(x.extents[FILTER], x.extents[IMAGE] * x.image_dilation) for x in windows)
    terms = positions * taps / math.prod(x.image_dilation for x in windows)

    # A wgrad may unfold either operand.
    unfolded, columns = sorted((channels, features)) if convolution.is_wgrad else (channels, features)
    padded = round_up(unfolded * kind.item_size, _TILE_BYTES) / kind.item_size * round_up(columns, _TILE_FEATURES)
    # At full precision it may use plain multiply-adds, which need no padding.
    rate = _RATE * versus_xla.peak_rate(kind, gpu)
    multiplying = terms * (padded if kind.on_wgmma else channels * features) / rate
    read, written = math.prod(x.share_read for x in windows), math.prod(x.mirrored.share_read for x in windows)
    moved = image * read + result * written + groups * taps * channels * features * kind.item_size
    moved += _ZEROING * result if written < 1 else 0

    passes = _aligning(pixels, channels * kind.item_size, gpu) + _aligning(positions, features * kind.item_size, gpu)
    forward, padded_bytes = (convolution.mirrored, result) if convolution.dilates_image else (convolution, image)
    if any(len({*window.forwards.paddings}) > 1 for window in forward.windows):
        passes += _UNEVEN_PADDING * cost.copying(padded_bytes, gpu)
    if gpu.architecture.has_wgmma:  # These weaknesses are not assumed for GPUs that were never measured.
        is_volume, transposes = len(windows) == 3, convolution.is_wgrad and kind.unit == "tf32"
        multiplying *= _TRANSPOSING if transposes else _VOLUME if is_volume else 1
        # It has kernels of their own for groups with as many channels as features.
        if is_volume or (GROUP in sizes and channels != features):
            passes += _LAYOUT_PASSES * (cost.copying(image, gpu) + cost.copying(result, gpu))
    own = multiplying + cost.moving(moved, gpu)
    if features >= _WIDE and not convolution.is_wgrad:
        own -= _OVERLAP * min(terms * channels * features / rate, cost.moving(result * written, gpu))
    operands = (channels, features) if convolution.is_wgrad else (channels,)
    if any(each * kind.item_size % 32 == 16 for each in operands):
        own *= _STRADDLING
    if convolution.is_wgrad:
        own += _SECOND_KERNEL
    elif gpu.architecture.has_wgmma:
        own = max(own, _LINE * terms * channels * kind.item_size / STAGE_LINE_BYTES / gpu.multiprocessors)
    return _START + own + passes


def _oriented(convolution: Convolution) -> Convolution:
    """Returns the convolution with its image among the operands. A wgrad's has no inserted zeros, if that can be."""
    return convolution.mirrored if convolution.is_wgrad and convolution.dilates_image else convolution.oriented


def _aligning(pixels: int, size: int, gpu: Gpu) -> float:
    """Returns the time of the pass that pads pixels of `size` bytes to a multiple of 16, or 0 if they need none."""
    return cost.copying(pixels * (size + round_up(size, TMA_ALIGNMENT)) / 2, gpu) if size % TMA_ALIGNMENT else 0


def epilogue_cycles(spec: Product, kernel: Kernel, given: Convolution) -> float:
    """Returns the time that the epilogue adds: a pass of XLA's, or only its inputs' time if cuDNN can hold it."""
    convolution, sizes, graph, demands = _oriented(given), kernel.layout.sizes, kernel.graph, kernel.problem.demands
    inputs, outputs = versus_xla.epilogue_bytes(kernel)
    sums = math.prod(sizes[x] for x in graph.labels) * demands.halves * kernel.problem.math.item_size
    if versus_xla.is_bare(spec, kernel) or versus_xla.is_folded(spec, kernel, sums):
        return 0
    is_simple = {node.op for node in graph.nodes if node.args} <= _FUSED_OPERATIONS and demands.work <= _FUSED_WORK
    if is_simple and not (demands.reductions or convolution.is_wgrad or convolution.dilates_image):
        return cost.moving(inputs, kernel.gpu)
    if demands.column_sums and _has_simple_arrays(graph):  # The pass for a norm's sums only reads.
        outputs = 0
    return cost.copying((sums + inputs + outputs) / 2, kernel.gpu)


def _has_simple_arrays(graph: Graph) -> bool:
    """Returns whether the results other than reductions need only operations that cuDNN can hold."""
    indices = rounds.needed(graph, (x for output in graph.outputs if not output.reduction for x in output.nodes))
    return {graph.nodes[x].op for x in indices if graph.nodes[x].args} <= _FUSED_OPERATIONS
