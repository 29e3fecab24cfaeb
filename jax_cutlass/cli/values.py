"""Parses the values of options and of CSV cells as people type them.

A reader takes lower-case text and `points`, the characters that may be a decimal point. The message of its ValueError
is the rest of a sentence, in front of which `read` puts the value's name.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from decimal import Decimal
from typing import Any

from jax_cutlass.plan.limits import MAX_EXTENT
from jax_cutlass.plan.maths import DTYPES
from jax_cutlass.plan.quantization import BITS

MAX_PROBLEMS = 10_000
_SHORT_DTYPES = {
    "bfloat16": ("bf16",),
    "float16": ("f16", "fp16", "half"),
    "float32": ("f32", "fp32"),
    "float64": ("f64", "fp64", "double"),
    "complex64": ("c64",),
    "complex128": ("c128",),
    "int8": ("s8", "i8"),
    "uint8": ("u8",),
    "float8_e4m3fn": ("e4m3", "fp8", "f8"),
    "float8_e5m2": ("e5m2",),
    "int4": ("s4", "i4"),
    "uint4": ("u4",),
    "float4_e2m1fn": ("e2m1", "fp4", "f4"),
}


def _readings(text: str, points: str) -> set[Decimal]:
    """Returns every number that the text can mean.

    Each character of `points` is tried as the decimal point, with the other marks as separators of thousands.
    """
    found = set()
    for point in points:
        marks = "".join(sorted({*".,' _"} - {point}))
        whole = rf"\d+|[1-9]\d{{0,2}}(?P<mark>[{marks}])\d{{3}}(?:(?P=mark)\d{{3}})*"
        if re.fullmatch(rf"[+-]?(?=[{point}]?\d)(?:{whole})?(?:[{point}]\d*)?(?:e[+-]?\d{{1,3}})?", text):
            found.add(Decimal(re.sub(f"[{marks}]", "", text).replace(point, ".")))
    return found


def _only(readings: set[Decimal], allowed: str) -> Decimal:
    """Returns the single reading, or raises a ValueError. `allowed` describes valid input for the message."""
    if len(readings) > 1:
        meanings = " or ".join(f"{each.normalize():f}" for each in sorted(readings))
        raise ValueError(f"is ambiguous, since it can mean {meanings}: write it with no separator of thousands")
    if not readings:
        raise ValueError(f"is not allowed: use {allowed}")
    return readings.pop()


def extent(text: str, points: str = ".") -> int:
    """Parses a positive whole number that a kernel can take as an extent."""
    if re.match(r"0\d", text):
        raise ValueError("starts with 0, as if a comma had cut a number in two: write it with no separator")
    whole = {each for each in _readings(text, points) if each == int(each) and 1 <= each <= MAX_EXTENT}
    return int(_only(whole, f"a whole number from 1 to {MAX_EXTENT}"))


def scale(text: str, points: str = ".") -> int | float | complex:
    """Parses `alpha` or `beta` as the narrowest of int, float and complex that holds it."""
    allowed = "a finite number up to 1e30, such as 2, 0.5 or 1+2j"
    try:
        value = complex(text.replace(" ", "").replace("i", "j")) if text.endswith(("j", "i")) else None
    except ValueError:
        raise ValueError(f"is not allowed: use {allowed}") from None
    value = complex(_only(_readings(text, points), allowed)) if value is None else value
    if not (abs(value.real) <= 1e30 and abs(value.imag) <= 1e30):
        raise ValueError(f"is not allowed: use {allowed}")
    is_whole = value.real.is_integer() and abs(value.real) < 2**31
    return value if value.imag else int(value.real) if is_whole else value.real


def along_axes(least: int, names: Sequence[str] = ()) -> Callable[..., str]:
    """Returns a reader of counts for each axis, such as 56x56, none below `least`. It also accepts any of `names`."""

    def read(text: str, points: str = ".") -> str:
        if (name := re.sub("[ -]", "_", text)) in names:
            return name
        counts = [re.fullmatch(rf"(\d{{1,10}})(?:[{points}]0*)?", each) for each in re.split(" ?[x×*] ?", text)]
        if not all(
            each and least <= int(each[1]) <= MAX_EXTENT and not re.fullmatch(r".+\D000", each[0]) for each in counts
        ):
            others = "".join(f"{name}, " for name in names)
            raise ValueError(
                f"is not allowed: use {others}a whole number from {least} on, or one for each axis as in 3x5"
            )
        return "x".join(str(int(each[1])) for each in counts if each)

    return read


def one_of(names: Mapping[str, tuple[str, ...]]) -> Callable[..., str]:
    """Returns a reader that accepts a key of `names` or one of the other spellings under it, and gives the key."""

    def read(text: str, points: str = ".") -> str:
        for name, others in names.items():
            if text in (name, *others):
                return name
        raise ValueError(f"is not allowed: use one of {', '.join(names)}")

    return read


dtype = one_of({name: _SHORT_DTYPES.get(name, ()) for name in (*DTYPES, "float4_e2m1fn")})
weights = one_of({name: _SHORT_DTYPES[name] for name in BITS})
layout = one_of({a + b: () for a in "ntc" for b in "ntc"})
sizes = one_of({"even": (), "random": (), "skewed": ()})
yes_or_no = one_of({"yes": ("true", "1"), "no": ("false", "0")})
precision = one_of({"default": (), "highest": ()})


def read(name: str, text: str, reader: Callable[..., Any], points: str = ".") -> Any:
    """Normalises the text's case, blanks and punctuation, and parses it. An error names the option or column."""
    try:
        return reader(" ".join(text.lower().replace("−", "-").replace("’", "'").split()), points)
    except ValueError as error:
        raise ValueError(f"{name}={text.strip()!r} {error}") from None


def sweep(name: str, text: str, reader: Callable[..., Any]) -> list[Any]:
    """Parses a comma-separated list into its distinct values. A list of extents may also hold ranges."""
    found: list[Any] = []
    for item in text.split(","):
        found += _range(name, item) if reader is extent and ":" in item else [read(name, item, reader)]
    return list(dict.fromkeys(found))


def _range(name: str, text: str) -> list[int]:
    """Expands FIRST:LAST:STEP or FIRST:LAST:xFACTOR. LAST is included if the steps reach it."""
    usage = "use FIRST:LAST:STEP as in 512:4096:512, or FIRST:LAST:xFACTOR as in 16:4096:x2"
    match = re.fullmatch(r"([^:]+):([^:]+):\s*([x*]?)([^:]+)", text.strip().lower())
    if match:
        first, last, step = (read(name, match[index], extent) for index in (1, 2, 4))
    if not match or first > last or (match[3] and step == 1):
        raise ValueError(f"{name}={text.strip()!r} is not a range: {usage}")
    if match[3]:
        return [first * step**power for power in range(31) if first * step**power <= last]
    if (last - first) // step >= MAX_PROBLEMS:
        raise ValueError(f"{name}={text.strip()!r} has over {MAX_PROBLEMS} values: use a larger step")
    return list(range(first, last + 1, step))
