"""Plans kernels with pure functions of frozen values, which need no GPU and no tracing.

The protocols of the families and the variants are written in the terms that are imported here.
"""

# ruff: noqa: F401

from jax_cutlass.plan.arch import Architecture, Gpu
from jax_cutlass.plan.config import Config
from jax_cutlass.plan.geometry import Geometry
from jax_cutlass.plan.layout import Layout, Placement
from jax_cutlass.plan.maths import Math, ceil_div
from jax_cutlass.plan.operand import Labels
from jax_cutlass.plan.problem import Demands, Needs, Problem
from jax_cutlass.plan.resources import Resources
from jax_cutlass.plan.split_k import Split
