"""Plans the small form of each model of the zoo for an H100, and holds the share of its FLOPs that is on kernels."""

import jax
import jax.numpy as jnp
import pytest
from zoo.catalog import MODELS
from zoo.steps import FUSED_SIDES, Training

import jax_cutlass as jc

# The least percentage on kernels, with `fuse` inside and outside `grad`. Without a GPU, attention's products count too.
# A release of JAX can move a share by a point or two.
FLOORS = {
    "llama": (84, 84),
    "llama-scan": (84, 86),
    "narrow": (74, 74),
    "qwen3": (61, 61),
    "gemma2": (80, 80),
    "gpt2": (62, 67),
    "gpt2-cudnn": (60, 66),
    "vit": (68, 65),
    "resnet": (99, 99),
    "convnext": (68, 68),
    "unet": (99, 99),
    "keras-llama": (84, 84),
    "keras-gpt2": (79, 83),
    "keras-vit": (74, 71),
    "gm-gemma2": (77, 77),
    "gm-gemma3": (67, 67),
    "gm-gemma4-moe": (66, 70),
    "maxtext-llama": (90, 89),
    "maxtext-qwen3": (69, 63),
}
VISION = ("vit", "resnet", "convnext", "unet", "keras-vit")  # The others are language models, whose loss is fused.


def case(name):
    if MODELS[name].imported:
        return pytest.param(name, marks=pytest.mark.frameworks)
    return pytest.param(name, marks=[] if name == "llama-scan" else pytest.mark.thorough)


@pytest.mark.parametrize("name", [case(name) for name in MODELS])
def test_the_share_of_flops_on_kernels(name, sm90):
    training = Training(MODELS[name].build(MODELS[name].small))
    assert {x.dtype for x in jax.tree.leaves(training.arguments[0].params)} == {jnp.dtype("float32")}
    for side, floor in zip(FUSED_SIDES, FLOORS[name], strict=True):
        explanation = jc.explain(training.step(side), *training.arguments)
        assert 100 * explanation.fused_share >= floor, f"With fuse {side} grad:\n{explanation}"
        if name not in VISION:
            (note,) = explanation.notes
            assert ("was recognised" if side == "inside" else "with fuse inside grad") in note
        assert "bfloat16" in max(explanation.operations, key=lambda operation: operation.flops).description
