"""Plans the small form of each model of the zoo for an H100, and holds the share of its FLOPs that is on kernels."""

import jax
import jax.numpy as jnp
import pytest
from zoo.catalog import DECODERS, MODELS
from zoo.steps import FUSED_SIDES, Training

import jax_cutlass as jc

# The least percentage on kernels, with `fuse` inside and outside `grad`. Without a GPU, attention's products count too.
# A release of JAX can move a share by a point or two.
FLOORS = {
    "llama": (95, 84),
    "llama-scan": (95, 86),
    "narrow": (93, 74),
    "qwen3": (92, 61),
    "gemma2": (84, 80),
    "gpt2": (88, 67),
    "gpt2-cudnn": (88, 66),
    "vit": (86, 65),
    "resnet": (99, 99),
    "convnext": (68, 68),
    "unet": (99, 99),
    "keras-llama": (95, 84),
    "keras-gpt2": (79, 83),
    "keras-vit": (86, 71),
    "gm-gemma2": (79, 77),
    "gm-gemma3": (75, 67),
    "gm-gemma4-moe": (74, 70),
    "maxtext-llama": (95, 89),
    "maxtext-qwen3": (87, 63),
}
VISION = ("vit", "resnet", "convnext", "unet", "keras-vit")  # The others are language models, whose loss is fused.
# The first three have none. Keras's GPT-2 masks its weights, and some of Gemma 4's heads are too wide.
UNFUSED_ATTENTION = ("resnet", "convnext", "unet", "keras-gpt2", "gm-gemma4-moe")


def case(name, catalog=MODELS):
    if catalog[name].imported:
        return pytest.param(name, marks=pytest.mark.frameworks)
    return pytest.param(name, marks=[] if name == "llama-scan" else pytest.mark.thorough)


@pytest.mark.parametrize("name", [case(name) for name in MODELS])
def test_the_share_of_flops_on_kernels(name, sm90):
    training = Training(MODELS[name].build(MODELS[name].small))
    assert {x.dtype for x in jax.tree.leaves(training.arguments[0].params)} == {jnp.dtype("float32")}
    for side, floor in zip(FUSED_SIDES, FLOORS[name], strict=True):
        explanation = jc.explain(training.step(side), *training.arguments)
        assert 100 * explanation.fused_share >= floor, f"With fuse {side} grad:\n{explanation}"
        outcome = "was recognised" if side == "inside" else "with fuse inside grad"
        if name not in VISION:
            (note,) = (note for note in explanation.notes if note.startswith("The loss"))
            assert outcome in note
        if name not in UNFUSED_ATTENTION:
            notes = [note for note in explanation.notes if note.startswith("The attention")]
            assert notes and all(outcome in note for note in notes), notes
        assert "bfloat16" in max(explanation.operations, key=lambda operation: operation.flops).description


@pytest.mark.parametrize("name", [case(name, DECODERS) for name in DECODERS])
def test_a_step_of_decoding_is_one_chain_with_five_launches_for_a_layer(name, sm90):
    size = DECODERS[name].small
    model = DECODERS[name].build(size)
    explanation = jc.explain(jc.fuse(model.generate), *jax.eval_shape(model.start))
    products = [each for each in explanation.operations if not each.description.startswith("attention")]
    assert explanation.fused_share == 1 and "argmax" in products[-1].epilogue
    assert all(f"in a chain of {5 * size.layers + 1} stages" in each.chain for each in products), explanation
