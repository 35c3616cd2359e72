import contextlib
import io
import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

import seqbayes as sb
from seqbayes.cli import main


@pytest.fixture
def command(tmp_path, monkeypatch):
    """`seqbayes run model.toml ...` in this process, in a scratch folder. Standard input comes in the chunks given."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SEQBAYES_DEBUG", "1")

    def run(*options, stdin=(), form="jsonl"):
        chunks = iter([stdin] if isinstance(stdin, str) else stdin)
        pipe = SimpleNamespace(read1=lambda _: next(chunks, "").encode())
        monkeypatch.setattr(sys, "stdin", SimpleNamespace(buffer=pipe, fileno=io.StringIO().fileno))
        monkeypatch.setattr(sys, "argv", ["seqbayes", "run", "model.toml", *["--format", form] * bool(form), *options])
        out, err = io.StringIO(), io.StringIO()
        with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err), pytest.raises(SystemExit) as stop:
            main()
        rows = [json.loads(line) for line in out.getvalue().splitlines()] if form == "jsonl" else None
        return SimpleNamespace(code=stop.value.code, out=out.getvalue(), err=err.getvalue(), rows=rows)

    return run


@pytest.fixture
def start(tmp_path, monkeypatch):
    """`seqbayes run model.toml ...` as a process of its own, with pipes."""
    monkeypatch.setenv("PYTHONPATH", str(Path(sb.__file__).parent.parent))
    with contextlib.ExitStack() as batch:

        def launch(*options, **more):
            pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
            line = [sys.executable, "-m", "seqbayes", "run", "model.toml", *options]
            process = batch.enter_context(subprocess.Popen(line, cwd=tmp_path, text=True, **pipes, **more))
            batch.callback(process.kill)
            return process

        yield launch
