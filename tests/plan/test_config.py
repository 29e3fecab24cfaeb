import dataclasses
import re

import numpy as np
import pytest
from support import random_config

from jax_cutlass import Config
from jax_cutlass.plan.arch import HOPPER_SHARED_BYTES
from jax_cutlass.plan.problem import Demands
from jax_cutlass.plan.resources import allocate


def test_names_parse_back_and_legal_configs_fit():
    rng = np.random.default_rng(0)
    for config in (random_config(rng) for _ in range(500)):
        assert Config.parse(config.name) == config
        assert allocate(config, Demands()).shared_bytes <= HOPPER_SHARED_BYTES


def test_a_config_is_frozen():
    with pytest.raises(dataclasses.FrozenInstanceError):
        Config().tile_m = 256


@pytest.mark.parametrize(
    "fields, message",
    [
        ({"schedule": "fast"}, "schedule='fast' is not allowed: use 'cooperative' or 'pingpong'"),
        ({"tile_m": 64}, "tile_m=64 is not allowed with schedule='cooperative': use 128 or 192 or 256"),
        ({"tile_n": 100}, "tile_n=100 is not allowed: use 32 or 64"),
        ({"tile_n": 128.0}, "tile_n=128.0 is not allowed"),
        ({"tile_m": 256, "tile_n": 256}, "accumulators, and the limit is 192: use tile_n=192"),
        ({"tile_m": 192, "tile_n": 224}, "the limit is 96: use tile_n=192"),
        ({"tile_n": 256, "stages": 5}, "227 KiB of shared memory: use 4 or fewer"),
        ({"stages": 1}, "stages=1 is not allowed: use an int from 2 to 16"),
        ({"cluster_m": 4}, "cluster_m=4 is not allowed: use 1 or 2"),
        ({"cluster_m": 2, "split_k": 5}, "cluster of 10 blocks, and the limit is 8"),
        ({"schedule": "pingpong", "split_k": 2}, "split_k=2 is not allowed with schedule='pingpong'"),
        ({"tile_n": 256, "split_k": 6, "stages": 2}, "split_k=6 sums in the shared memory of 4 stages"),
        ({"band": 0}, "band=0 is not allowed"),
    ],
)  # fmt: skip
def test_an_illegal_config_says_which_limit_it_breaks(fields, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        Config(**fields)


def test_numpy_integers_are_plain_ones():
    assert Config(tile_n=np.int64(64), band=np.uint8(2)) == Config.parse("hopper_cooperative_128x64_c1x1_m2")
