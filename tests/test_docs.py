"""The manual's examples run: each page top to bottom, in a scratch folder."""

import doctest
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import seqbayes as sb
from seqbayes.filters.particle.bootstrap.program import Program
from seqbayes.filters.particle.cloud import Layout
from seqbayes.filters.steps import Steps

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```(\w+)(?: (\S+))?\n(.*?)^```", re.MULTILINE | re.DOTALL)


def run_session(session):
    """Run each `$ seqbayes ...` line. What is shown under it must appear in its output; `...` skips lines."""
    for line, shown in re.findall(r"^\$ seqbayes (.*)\n((?:[^$].*\n|\n)*)", session, re.MULTILINE):
        command = [sys.executable, "-m", "seqbayes", *shlex.split(line, comments=True)]
        done = subprocess.run(command, capture_output=True, encoding="utf-8", check=False)
        printed = " ".join((done.stdout + done.stderr).split())
        assert done.returncode == (2 if shown.startswith("Error") else 0), printed
        for part in shown.split("..."):
            assert " ".join(part.split()) in printed


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(Path(sb.__file__).parent.parent))
    monkeypatch.setenv("COLUMNS", "100")
    scope = {"__name__": "example"}
    for language, file, text in BLOCK.findall(page.read_text(encoding="utf-8")):
        if file:
            Path(file).write_text(text, encoding="utf-8")
        elif language == "python":
            exec(compile(text, page.name, "exec"), scope)
        elif language == "pycon":
            example = doctest.DocTestParser().get_doctest(text, scope, page.name, None, 0)
            assert not doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(example, clear_globs=False).failed
            scope = example.globs
        elif language == "console":
            run_session(text)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_reference_lists_every_public_name():
    reference = (ROOT / "docs" / "python.md").read_text(encoding="utf-8")
    assert [name for name in (*sb.__all__, *sb.dist.__all__) if not re.search(rf"\b{name}\b", reference)] == []


def test_the_example_family_is_traced_by_the_particle_kernel():
    scope, page = {"__name__": "example"}, (ROOT / "docs" / "architecture.md").read_text(encoding="utf-8")
    exec(next(text for _, _, text in BLOCK.findall(page) if "class Logistic(" in text), scope)
    observed = scope["Logistic"](loc="x", scale=1).observe([1, sb.above(0), sb.below(2)])
    program = Program.of(Steps(3, (), (observed,)), Layout.of({"x": sb.dist.Normal(mean=0, sd=1)}))
    assert program.plain.tolist() == [3]  # only the mark of the end: no pass is left to NumPy
