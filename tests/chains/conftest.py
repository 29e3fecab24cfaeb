import pytest

from jax_cutlass.chains.call import NAME
from jax_cutlass.runtime import ffi
from soak.chains import cramped


@pytest.fixture
def chains(on_kernels, monkeypatch, sm90):
    """Chains form at any size. The list gets the kinds of each one's launches, such as "product"."""
    found, launch = [], ffi.launch

    def watched(source, recipe, *args):
        if source.name == NAME:
            found.append([each.suffix.split("_")[2] for each in recipe.launches])
        return launch(source, recipe, *args)

    monkeypatch.setattr(ffi, "launch", watched)
    with cramped():
        yield found
