import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from support import BF16, F32, normal, relative_error, spec

import jax_cutlass as jc
from jax_cutlass.api.reports.comparison import Comparison, Measurement
from jax_cutlass.tuning import profiles, timing
from jax_cutlass.tuning.loop import Loop

rng = np.random.default_rng(0)
X, W = normal(rng, 64, 64), normal(rng, 64, 64, scale=1 / 8)


def layer(x, w):
    return jax.nn.gelu(x @ w + w[0])


def on_kernel(fn):
    return jc.fuse(fn, implementation="cutlass")


@pytest.fixture
def quick(monkeypatch):
    """Each side is called twice more, and takes a second."""
    monkeypatch.setattr(timing, "medians", lambda runs, rounds: {name: run(2) and 1.0 for name, run in runs.items()})
    monkeypatch.setattr(profiles, "kernel_seconds", lambda run, repeats: {})


@pytest.mark.thorough
def test_it_measures_the_difference_from_plain_jax_and_leaves_the_caches_right(emulated):
    fused = jax.jit(on_kernel(layer))
    comparison = jc.compare(fused, X, w=W)
    assert len(emulated) >= 1 and not comparison.wrapped and comparison.speedup > 0
    wanted = relative_error(fused(X, w=W), jax.jit(layer)(X, W))
    assert wanted > 0 and comparison.differences == {"result": pytest.approx(wanted, rel=1e-3)}
    assert comparison.xla.memory >= 3 * X.nbytes and "no work on a GPU" in str(comparison)


def test_a_plain_function_is_compared_with_its_fused_form(emulated, quick, monkeypatch):
    monkeypatch.setenv("JAX_CUTLASS_BATCH_INVARIANT", "1")  # Then "auto" gives even so small a product a kernel.
    comparison = jc.compare(layer, X, W)
    assert comparison.wrapped and emulated and 0 < comparison.difference < 0.01


@pytest.mark.thorough
def test_the_plain_side_has_no_kernels_of_operations_or_layers(emulated, quick, monkeypatch):
    counts, compile = [], Loop.compile
    monkeypatch.setattr(Loop, "compile", lambda *args: (compile(*args), counts.append(len(emulated)))[0])
    linear = jc.nnx.Linear(64, 64, dtype=BF16, implementation="cutlass", rngs=nnx.Rngs(0))
    comparison = jc.compare(lambda linear, x: jc.gemm(linear(x), x, implementation="cutlass"), linear, X)
    assert counts[0] == 0 < counts[1] and not comparison.wrapped and [*comparison.differences] == ["result"]


@pytest.mark.thorough
def test_a_step_that_donates_and_has_fuse_inside(emulated, quick):
    def step(state, x):
        gradient = jax.grad(on_kernel(lambda w: layer(x, w).astype(F32).mean()))(state["w"])
        return {"w": state["w"] - gradient, "count": state["count"] + 1, "key": jax.random.split(state["key"])[0]}

    state = {"w": jnp.asarray(W), "count": jnp.asarray(0), "key": jax.random.key(0)}
    donating, keeping = (jc.compare(jax.jit(step, donate_argnums=donated), state, X) for donated in (0, ()))
    assert emulated and not any(x.is_deleted() for x in state.values()) and (state["w"] == W).all()
    assert donating.differences == keeping.differences and 0 < donating.difference < 0.01
    assert donating.xla.memory < keeping.xla.memory


class Tied(nnx.Module):
    def __init__(self):
        self.first = self.second = nnx.Linear(64, 64, dtype=BF16, rngs=nnx.Rngs(0))
        self.frozen = nnx.Variable(jnp.ones(64))

    def __call__(self, x):
        assert self.first is self.second
        return self.second(nnx.gelu(self.first(x))) * self.frozen


@pytest.mark.thorough
def test_nnx_state_is_compared_and_left_as_it_was(emulated, quick):
    @nnx.jit(donate_argnums=(0, 1))
    def step(model, optimizer, x):
        optimizer.update(model, nnx.grad(on_kernel(lambda model: jnp.square(model(x)).mean()))(model))

    model = Tied()
    optimizer, before = nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param), np.array(model.first.kernel[...])
    comparison = jc.compare(step, model, optimizer, X)
    assert emulated and optimizer.step[...] == 0 and (model.first.kernel[...] == before).all()
    assert 0 < comparison.differences["args[0]['first']['kernel'].value"] < 0.01


@pytest.mark.thorough
def test_the_updates_of_a_fused_nnx_step_are_kept_under_the_jit_of_compare(quick):
    def step(model):
        model.first.bias[...] += 1

    assert jc.compare(jc.fuse(step), Tied()).differences == {"args[0]['first']['bias'].value": 0}


class Counter(nnx.Module):
    def __init__(self):
        self.count = nnx.Variable(jnp.zeros(()))

    @nnx.jit
    def __call__(self, x):
        self.count[...] += 1
        return x @ x


HOLDERS = {
    "module": lambda model: model,
    "partial": lambda model: functools.partial(Counter.__call__, model),
    "method": lambda model: model.__call__,
    "fused module": jc.fuse,
    "fused partial": lambda model: jc.fuse(functools.partial(Counter.__call__, model)),
}


@pytest.mark.parametrize("name", HOLDERS)
def test_the_objects_that_a_function_holds_are_left_as_they_were(name, quick):
    fn = HOLDERS[name](model := Counter())
    assert len(jc.compare(fn, X).differences) == 2 and jc.explain(fn, X, arch="sm90").flops == 2 * 64**3
    assert model.count[...] == 0


def test_a_ref_that_the_function_closes_over_is_refused(quick):
    ref = jax.new_ref(jnp.ones(64, BF16))
    for write in (lambda x: jax.ref.set(ref, ..., x[0]), jax.jit(lambda x: jax.ref.addupdate(ref, ..., x[0]))):
        with pytest.raises(TypeError, match=r"closes over a jax\.Ref"):
            jc.compare(lambda x, write=write: write(x) or x @ x, X)
    assert (ref[...] == 1).all()


def test_results_that_are_offloaded_or_have_no_values(quick):
    host = jnp.asarray(X).sharding.with_memory_kind("pinned_host")
    assert jc.compare(jax.jit(lambda x: jax.device_put(x @ x, host), out_shardings=host), X).difference < 0.01
    gradient = jax.grad(lambda pair: layer(pair[0], W).astype(F32).sum(), allow_int=True)
    assert [*jc.compare(gradient, (X, np.arange(3))).differences] == ["result[0]"]


def test_under_debugging_options(quick):
    with jax.disable_jit(), jax.transfer_guard("disallow"):
        assert jc.compare(layer, X, W).difference < 0.01


def test_results_that_are_sharded_otherwise_than_the_donated_arguments(quick):
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], "x")
    rows, columns = (jax.NamedSharding(mesh, jax.P(*each)) for each in (("x",), (None, "x")))
    step = jax.jit(lambda x, w: jax.lax.with_sharding_constraint(x @ w, columns), donate_argnums=0)
    assert jc.compare(step, jax.device_put(X, rows), W).difference < 0.01


def test_a_donated_key_survives_under_a_mesh(quick):
    with jax.set_mesh(jax.make_mesh((2,), ("x",), devices=jax.devices("cpu")[:2])):
        key = jax.random.key(0)
        assert jc.compare(jax.jit(lambda key: jax.random.split(key)[0], donate_argnums=0), key).difference == 0
    assert not key.is_deleted()


def test_the_report():
    fused = Measurement(seconds=2e-3, memory=2**20, kernels={"jax_cutlass_gemv": 1.5e-3, "loop_add_fusion": 0.5e-3})
    xla = Measurement(seconds=3e-3, memory=2**21, kernels={"nvjet_tst": 2e-3, "loop_add_fusion": 1e-3})
    text = str(Comparison(device="H100", fused=fused, xla=xla, differences={"a": 1e-3, "b": 4e-3}, wrapped=True))
    rows = [line.split()[-3:] for line in text.splitlines()]
    assert "fuse(fn) runs at 1.50×" in text and "4.0e-03 in b" in text and "attention" not in text
    assert ["MiB", "2.000", "1.000"] in rows and ["products", "2.000", "0.000"] in rows


def test_bad_arguments():
    with pytest.raises(TypeError, match="fn=3 is not callable"):
        jc.compare(3)
    with pytest.raises(TypeError, match=r"kwargs\['w'\] is a ShapeDtypeStruct"):
        jc.compare(layer, X, w=spec(64, 64))
    with pytest.raises(TypeError, match=r"args\[0\] is a traced array"):
        jax.jit(lambda x: jc.compare(layer, x, W))(X)
    with pytest.raises(ValueError, match="returns and updates no array"):
        jc.compare(lambda x: None, X)


@pytest.mark.gpu
def test_on_a_gpu_each_side_runs_its_own_kernels():
    x, w = normal(rng, 4096, 2048), normal(rng, 2048, 2048, scale=1 / 45)
    comparison = jc.compare(jax.jit(on_kernel(layer), donate_argnums=0), x, w)
    fused, xla = comparison.fused, comparison.xla
    assert fused.kinds["products"] == xla.kinds["cutlass"] == 0, comparison
    assert 2e-5 < fused.kinds["cutlass"] < 2 * fused.seconds and 2e-5 < xla.kinds["products"] < 2 * xla.seconds
    assert 0 < comparison.difference < 0.01
