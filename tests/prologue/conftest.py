import pytest

from soak.any_gain import any_prologue


@pytest.fixture
def at_any_size(sm90):
    """Pointwise convolutions compute their image, however small it is."""
    with any_prologue():
        yield
