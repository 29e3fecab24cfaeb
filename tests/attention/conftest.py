import pytest

from jax_cutlass.runtime import ffi


@pytest.fixture
def passes(on_kernels, monkeypatch):
    """Runs a test on the emulator and on the GPU. The list gets "forward", "backward" or "decoding" for each call."""
    found, launch = [], ffi.launch

    def watched(source, *args, **options):
        if source.name.startswith("jax_cutlass_attention_"):
            found.append(source.name.split("_")[3])
        return launch(source, *args, **options)

    monkeypatch.setattr(ffi, "launch", watched)
    return found
