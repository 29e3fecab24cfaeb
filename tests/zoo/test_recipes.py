"""The recipes of docs/frameworks.md. Their fences say `py`, which keeps them from test_package.py.

MaxText's recipe starts its whole trainer, which needs far more packages than its models do. Only its loss is tested.
"""

import re
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from losses import head
from support import F32, assert_close

import jax_cutlass as jc

PAGE = (Path(__file__).parents[2] / "docs/frameworks.md").read_text()


@pytest.mark.frameworks
def test_keras_trains_evaluates_and_predicts_on_kernels(monkeypatch, emulated, tmp_path):
    monkeypatch.setenv("KERAS_BACKEND", "jax")
    import keras

    def run(code):
        keras.utils.set_random_seed(0)
        exec(code, names := {})
        keras.config.set_dtype_policy("float32")
        return names

    recipe = re.search(r"```py\n(import keras.*?)```", PAGE, re.DOTALL)[1]
    plain = run(recipe.replace("jc.fuse", ""))
    assert not emulated
    fused = run(recipe)
    before, after = fused["history"].history["loss"]
    assert emulated and after < before
    np.testing.assert_allclose([before, after], plain["history"].history["loss"], rtol=0.01)

    model, x = fused["model"], fused["x"]
    emulated.clear()
    assert model.evaluate(x, x, batch_size=512) < after and emulated
    emulated.clear()
    model.predict_step = fused["jc"].fuse(model.predict_step)
    predicted = model.predict(x, batch_size=512).astype(np.float32)
    assert emulated
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    np.testing.assert_allclose(predicted, loaded.predict(x, batch_size=512).astype(np.float32), atol=0.05)


@pytest.mark.frameworks
def test_one_line_lets_maxtexts_loss_fuse_with_the_same_gradients(emulated):
    import zoo.from_maxtext  # noqa: F401  (it imports MaxText without the packages of its trainer)
    from maxtext.utils.max_utils import cross_entropy_with_logits

    x, w, labels = head(np.random.default_rng(0), (2, 32), 64, 512)
    train = SimpleNamespace(max_utils=SimpleNamespace(cross_entropy_with_logits=cross_entropy_with_logits))

    def run():
        def loss(x, w):
            logits = (x @ w).astype(F32)
            return train.max_utils.cross_entropy_with_logits(logits, jax.nn.one_hot(labels, 512), z_loss=0.1)[0].sum()

        step = jax.value_and_grad(jc.fuse(loss, implementation="cutlass"), (0, 1))
        return jc.explain(step, x, w, arch="sm90").notes[0], jax.jit(step)(x, w)

    note, wanted = run()
    assert "was not fused" in note and "cross_entropy_with_logits: call its .fun" in note
    exec(re.search(r"```py\n(train.max_utils.*?)```", PAGE, re.DOTALL)[1], {"train": train})
    emulated.clear()
    note, results = run()
    assert "was recognised" in note and emulated
    assert_close(results, wanted, 1e-2)
