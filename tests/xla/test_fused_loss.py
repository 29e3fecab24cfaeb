"""Compiles cross-entropies that are written in plain JAX, with `fuse` inside `grad`, for one GPU and for several.

Only the library's kernels may then write an array of the logits' size, and memory and communication stay low.
"""

import re
from collections import Counter

import deviceless
import jax
import jax.numpy as jnp
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from support import F32, spec
from xla.test_loss import exchanged, passes

import jax_cutlass as jc
from jax_cutlass.fusion.patterns.loss import replacement

pytestmark = pytest.mark.usefixtures("sm90")
TOKENS, WIDTH, VOCABULARY = 8192, 256, 32768
SHAPES = spec(8, 1024, WIDTH), spec(VOCABULARY, WIDTH), spec(8, 1024, dtype=jnp.int32)


def loss(x, table, labels):
    logits, labels = (x @ table.T).astype(F32)[:, :-1], labels[:, 1:]
    losses = -jnp.take_along_axis(jax.nn.log_softmax(logits), labels[..., None], -1)[..., 0]
    return losses.mean(where=labels >= 0), (logits.argmax(-1) == labels).mean()


def step(function):
    return jax.value_and_grad(function, (0, 1), has_aux=True)


@pytest.mark.thorough
def test_only_kernels_touch_the_logits():
    program = deviceless.compiled(step(jc.fuse(loss)), *SHAPES)
    assert not passes(program, TOKENS * VOCABULARY // 2)
    assert not deviceless.copies(program, VOCABULARY * WIDTH)  # The table is read as it lies.
    assert deviceless.temporary_bytes(program) < 1.15 * 2 * TOKENS * VOCABULARY


def test_the_gather_that_is_kept_for_checkify_costs_nothing(monkeypatch):
    def opcodes():
        program = deviceless.compiled(jc.fuse(lambda *args: loss(*args)[0]), *SHAPES)
        assert deviceless.instructions(program, "conditional")  # The loss was replaced.
        return Counter(re.findall(r" ([a-z-]+)\(", program.as_text()))  # This counts inside fusions too.

    kept = opcodes()
    monkeypatch.setattr(replacement, "after_gather", lambda labels, *_: labels)
    assert kept == opcodes()


def test_smoothed_labels_write_nothing_else_of_the_weights_size():
    def smoothed(x, w, labels):
        targets = 0.9 * jax.nn.one_hot(labels, VOCABULARY) + 0.1 / VOCABULARY
        return -(targets * jax.nn.log_softmax((x @ w).astype(F32))).sum(-1).mean()

    shapes = spec(2048, 2048), spec(2048, VOCABULARY), spec(2048, dtype=jnp.int32)
    program = deviceless.compiled(jax.grad(jc.fuse(smoothed), 1), *shapes)
    assert deviceless.instructions(program, "conditional")  # The loss was replaced.
    assert deviceless.temporary_bytes(program) < 1.2 * 2 * 2048 * VOCABULARY


@pytest.mark.thorough
@pytest.mark.parametrize(("tokens", "words"), [("gpus", None), (None, "gpus")], ids=["tokens", "vocabulary"])
def test_shards_exchange_little_more_than_in_plain_jax(tokens, words):
    mesh = deviceless.mesh(gpus=2)
    placed = [NamedSharding(mesh, each) for each in (P(tokens), P(words), P(tokens))]
    args = [each.update(sharding=where) for each, where in zip(SHAPES, placed)]
    with jax.set_mesh(mesh):
        ours, theirs = (
            deviceless.compiled(step(each), *args, out_shardings=(P(), tuple(placed[:2])))
            for each in (jc.fuse(loss), loss)
        )
    assert not passes(ours, TOKENS * VOCABULARY // 4)
    assert deviceless.collectives(ours).keys() <= deviceless.collectives(theirs).keys()
    assert exchanged(ours) <= exchanged(theirs) + 4 * TOKENS  # The repair has reductions of its own.


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["narrow", "gemma2", "gpt2"])
def test_a_model_of_the_zoo_has_no_pass_over_its_logits(name):
    pytest.importorskip("flax")
    pytest.importorskip("optax")
    from zoo.catalog import MODELS
    from zoo.steps import Training

    size = MODELS[name].full._replace(layers=1)
    training = Training(MODELS[name].build(size))
    program = deviceless.compiled(training.step("inside"), *training.arguments, donate_argnums=0)
    assert not passes(program, size.batch * size.length * size.vocabulary)
