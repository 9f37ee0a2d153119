"""The manual's code and the notebooks run as they stand."""

import re
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

import dkjax as dk

ROOT = Path(__file__).parents[1]
PAGES = [
    page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if "```python" in page.read_text("utf-8")
]


@pytest.mark.filterwarnings("ignore::dkjax.spectra.spectrum.UnresolvedWarning")
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_code_runs(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    exec("\n".join(re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL)), {"__name__": __name__})
    assert capsys.readouterr().out


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
def test_a_notebook_runs_and_draws(path, monkeypatch):
    monkeypatch.delenv("MPLBACKEND")
    notebook = NotebookClient(nbformat.read(path, as_version=4), timeout=600).execute()
    assert any("image/png" in shown.get("data", {}) for cell in notebook.cells for shown in cell.get("outputs", []))


def test_the_reference_names_the_whole_api():
    reference = (ROOT / "docs" / "api.md").read_text("utf-8")
    assert [name for name in dk.__all__ if not re.search(rf"`{name}\b", reference)] == []
