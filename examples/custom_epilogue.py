"""An epilogue written in plain JAX, fused into the product and differentiated with no rule of its own."""

import jax
import jax.numpy as jnp

import jax_cutlass as jc

keys = jax.random.split(jax.random.key(0), 3)
x = jax.random.normal(keys[0], (1024, 512), jnp.bfloat16)
target = jax.random.normal(keys[1], (1024, 2048), jnp.bfloat16)
params = {
    "w": jax.random.normal(keys[2], (512, 2048), jnp.bfloat16) / 512**0.5,
    "slope": jnp.full(2048, 1.5),  # a value for each column
    "cap": jnp.float32(3.0),
}


def head(acc: jax.Array, params: dict[str, jax.Array]) -> tuple[jax.Array, jax.Array]:
    """A learned swish under a soft cap, and each row's squared error."""
    y = params["cap"] * jnp.tanh(acc * jax.nn.sigmoid(params["slope"] * acc) / params["cap"])
    return y, jnp.square(y - target).sum(axis=1)


def loss(params: dict[str, jax.Array]) -> jax.Array:
    _, errors = jc.gemm(x, params["w"], epilogue=lambda acc: head(acc, params))
    return errors.mean()


def plain_loss(params: dict[str, jax.Array]) -> jax.Array:
    return head(jnp.matmul(x, params["w"], preferred_element_type=jnp.float32), params)[1].mean()


ours, plain = (jax.jit(jax.grad(function))(params) for function in (loss, plain_loss))
for name in params:
    found, wanted = (gradients[name].astype(jnp.float32).ravel() for gradients in (ours, plain))
    difference = jnp.linalg.norm(found - wanted) / jnp.linalg.norm(wanted)
    print(f"The gradient of {name} differs from JAX's by {difference:.1e}.")
    assert difference < 1e-2

print("\nThe loss alone never writes the product:", jc.explain(loss, params, arch="sm90"), sep="\n")
print("\nWith its gradients:", jc.explain(jax.value_and_grad(loss), params, arch="sm90"), sep="\n")
