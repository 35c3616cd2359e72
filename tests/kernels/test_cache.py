"""A compiled kernel is loaded from disk only if it is whole, and of this very source."""

import shutil
import subprocess
import sys
from pathlib import Path

import numba
import pytest

from seqbayes.kernels import compiler


def double(x):
    return 2 * x


def was_loaded():
    """Call the kernel as a new process would."""
    compiled = compiler.Kernel(double, {}).compiled
    assert compiled(21) == 42
    return bool(compiled.stats.cache_hits)


@pytest.fixture
def cached(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    assert [was_loaded(), was_loaded()] == [False, True]
    (file,) = tmp_path.rglob("*.nbc")
    return file


@pytest.mark.parametrize("damage", ["emptied", "cut", "flipped"])
def test_a_damaged_file_is_replaced(cached, damage):
    code = cached.read_bytes()
    flipped = code[:1000] + bytes([code[1000] ^ 1]) + code[1001:]
    cached.write_bytes({"emptied": b"", "cut": code[:1000], "flipped": flipped}[damage])
    assert [was_loaded(), was_loaded()] == [False, True]


def test_a_file_that_can_be_neither_read_nor_written_does_no_harm(cached):
    cached.unlink()
    cached.mkdir()
    assert [was_loaded(), was_loaded()] == [False, False]


def test_a_kernel_is_compiled_again_when_a_helper_in_another_file_changes(tmp_path):
    package = tmp_path / "seqbayes"
    (package / "kernels").mkdir(parents=True)
    (package / "__init__.py").touch()
    (package / "arrays.py").write_text("Array = object")
    for name in "compiler.py", "atomic.py", "cache.py", "lanes.py", "vectors.py":
        shutil.copy(Path(compiler.__file__).with_name(name), package / "kernels")
    (package / "kernels" / "outer.py").write_text(
        "from .compiler import kernel\nfrom .inner import inner\n@kernel()\ndef outer():\n    return inner()\n"
    )
    for value in "12":
        (package / "kernels" / "inner.py").write_text(
            f"from .compiler import helper\n@helper()\ndef inner():\n    return {value}\n"
        )
        program = "from seqbayes.kernels.outer import outer; print(outer.compiled())"
        assert subprocess.check_output([sys.executable, "-Bc", program], cwd=tmp_path, text=True).strip() == value
