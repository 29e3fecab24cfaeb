"""A model whose layers run under `scan`, with float32 weights, and the ways to train it."""

import jax
import jax.numpy as jnp
from jax import lax


def shapes(layers, rows, width):
    """Returns the shapes of the weights, and that of the input."""
    matrices = dict.fromkeys(("gate", "up", "down"), (layers, width, width))
    return matrices | {"scale": (layers, width)}, (rows, width)


def block(x, weights):
    """Applies an RMSNorm and a gated MLP in the input's dtype, and adds the result to the input."""
    wide = x.astype(jnp.float32)
    h = (wide * (lax.rsqrt(jnp.square(wide).mean(-1, keepdims=True) + 1e-6) * weights["scale"])).astype(x.dtype)
    gate, up, down = (weights[name].astype(x.dtype) for name in ("gate", "up", "down"))
    return x + (jax.nn.silu(h @ gate) * (h @ up)) @ down


def scanned(weights, x, block=block, **options):
    return lax.scan(lambda x, layer: (block(x, layer), None), x, weights, **options)[0]


def loss_of(model):
    return lambda weights, x: jnp.square(model(weights, x).astype(jnp.float32)).mean()


def updated(gradient):
    """Returns a step that scales each gradient, and so reads it as an optimizer does."""
    return lambda weights, x: jax.tree.map(lambda each: each * -0.5, gradient(weights, x))


def step(side, fuse, model=scanned):
    """Returns the training step with `fuse` on that side of `grad`."""
    loss = loss_of(model)
    return updated(jax.grad(fuse(loss))) if side == "inside" else fuse(updated(jax.grad(loss)))
