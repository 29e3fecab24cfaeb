"""Runs the benchmarks, writes their tables into docs/performance.md, and draws the chart and the README's summary.

The page is saved after each benchmark. One that fails leaves its tables as they were.
"""

import argparse
import re
import subprocess
import sys
from pathlib import Path

import summary

FOLDER = Path(__file__).parent
SUITES = (
    "training",
    "loss",
    "attention",
    "generation",
    "cached_attention",
    "hard_cases",
    "programs",
    "models",
    "fused",
    "row_epilogues",
    "dense",
    "decode",
    "kinds",
    "ragged",
    "experts",
    "symmetric",
    "convolutions",
    "depthwise",
    "quantized",
    "dequantizing",
    "tuning",
    "compiling",
    "host",
)


def _block(name: str) -> re.Pattern[str]:
    return re.compile(rf"(?<=<!-- {name} -->\n).*?(?=<!-- end -->)", re.DOTALL)


def read(page: Path, name: str) -> str:
    if not (found := _block(name).search(page.read_text())):
        raise SystemExit(f"{page} has no lines `<!-- {name} -->` and `<!-- end -->` to write between")
    return found[0]


def write(page: Path, name: str, text: str) -> None:
    page.write_text(_block(name).sub(lambda _: f"{text.strip()}\n\n", page.read_text(), count=1))


def run(suite: str, flags: list[str]) -> str | None:
    """What it prints, which is also shown. None if it fails."""
    lines = []
    with subprocess.Popen([sys.executable, FOLDER / f"{suite}.py", *flags], stdout=subprocess.PIPE, text=True) as child:
        for line in child.stdout or ():
            print(line, end="", flush=True)
            lines.append(line)
    return None if child.returncode else "".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--suites", nargs="*", choices=SUITES, default=SUITES, help="with none, it only draws")
    parser.add_argument("--rounds", type=int, help="in place of each benchmark's default")
    parser.add_argument("--root", type=Path, default=FOLDER.parent, help="the folder with README.md and docs/")
    options = parser.parse_args()
    page, readme, failed = options.root / "docs/performance.md", options.root / "README.md", []
    blocks = {suite: read(page, suite) for suite in SUITES}
    read(readme, "summary")
    for suite in options.suites:
        has_rounds = options.rounds and suite not in ("tuning", "compiling")
        if (text := run(suite, [f"--rounds={options.rounds}"] if has_rounds else [])) is None:
            failed.append(suite)
        else:
            blocks[suite] = text
            write(page, suite, text)
    groups = summary.groups(blocks)
    write(readme, "summary", summary.table(groups))
    summary.draw(groups, page.with_suffix(".svg"))
    if failed:
        raise SystemExit(f"These failed, and their tables are unchanged: {', '.join(failed)}")


if __name__ == "__main__":
    main()
