"""Keeps a copy of the user's code that a run imported, and tells when that code has changed.

The user's code is each imported module that is not an installed library. A checkout of ringvox
counts, and so does an installed package whose classes the run's options name.
"""

import hashlib
import json
import os
import subprocess
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from lightning import Callback, Trainer

from ringvox.io.files import write_file
from ringvox.options import Config, class_paths

Digests = dict[str, str]
"""The SHA-256 of each source file, by its path from the folder that it is imported from."""

_FRAMEWORKS = {"ringvox", "torch", "lightning", "torchmetrics"}
_MOST_NAMED = 3


class CodeRecorder(Callback):
    """Copies the user's imported modules into `folder`, and lists them in its code.json.

    `config` has the run's options.
    """

    def __init__(self, config: Config, folder: Path) -> None:
        self.folder = folder
        self._modules_seen = 0
        self.digests: Digests = {}
        self._named_packages = {path.partition(".")[0] for path in class_paths(config)}
        self._commits: dict[str, str | None] = {}
        self._unwritten: dict[str, bytes] = {}
        self._read_new_modules()  # now, since the user may edit them while the data is checked

    def on_train_start(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        """Copy the modules that are new since the last call. A step may import some too."""
        self._read_new_modules()
        if self._unwritten and trainer.is_global_zero:
            for name, content in self._unwritten.items():
                write_file(self.folder / name, content)
            index = {"commits": self._commits, "sha256": self.digests}
            write_file(self.folder / "code.json", json.dumps(index, indent=2) + "\n")
        self._unwritten = {}

    on_train_batch_end = on_train_start

    def _read_new_modules(self) -> None:
        if len(sys.modules) == self._modules_seen:
            return
        self._modules_seen = len(sys.modules)
        for name, path in sorted(self._imported_files()):
            if name not in self.digests:
                self._unwritten[name] = path.read_bytes()
                self.digests[name] = hashlib.sha256(self._unwritten[name]).hexdigest()
            if (top := name.partition("/")[0]) not in self._commits:
                self._commits[top] = git_commit(path)

    def _imported_files(self) -> Iterator[tuple[str, Path]]:
        """Yield the name and the path of each of the user's imported source files."""
        # A cluster may put folders of libraries on the path. An installer leaves its records there.
        libraries = [each for each in sys.path if each and any(Path(each).glob("*.dist-info"))]
        libraries += map(sysconfig.get_path, ("stdlib", "scripts", "purelib"))
        installed = tuple(f"{Path(each).absolute()}{os.sep}" for each in libraries)
        for name, module in list(sys.modules.items()):
            file = getattr(module, "__dict__", {}).get("__file__")
            if not isinstance(file, str) or not file.endswith(".py"):
                continue
            is_named = name.partition(".")[0] in self._named_packages - _FRAMEWORKS
            if (is_named or not file.startswith(installed)) and (path := Path(file)).is_file():
                module_name = getattr(module.__spec__, "name", name)  # not `__main__`, after -m
                depth = module_name.count(".") + 1 + (path.name == "__init__.py")
                yield "/".join(path.parts[-depth:]), path


def describe_changes(recorded: Mapping[str, str]) -> str | None:
    """Name the recorded files that would be imported with other contents now; None if none would.

    A file whose package cannot be found is passed over, since nothing runs it.
    """
    changed = []
    for name, digest in sorted(recorded.items()):
        parts = name.removesuffix(".py").split("/")
        if not all(part.isidentifier() for part in parts):  # finding `a.b` would import `a`
            continue
        files = [folder / name for folder in _import_folders(parts[0])]
        current = next(filter(Path.is_file, files), None)
        if files and (not current or hashlib.sha256(current.read_bytes()).hexdigest() != digest):
            changed.append(name)
    more = f" and {len(changed) - _MOST_NAMED} more" if len(changed) > _MOST_NAMED else ""
    return ", ".join(changed[:_MOST_NAMED]) + more or None


def _import_folders(package: str) -> list[Path]:
    """Find the folders from which Python would import a top-level name, without importing it."""
    with suppress(ImportError, ValueError):
        if spec := find_spec(package):
            places = spec.submodule_search_locations or filter(None, [spec.origin])
            return [Path(place).parent for place in places]
    return []


def git_commit(file: Path) -> str | None:
    """Give the commit of the repository that holds a file, with `-dirty` unless that is clean.

    It is None if the file is in no repository, or is ignored there, as an installed one may be.
    """

    def git(*words: str) -> subprocess.CompletedProcess[str]:
        return subprocess.run(["git", *words], cwd=file.parent, capture_output=True, text=True)

    try:
        commit = git("describe", "--always", "--dirty", "--abbrev=40", "--exclude=*").stdout.strip()
    except FileNotFoundError:
        return None
    status = git("status", "--porcelain", "--ignored", "--", file.name).stdout if commit else ""
    if not commit or status.startswith("!!"):
        return None
    return f"{commit.removesuffix('-dirty')}-dirty" if status else commit
