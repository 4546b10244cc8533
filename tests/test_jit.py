"""numba's cache, which must never serve code that has since been edited."""

import importlib
import sys
from pathlib import Path

import ringvox

KERNEL = """
from ringvox.jit import cached_jit
from loops import helper

@cached_jit()
def answer():
    return helper.inlined()
"""
HELPER = """
import numba
from loops.sizes import (
    SIZE,
)

@numba.njit(inline="always")
def inlined():
    return SIZE + {}
"""


def test_an_edit_to_an_imported_helper_or_constant_takes_effect(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    package = tmp_path / "loops"
    package.mkdir()
    (package / "__init__.py").touch()
    (package / "kernel.py").write_text(KERNEL)

    def answer_and_cache_hits(size, added):
        (package / "sizes.py").write_text(f"SIZE = {size}")
        (package / "helper.py").write_text(HELPER.format(added))
        for name in [name for name in sys.modules if name.partition(".")[0] == "loops"]:
            del sys.modules[name]
        importlib.reload(importlib.import_module("ringvox.jit"))  # as in a new process
        answer = importlib.import_module("loops.kernel").answer
        return answer(), sum(answer.stats.cache_hits.values())

    edits = [(10, 1), (10, 1), (10, 2), (20, 2)]
    assert [answer_and_cache_hits(*each) for each in edits] == [(11, 0), (11, 1), (12, 0), (22, 0)]


def test_every_cached_loop_goes_through_cached_jit():
    sources = Path(ringvox.__file__).parent.rglob("*.py")
    assert [path.name for path in sources if "cache=True" in path.read_text()] == ["jit.py"]
