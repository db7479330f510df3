"""The examples, the notebook and the code in the docs all run."""

import re
import runpy
import sys
from pathlib import Path

import nbclient
import nbformat
import pytest

ROOT = Path(__file__).parents[1]
PAGES = [path for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))) if "```python" in path.read_text()]
LONG = [pytest.mark.download, pytest.mark.thorough]
pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("command", "printed"),
    [
        ("suppress_red.py", "on red lines"),
        ("compose_edits.py", "Lobe"),
        ("placed_against_fitted.py", "LEACE"),
        ("probe_maps.py", "ans"),
        pytest.param("two_concepts.py --epochs 2", "without green", marks=pytest.mark.thorough),
        ("inferred_operation.py --epochs 1 --lines 200", "fallback-s0"),
        # A guide makes the same calls as each of these.
        pytest.param("steer_chat.py --quick", "tuned: What is winter", marks=LONG),
        pytest.param("trace_fact.py --quick", "heads that restore", marks=LONG),
        pytest.param("audit_erasure.py --quick", "Audit(", marks=LONG),
        pytest.param("erase_gender.py --quick", "difference in means", marks=LONG),
        pytest.param("anchor_gender.py --quick", "The niece said that", marks=LONG),
    ],
)
def test_an_example_runs(command, printed, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", command.split())
    monkeypatch.syspath_prepend(ROOT / "examples")
    runpy.run_path(str(ROOT / "examples" / sys.argv[0]), run_name="__main__")
    output = capsys.readouterr().out
    assert printed in output
    assert not re.search(r"\bnan\b", output)


def marks_of(page):
    return [pytest.mark.download] * ("from_pretrained" in page.read_text())


@pytest.mark.parametrize("page", [pytest.param(page, id=page.name, marks=marks_of(page)) for page in PAGES])
def test_the_code_on_a_page_runs_from_top_to_bottom(page, monkeypatch):
    monkeypatch.setattr("anchor_hooks.anchoring.passages.PASSAGE_COUNT", 64)  # for speed
    monkeypatch.setattr("anchor_hooks.anchoring.effects.CONTRAST_COUNT", 12)
    namespace = {}
    for block in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL):
        exec(compile(block, str(page), "exec"), namespace)
    assert "ah" in namespace


def test_the_notebook_shows_figures_and_a_report():
    notebook = nbclient.execute(nbformat.read(ROOT / "examples/tour.ipynb", 4))
    shown = {kind for cell in notebook.cells for output in cell.get("outputs", []) for kind in output.get("data", {})}
    assert {"image/png", "text/html"} <= shown
