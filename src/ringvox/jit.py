"""Compiles loops with numba, and caches them on disk until any code that they use changes."""

import hashlib
import re
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numba

_FROM_IMPORT = re.compile(r"^from ([\w.]+) import (\([^)]*\)|.*)", re.MULTILINE)


def cached_jit(**options: Any) -> Callable[[Any], Any]:
    """Decorate a function as `numba.njit(cache=True)` does, but also notice edits to its imports.

    numba watches only the function's own file, although it compiles in helpers and constants from
    other files. It names the cache file after the function, so a digest of all those sources is
    appended to the function's name.
    """

    def compile_lazily(function: Any) -> Any:
        function.__qualname__ += f"_{_sources_digest(function.__module__)}"
        return numba.njit(cache=True, **options)(function)

    return compile_lazily


@cache
def _sources_digest(module: str) -> str:
    """Hash a module's source and, recursively, all that it imports from its own package."""
    sources: dict[str, str] = {}
    package = module.partition(".")[0]
    waiting = [module]
    while waiting:
        name = waiting.pop()
        if name in sources or name.partition(".")[0] != package or name not in sys.modules:
            continue
        sources[name] = Path(str(sys.modules[name].__file__)).read_text(encoding="utf-8")
        for origin, names in _FROM_IMPORT.findall(sources[name]):
            waiting += [origin, *(f"{origin}.{each}" for each in re.findall(r"\w+", names))]
    return hashlib.sha256("".join(sorted(sources.values())).encode()).hexdigest()[:12]
