"""When a kernel is worth compiling."""

import sys

import pytest

from seqbayes.kernels import compiler


@pytest.fixture
def kernel(monkeypatch):
    monkeypatch.setattr(compiler, "PATIENCE_SECONDS", 1.0)
    monkeypatch.delitem(sys.modules, "numba", raising=False)
    kernel = compiler.Kernel(abs, {})
    kernel.compiled = "compiled"
    return kernel


def test_short_jobs_add_up_within_a_variant(kernel):
    chosen = [kernel.choose(0.4, variant) for variant in "aaba"]
    assert chosen == [kernel.plain, kernel.plain, kernel.plain, "compiled"]


def test_a_job_that_will_go_on_long_enough_is_compiled_early(kernel):
    with compiler.to_be_repeated(20):
        assert [kernel.choose(0.15), kernel.choose(0.15)] == [kernel.plain, "compiled"]
    assert [kernel.choose(0.1), kernel.choose(0.1, "another")] == ["compiled", kernel.plain]


def test_a_large_first_job_is_not_taken_for_the_rest(kernel):
    with compiler.to_be_repeated(50):
        assert {kernel.choose(seconds) for seconds in [0.1, *[0.01] * 50]} == {kernel.plain}


def test_work_that_is_foreseen_does_not_count_twice(kernel):
    for left in range(8, -1, -1):
        with compiler.to_be_repeated(left):
            assert kernel.choose(0.1) is kernel.plain
