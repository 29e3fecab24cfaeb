"""The compressed cubin and recipe of a custom call."""

import concurrent.futures

import jax
import numpy as np
import pytest
from fake_device import Device
from support import lower_for_cuda, spec

import jax_cutlass as jc
from jax_cutlass.runtime.ffi import TARGET, compressed
from jax_cutlass.runtime.recipe import Launch, Recipe

rng = np.random.default_rng(0)
CUBINS = {"nothing": b"", "zeros": bytes(70_000), "noise": rng.bytes(20_000), "the prefix": b"zlib:\0"}


def attributes(cubin):
    """The recipe holds the cubin's checksum and its own, so the launcher accepts no other bytes."""
    return compressed(cubin), compressed(Recipe((Launch(blocks=1, threads=32, arguments=()),)).encode(cubin))


def launch(device, cubin, recipe):
    device.launcher.launch(1, "jax_cutlass_nothing", cubin, recipe, [])


@pytest.mark.parametrize("name", CUBINS)
def test_the_launcher_gets_the_same_bytes_back(name):
    device = Device()
    launch(device, *attributes(CUBINS[name]))
    assert len(device.log("skip")) == 1


@pytest.mark.parametrize("part", [0, 1], ids=["cubin", "recipe"])
def test_a_damaged_attribute_never_reaches_the_driver(part):
    device, both = Device(), list(attributes(CUBINS["noise"][:300]))
    whole = both[part]
    for at in range(0, len(whole) - 12, 7):
        for both[part] in (whole[:at], whole[: at + 5] + b"\xff+/" + whole[at + 8 :]):
            with pytest.raises(RuntimeError, match="is damaged"):
                launch(device, *both)
    assert not device.log("load")


def test_threads_unpack_at_once():
    device = Device()
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda size: launch(device, *attributes(CUBINS["noise"][:size])), range(10_000, 10_064)))
    assert len(device.log("skip")) == 64


@pytest.mark.thorough
def test_a_thousand_calls_take_under_twenty_megabytes(sm90):
    def layers(x):
        for _ in range(10):
            x = jax.nn.gelu(x @ x)
        return x

    text = lower_for_cuda(jc.fuse(layers), spec(4096, 4096)).as_text(dialect="hlo")
    assert text.count(f'"{TARGET}"') == 10 and 100 * len(text) < 20e6
