"""The kernel cache: what hits, what misses, and what it survives."""

import errno
import os
import shutil
import warnings
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
from support import output_of, run_python, start_python

from jax_cutlass.runtime import compiler, toolchain
from jax_cutlass.runtime.cache import Cache
from jax_cutlass.runtime.compiler import Source

TEXT = '#include "outer.cuh"\nextern "C" __global__ void fill(int* to) { *to = kValue; }'
BUILD = f"""if True:
    import hashlib, os, pathlib, signal, sys
    from jax_cutlass.runtime import compiler
    if "die" in sys.argv:
        pathlib.Path.replace = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
    source = compiler.Source("fill", {TEXT!r}, ("-arch=sm_90",), pathlib.Path(sys.argv[1]))
    print(hashlib.sha256(compiler.build(source).cubin).hexdigest())
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_CUTLASS_CACHE_DIR", str(tmp_path / "my caché"))
    return tmp_path / "my caché"


@pytest.fixture
def source(tmp_path, folder):
    headers = tmp_path / "en tête"
    (headers / "deep").mkdir(parents=True)
    (headers / "outer.cuh").write_text("#include <deep/middle.cuh>\n")
    (headers / "deep/middle.cuh").write_text('#include "inner.cuh"\n')
    (headers / "deep/inner.cuh").write_text("constexpr int kValue = 1;\n")
    return Source("fill", TEXT, ("-arch=sm_90",), headers)


def compiles(source):
    """Whether a new process would have to compile it."""
    compiler._build.cache_clear()
    compiler._hash_headers.cache_clear()
    with mock.patch.object(compiler, "compile_source", wraps=compiler.compile_source) as spy:
        assert compiler.build(source).cubin.startswith(b"\x7fELF")
    return spy.called


def test_new_times_and_moved_folders_hit(source, folder, tmp_path, monkeypatch):
    assert compiles(source)
    os.utime(source.folder / "deep/inner.cuh", (0, 0))
    assert not compiles(source)
    monkeypatch.setenv("JAX_CUTLASS_CACHE_DIR", str(shutil.move(folder, tmp_path / "moved cache")))
    assert not compiles(replace(source, folder=shutil.move(source.folder, tmp_path / "moved headers")))


def test_a_changed_header_flag_text_or_compiler_misses(source, monkeypatch):
    assert compiles(source)
    inner = source.folder / "deep/inner.cuh"
    before = inner.stat()
    inner.write_text("constexpr int kValue = 2;\n")
    os.utime(inner, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert compiles(source)
    assert compiles(replace(source, flags=("-arch=sm_80",)))
    assert compiles(replace(source, text=TEXT + "\n"))
    assert not compiles(source)
    monkeypatch.setattr(toolchain, "identify", lambda library: "another build")
    assert compiles(source)


def test_cutlasss_own_headers_count(source, tmp_path, monkeypatch):
    (tmp_path / "cutlass").mkdir()
    monkeypatch.setattr(toolchain, "cutlass_headers", lambda: tmp_path / "cutlass")
    for version in "12":
        (tmp_path / "cutlass/version.h").write_text(f"// {version}\n")
        assert compiles(replace(source, text="#include <version.h>\n" + TEXT))


@pytest.mark.parametrize("damage", [lambda x: x[: len(x) // 2], lambda x: b"", lambda x: x[:-1] + b"!"])
def test_a_damaged_entry_is_rebuilt(damage, source, folder):
    assert compiles(source)
    (entry,) = folder.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert compiles(source)
    assert not compiles(source)


@pytest.mark.thorough
def test_eight_processes_leave_one_valid_entry(source, folder):
    processes = [start_python(BUILD, source.folder, JAX_PLATFORMS="cpu") for _ in range(8)]
    assert len(set(map(output_of, processes))) == 1
    assert len(list(folder.iterdir())) == 1
    assert not compiles(source)


@pytest.mark.thorough
def test_a_killed_process_leaves_nothing_in_the_way(source, folder):
    killed = start_python(BUILD, source.folder, "die")
    killed.communicate()
    assert killed.returncode == -9
    (partial,) = folder.iterdir()
    os.utime(partial, (0, 0))
    assert compiles(source)
    assert not compiles(source)
    assert not partial.exists()


@pytest.mark.parametrize("code", [errno.EROFS, errno.ENOSPC, None])
def test_where_nothing_can_be_stored_there_is_one_warning(code, source, folder, monkeypatch):
    if code:
        monkeypatch.setattr(Path, "write_bytes", mock.Mock(side_effect=OSError(code, os.strerror(code))))
    else:
        folder.write_text("a file in the folder's place")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert compiles(source)
        assert compiles(source)
    assert ["JAX_CUTLASS_CACHE_DIR" in str(warning.message) for warning in caught] == [True]


def test_the_least_recently_used_entries_go_and_other_files_stay(tmp_path):
    cache = Cache(tmp_path, capacity=3500)
    (tmp_path / "notes.txt").write_bytes(bytes(10000))
    for time, key in enumerate("abc"):
        cache.put(key, bytes(1000))
        os.utime(tmp_path / f"{key}.kernel", (time, time))
    assert cache.get("a")
    cache.put("d", bytes(1000))
    assert sorted(path.stem for path in tmp_path.iterdir()) == ["a", "c", "d", "notes"]


@pytest.mark.thorough
def test_a_hit_does_not_load_the_compiler(source):
    assert compiles(source)
    if "site-packages" not in str(toolchain.load_nvrtc()[1]):
        pytest.skip("needs NVRTC from its wheel")
    assert run_python(BUILD + "    print('cuda.bindings.nvrtc' in sys.modules)", source.folder).endswith("False\n")
