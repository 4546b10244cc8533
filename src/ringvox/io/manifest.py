"""A record of the files that ringvox wrote, so that it never replaces anyone else's.

A manifest is a JSON Lines file that is only appended to. A job's line has its inputs, checkpoint,
mount and options. A file's line has its name, its SHA-256 and its job, and is written before the
file is put in place.
"""

import hashlib
import json
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from ringvox.errors import ConfigError
from ringvox.io.files import draft_of, file_digest, writing_to

MANIFEST = "ringvox-manifest.jsonl"

Facts = Mapping[str, Any]
"""Plain data that a manifest records about a job or a file."""


class Manifest:
    """The record of the files that ringvox wrote in `folder`, or of the single output `name`.

    `stage` writes a file under a temporary name, and `commit` puts all staged files in place.
    Leaving a `with` block deletes any that were not committed.
    """

    def __init__(self, folder: Path, name: str = "") -> None:
        self.folder = folder
        self.path = folder / (f".{name}.{MANIFEST}" if name else MANIFEST)
        self._jobs: dict[str, Facts] = {}
        self._files: dict[str, dict[str, Facts]] = defaultdict(dict)  # by name, and then by hash
        self._staged: dict[Path, Facts] = {}
        if self.path.is_file():
            for line in self.path.read_bytes().splitlines():
                with suppress(ValueError, KeyError, TypeError):  # a killed run leaves half a line
                    self._load_line(json.loads(line))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.discard()

    def files(self) -> Iterator[tuple[Path, Facts]]:
        """Yield each recorded file that still exists, edited or not, with its latest facts."""
        for name, versions in self._files.items():
            if (path := self.folder / name).is_file():
                yield path, self._with_job([*versions.values()][-1])

    def facts_of(self, path: Path) -> Facts | None:
        """Return a file's recorded facts; None if ringvox did not write it, or it was edited."""
        versions = self._files.get(self.relative(path)) if path.is_file() else None
        entry = versions.get(file_digest(path)) if versions else None
        return entry and self._with_job(entry)

    def claim(self, path: Path, facts: Facts | None, overwrite: bool) -> Facts | None:
        """Raise unless `path` may be written. Return the facts of the file there, if there is one.

        An existing file must be exactly as ringvox wrote it. Unless `overwrite` is set, it must
        also have been made with the same `facts`.
        """
        if not path.exists():
            return None
        if (earlier := self.facts_of(path)) is None:
            raise ConfigError(
                f"{path} exists, and is not as ringvox wrote it. Move it, or choose another place."
            )
        if facts and earlier.get("failed"):  # some scans failed, and may have been mended since
            facts = {key: value for key, value in facts.items() if key != "state"}
        if not overwrite and not (facts and agree(earlier, facts)):
            raise ConfigError(
                f"{path} already exists, from other inputs or options. Choose another place, or "
                "give --overwrite."
            )
        return earlier

    def stage(self, path: Path, content: bytes | None, job: Facts, **facts: Any) -> Path:
        """Write `content` to a temporary file that `commit` will rename to `path`.

        Returns the temporary file. If `content` is None, it is empty and the caller fills it.
        """
        self._staged[path] = {"job": job, **facts}
        with writing_to(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            draft_of(path).write_bytes(content or b"")
        return draft_of(path)

    def commit(self, removed: Iterable[Path] = (), **facts: Any) -> None:
        """Record the staged files, delete the `removed` ones, and put the staged in place."""
        lines = []
        for path, staged in self._staged.items():
            job = _digest(staged["job"])
            if job not in self._jobs:
                self._jobs[job] = json.loads(json.dumps(staged["job"]))
                lines.append({"job": job, **staged["job"]})
            entry = {"file": self.relative(path), "sha256": file_digest(draft_of(path))}
            lines.append({**entry, **staged, **facts, "job": job})
        with writing_to(self.path):
            if lines:
                with self.path.open("a") as file:
                    file.write("".join(f"\n{json.dumps(line)}" for line in lines))
            for path in removed:
                path.unlink(missing_ok=True)
            for path in self._staged:
                draft_of(path).replace(path)
        self._staged.clear()

    def discard(self) -> None:
        """Delete the temporary files that were staged and not committed."""
        while self._staged:
            with suppress(OSError):  # it may never have been written
                draft_of(self._staged.popitem()[0]).unlink()

    def relative(self, path: Path) -> str:
        """Express `path` relative to the manifest's folder, so that both can be moved together."""
        return Path(os.path.relpath(path, self.folder)).as_posix()

    def _load_line(self, line: dict[str, Any]) -> None:
        """Add one line of the manifest to the index, unless it names a file outside the folder."""
        if "file" not in line:
            self._jobs[line.pop("job")] = line
            return
        name = Path(line["file"])
        if line["job"] in self._jobs and not name.is_absolute() and ".." not in name.parts:
            self._files[line["file"]].pop(line["sha256"], None)
            self._files[line["file"]][line["sha256"]] = line

    def _with_job(self, entry: Facts) -> Facts:
        return {**self._jobs[entry["job"]], **entry}


def agree(earlier: Facts, facts: Facts) -> bool:
    """Check that every entry of `facts` has the same value in the `earlier` record."""
    return all(earlier.get(key) == value for key, value in json.loads(json.dumps(facts)).items())


def _digest(facts: object) -> str:
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:16]


def state_of(paths: Iterable[Path]) -> str:
    """Hash the sizes and modification times of files, or of folders' entries, to detect edits."""
    files = (
        file for path in paths for file in (sorted(path.iterdir()) if path.is_dir() else [path])
    )
    states = (file.stat() for file in files if os.access(file, os.F_OK))
    return _digest([(state.st_size, state.st_mtime_ns) for state in states])


def require_no_loss(path: Path, earlier: Facts | None, scans: int, failed: int) -> None:
    """Raise if a run with `failed` scans would replace an output that holds more scans."""
    if failed and earlier and scans < earlier.get("scans", 0):
        raise ConfigError(
            f"{path} is kept: it has {earlier['scans']:,} scans, and this run only {scans:,}. "
            "Mend the others, or choose another place."
        )


def made_within(folder: Path) -> set[Path]:
    """Find the files under `folder` that ringvox made from other files under `folder`."""
    if not folder.is_dir():
        return set()
    made = set()
    for path in folder.rglob(f"*{MANIFEST}"):
        name = path.name.removesuffix(MANIFEST)[1:-1]
        for file, facts in Manifest(path.parent, name).files():
            sources = [facts["source"]] if "source" in facts else facts.get("inputs")
            if not sources:
                continue
            source = path.parent / sources[0]
            if source.exists() and source.resolve().is_relative_to(folder.resolve()):
                made.add(file)
    return made
