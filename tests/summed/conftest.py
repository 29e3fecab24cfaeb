import pytest

from jax_cutlass.fusion import sums


@pytest.fixture
def always_merged(monkeypatch):
    """Sums of products share a kernel, however small they are."""
    monkeypatch.setattr(sums, "_gains", lambda merged, apart: True)
