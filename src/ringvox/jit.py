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
    """`numba.njit(cache=True)` that also notices edits to the modules that the function imports.

    numba watches only a function's own file, yet compiles in the helpers and constants of others.
    It names a cache file after the function, so the name is given a digest of those sources.
    """

    def compile_lazily(function: Any) -> Any:
        function.__qualname__ += f"_{_sources_digest(function.__module__)}"
        return numba.njit(cache=True, **options)(function)

    return compile_lazily


@cache
def _sources_digest(module: str) -> str:
    """A digest of the module's source, and of all that it imports from its own package."""
    sources: dict[str, str] = {}
    package, waiting = module.partition(".")[0], [module]
    while waiting:
        name = waiting.pop()
        if name in sources or name.partition(".")[0] != package or name not in sys.modules:
            continue
        sources[name] = Path(str(sys.modules[name].__file__)).read_text(encoding="utf-8")
        for origin, names in _FROM_IMPORT.findall(sources[name]):
            waiting += [origin, *(f"{origin}.{each}" for each in re.findall(r"\w+", names))]
    return hashlib.sha256("".join(sorted(sources.values())).encode()).hexdigest()[:12]
