"""Reads and writes the tuning file, whose format docs/tuning.md gives."""

import contextlib
import functools
import json
import math
import os
import shutil
import uuid
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any, Literal, NamedTuple

from jax_cutlass.runtime import environment

VERSION = 1
FUSION = 3  # This goes up when `fuse` gives the products of an unchanged program other epilogues.
_LOCK_TIMEOUT_S = 60
_NUMBER = (int, float, type(None))
# The types of each field, and the same in words.
_FIELDS: dict[str, tuple[tuple[type, ...], str]] = {
    "gpu": ((str,), "a GPU's model"),
    "problem": ((str,), "a problem's key"),
    "config": ((str, type(None)), "a config's name"),
    "microseconds": (_NUMBER, "a number"),
    "xla_microseconds": (_NUMBER, "a number"),
    **dict.fromkeys(("partial", "failed", "collective"), ((bool, type(None)), "true or false")),
}

_adopted: list[Path] = []  # The files that this process has tuned into, the latest first.


class TuningFileError(ValueError):
    """Raised when a tuning file cannot be read or written. The file is left as it was."""


@dataclass(frozen=True)
class Entry:
    """The outcome of tuning one problem on one model of GPU."""

    gpu: str
    problem: str
    path: Literal["cutlass", "xla"]  # What "auto" runs.
    config: str | None = None  # The fastest kernel that was right.
    microseconds: float | None = None  # The time of that kernel.
    xla_microseconds: float | None = None
    partial: bool = False  # Whether the search was cut short.
    failed: bool = False  # Whether no kernel was right.
    collective: bool = False  # Whether the collective family was searched too.
    fusion: int | None = None  # The value of FUSION when it was tuned.

    @property
    def rank(self) -> tuple[bool, float]:
        """The key that orders two entries for one problem, which a merge can leave. The lower one is used."""
        return self.partial, (self.xla_microseconds if self.path == "xla" else self.microseconds) or math.inf


class Tuned(NamedTuple):
    """An entry, and the file that it was found in."""

    file: Path
    entry: Entry


def in_use() -> list[Path]:
    """Returns the tuning files that are read. The first that has an entry for a problem counts."""
    return list(dict.fromkeys([*_adopted, environment.tuning_file()]))


def adopt(path: Path) -> None:
    """Makes this process use the file from now on."""
    if path != in_use()[0]:
        _adopted[:] = dict.fromkeys([path, *_adopted])


def find(gpu: str, problem: str) -> Iterator[tuple[Path, Entry]]:
    """Yields each file in use that has an entry for this GPU and problem, with that entry."""
    for path in in_use():
        if entry := read(path).get((gpu, problem)):
            yield path, entry
        elif gpu and path == environment.named_tuning_file() and not os.path.exists(path):
            warnings.warn(f"JAX_CUTLASS_TUNING_FILE={str(path)!r} does not exist, so nothing is tuned", stacklevel=1)


def warn_skipped(file: Path, problem: str, why: str) -> None:
    """Warns that the file's entry for a problem no longer applies, and must be tuned again."""
    message = f'The entry for "{problem}" in the tuning file {file} is skipped: {why}. Tune it again.'
    warnings.warn(message, stacklevel=1)


def read(path: Path) -> Mapping[tuple[str, str], Entry]:
    """Returns the file's entries by GPU and problem. A file that does not exist has none."""
    try:
        status = path.stat()
    except OSError:  # A folder that cannot be entered must not stop those who never tune.
        return {}
    return _read(path, (status.st_ino, status.st_mtime_ns, status.st_size))


@functools.lru_cache(maxsize=16)
def _read(path: Path, identity: tuple[int, ...]) -> Mapping[tuple[str, str], Entry]:
    names = [field.name for field in fields(Entry)]
    entries = [Entry(**{x: each[x] for x in names if each.get(x) is not None}) for each in _load(path)["entries"]]
    return {(each.gpu, each.problem): each for each in sorted(entries, key=lambda each: each.rank, reverse=True)}


def store(path: Path, entries: Sequence[Entry]) -> None:
    """Writes the entries in place of those for the same GPU and problem, and keeps all else that the file holds."""
    import filelock  # It is slow to import.

    path = path.resolve()  # This keeps a link a link.
    if path.exists():
        _load(path)  # It raises before a lock file appears beside something that is no tuning file.
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(path.with_name(f".{path.name}.lock"), timeout=_LOCK_TIMEOUT_S):
            document: dict[str, Any] = _load(path) if path.exists() else {"version": VERSION, "entries": []}
            replaced = {(entry.gpu, entry.problem) for entry in entries}
            kept = [each for each in document["entries"] if (each["gpu"], each["problem"]) not in replaced]
            new = [{name: x for name, x in asdict(entry).items() if x not in (None, False)} for entry in entries]
            with partial.open("w", encoding="utf-8") as file:
                file.write(_text(document | {"entries": kept + new}))
                file.flush()
                os.fsync(file.fileno())
            if path.exists():
                shutil.copymode(path, partial)
            partial.replace(path)
    except OSError as error:
        raise TuningFileError(f"The tuning file {path} cannot be written: {error}. Name another.") from error
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def _text(document: Mapping[str, Any]) -> str:
    """Returns the file's text, sorted and with a line for each entry, so that version control can merge it."""
    head = "".join(f"  {json.dumps(name)}: {json.dumps(x)},\n" for name, x in document.items() if name != "entries")
    entries = sorted(document["entries"], key=lambda each: (each["gpu"], each["problem"]))
    lines = ",\n".join(f"    {json.dumps(entry)}" for entry in entries)
    return f'{{\n{head}  "entries": [\n{lines}\n  ]\n}}\n'


def _load(path: Path) -> dict[str, Any]:
    try:
        content = path.read_bytes()
        if b"\n<<<<<<< " in b"\n" + content:
            raise ValueError("it holds the markers of a merge conflict")
        document = json.loads(content) if content.strip() else {"version": VERSION, "entries": []}
        _check(document)
    except (OSError, ValueError, RecursionError) as error:
        cause = f"it is not JSON ({error})" if isinstance(error, json.JSONDecodeError | UnicodeError) else error
        raise TuningFileError(
            f"The tuning file {path} cannot be read: {cause}. It is left as it is. "
            "Mend it, move it away, or name another, as JAX_CUTLASS_TUNING_FILE does."
        ) from error
    return document


def _check(document: Any) -> None:
    version = document.get("version") if isinstance(document, dict) else None
    if type(version) is not int or version < 1:
        raise ValueError(f'it must be an object with "version": {VERSION} and "entries"')
    if version > VERSION:
        raise ValueError(f"it has version {version}, which needs a later jax-cutlass, and this one reads {VERSION}")
    if not isinstance(document.get("entries"), list):
        raise ValueError('"entries" must be a list')
    for number, entry in enumerate(document["entries"], 1):
        if not isinstance(entry, dict):
            raise ValueError(f"entry {number} is {json.dumps(entry)}, and must be an object")
        for name, (types, words) in _FIELDS.items():
            if type(entry.get(name)) not in types:
                raise ValueError(f'entry {number} has "{name}": {json.dumps(entry.get(name))}, which must be {words}')
        if entry.get("path") not in ("cutlass", "xla"):
            raise ValueError(f'entry {number} has "path": {json.dumps(entry.get("path"))}: use "cutlass" or "xla"')
        if entry["path"] == "cutlass" and entry.get("config") is None:
            raise ValueError(f'entry {number} has "path": "cutlass" and no "config"')
