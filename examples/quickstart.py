"""A product and its gradients, checked against JAX, and the kernels behind them."""

import jax
import jax.numpy as jnp

import jax_cutlass as jc

device = jax.devices()[0]
on_hopper = getattr(device, "compute_capability", None) == "9.0"
implementation = "cutlass" if on_hopper else "auto"
if on_hopper:
    print(f"Running kernels on {device.device_kind}.")
else:
    where = "the CPU" if device.platform == "cpu" else device.device_kind
    print(f"No Hopper GPU here: XLA computes on {where}, and the kernels are compiled but not run.")

x = jax.random.normal(jax.random.key(0), (2048, 768), jnp.bfloat16)
w = jax.random.normal(jax.random.key(1), (768, 3072), jnp.bfloat16) / 768**0.5


def loss(x: jax.Array, w: jax.Array) -> jax.Array:
    return jnp.square(jc.gemm(x, w, implementation=implementation)).sum(dtype=jnp.float32)  # type: ignore[arg-type]


def plain_loss(x: jax.Array, w: jax.Array) -> jax.Array:
    return jnp.square(x @ w).sum(dtype=jnp.float32)


gradients = jax.jit(jax.grad(loss, argnums=(0, 1)))
for name, ours, plain in zip("xw", gradients(x, w), jax.jit(jax.grad(plain_loss, argnums=(0, 1)))(x, w)):
    difference = jnp.linalg.norm((ours - plain).astype(jnp.float32)) / jnp.linalg.norm(plain.astype(jnp.float32))
    print(f"The gradient of {name} differs from JAX's by {difference:.1e}.")
    assert difference < 1e-2

print(jc.explain(gradients, x, w, arch="sm90", compile=True))
