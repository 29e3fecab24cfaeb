"""The command that writes the benchmarks' results into the docs."""

import importlib
import shutil
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = ("README.md", "docs/performance.md")
MODELS = "| Model | Speed |\n|---|--:|\n| one | 0.50× |\n| two | 8.00× |"


@pytest.fixture
def report(tmp_path, monkeypatch):
    """Runs it on a copy of the pages, with scripts of the given texts for benchmarks. Returns the pages."""
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    module = importlib.import_module("report")
    monkeypatch.setattr(module, "FOLDER", tmp_path)
    (tmp_path / "docs").mkdir()
    for page in PAGES:
        shutil.copy(ROOT / page, tmp_path / page)

    def run(**scripts):
        for name, text in scripts.items():
            (tmp_path / f"{name}.py").write_text(text)
        monkeypatch.setattr(sys, "argv", ["report", "--root", str(tmp_path), "--suites", *scripts])
        module.main()
        return [(tmp_path / page).read_text() for page in PAGES]

    return run


@pytest.mark.thorough
def test_the_readme_sums_up_the_performance_page_as_it_is(report):
    assert report() == [(ROOT / page).read_text() for page in PAGES]


@pytest.mark.thorough
def test_a_benchmark_s_output_reaches_the_page_the_summary_and_the_chart(report, tmp_path):
    readme, page = report(models=f"print({MODELS!r})")
    assert f"<!-- models -->\n{MODELS}\n\n<!-- end -->" in page and "| 2 | XLA | 2.00× | 0.50× | 8.00× |" in readme
    assert ">2.00×<" in (tmp_path / "docs/performance.svg").read_text()


def test_the_zoo_leads_the_summary_with_each_side_of_grad(report):
    rows = "| one | none | 1.000× |\n| one | inside | 1.500× |\n| one | outside | 1.250× |"
    table = f"| Model | `fuse` | Speed |\n|---|---|--:|\n{rows}"
    readme, _ = report(training=f"print({table!r})")
    assert "inside grad | 1 | XLA | 1.50× |" in readme and "outside grad | 1 | XLA | 1.25× |" in readme


def test_one_that_fails_keeps_its_tables_and_stops_no_other(report, tmp_path):
    with pytest.raises(SystemExit, match="unchanged: kinds"):
        report(kinds="print('half a table'); raise SystemExit(1)", models=f"print({MODELS!r})")
    page = (tmp_path / PAGES[1]).read_text()
    assert MODELS in page and "half a table" not in page and "complex128" in page


def test_filling_an_empty_block_leaves_the_text_after_it(report, tmp_path):
    page, rest = tmp_path / "page.md", "<!-- end -->\nText.\n<!-- second -->\nA table.\n<!-- end -->\n"
    page.write_text(f"<!-- first -->\n{rest}")
    importlib.import_module("report").write(page, "first", "Results.")
    assert page.read_text() == f"<!-- first -->\nResults.\n\n{rest}"
