from jax_cutlass._cli import app

app(prog_name="jax-cutlass")
