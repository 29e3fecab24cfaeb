import pytest

from soak.any_gain import any_triangle


@pytest.fixture
def at_any_size(sm90):
    """Symmetric products compute one triangle, however small they are."""
    with any_triangle():
        yield
