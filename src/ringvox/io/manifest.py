"""What ringvox wrote to an output, and from what. Only such a file is ever replaced.

A manifest is JSON Lines, and is only added to. A job's line has its inputs, checkpoint, mount and
options. A file's line has its name, its SHA-256 and its job, and comes before the file does.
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


class Manifest:
    """The record of what ringvox wrote in a folder; or with a `name`, of that one file in it.

    Files are staged as hidden drafts, and take their places together. Leaving its `with` block
    removes the drafts that are left.
    """

    def __init__(self, folder: Path, name: str = "") -> None:
        self.folder, self.path = folder, folder / (f".{name}.{MANIFEST}" if name else MANIFEST)
        self._jobs: dict[str, Facts] = {}
        self._files: dict[str, dict[str, Facts]] = defaultdict(dict)  # by name, and then by hash
        self._staged: dict[Path, Facts] = {}
        for line in self.path.read_bytes().splitlines() if self.path.is_file() else ():
            with suppress(ValueError, KeyError, TypeError):  # a killed run's last line
                self._learn(json.loads(line))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.discard()

    def files(self) -> Iterator[tuple[Path, Facts]]:
        """Those that it lists and that exist, with their latest facts. Some may be edited."""
        for name, versions in self._files.items():
            if (path := self.folder / name).is_file():
                yield path, self._with_job([*versions.values()][-1])

    def facts_of(self, path: Path) -> Facts | None:
        """What is recorded of a file, if it is still as ringvox wrote it."""
        versions = self._files.get(self.relative(path)) if path.is_file() else None
        entry = versions.get(file_digest(path)) if versions else None
        return entry and self._with_job(entry)

    def claim(self, path: Path, facts: Facts | None, overwrite: bool) -> Facts | None:
        """Raise unless the file may be written: it is new, or ours and made with these `facts`,
        or ours and to be overwritten. Returns the facts of the one that is there."""
        if not path.exists():
            return None
        if (earlier := self.facts_of(path)) is None:
            raise ConfigError(
                f"{path} exists, and is not as ringvox wrote it. Move it, or choose another place."
            )
        if facts and earlier.get("failed"):  # so its inputs may have been mended
            facts = {key: value for key, value in facts.items() if key != "state"}
        if not overwrite and not (facts and agree(earlier, facts)):
            raise ConfigError(
                f"{path} already exists, from other inputs or options. Choose another place, or "
                "give --overwrite."
            )
        return earlier

    def stage(self, path: Path, content: bytes | None, job: Facts, **facts: Any) -> Path:
        """Returns the draft, which without `content` is the caller's to fill."""
        self._staged[path] = {"job": job, **facts}
        with writing_to(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            draft_of(path).write_bytes(content or b"")
        return draft_of(path)

    def commit(self, removed: Iterable[Path] = (), **facts: Any) -> None:
        """Put the staged files in place, in order, once the `removed` ones are gone."""
        lines = []
        for path, own in self._staged.items():
            job = digest_of(own["job"])
            if job not in self._jobs:
                self._jobs[job] = json.loads(json.dumps(own["job"]))
                lines.append({"job": job, **own["job"]})
            entry = {"file": self.relative(path), "sha256": file_digest(draft_of(path))}
            lines.append({**entry, **own, **facts, "job": job})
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
        while self._staged:
            with suppress(OSError):  # it may never have been written
                draft_of(self._staged.popitem()[0]).unlink()

    def relative(self, path: Path) -> str:
        """As it names files and inputs, so that they can be moved together."""
        return Path(os.path.relpath(path, self.folder)).as_posix()

    def _learn(self, line: dict[str, Any]) -> None:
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
    return all(earlier.get(key) == value for key, value in json.loads(json.dumps(facts)).items())


def digest_of(facts: object) -> str:
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:16]


def state_of(paths: Iterable[Path]) -> str:
    """A digest of the inputs' sizes and times, which is quicker than reading them."""
    files = (
        file for path in paths for file in (sorted(path.iterdir()) if path.is_dir() else [path])
    )
    states = (file.stat() for file in files if os.access(file, os.F_OK))
    return digest_of([(state.st_size, state.st_mtime_ns) for state in states])


def require_no_loss(path: Path, earlier: Facts | None, scans: int, failed: int) -> None:
    """A run in which scans `failed` does not replace a fuller result."""
    if failed and earlier and scans < earlier.get("scans", 0):
        raise ConfigError(
            f"{path} is kept: it has {earlier['scans']:,} scans, and this run only {scans:,}. "
            "Mend the others, or choose another place."
        )


def made_within(folder: Path) -> set[Path]:
    """The files under it that ringvox made of other files under it."""
    made = set()
    for path in folder.rglob(f"*{MANIFEST}") if folder.is_dir() else ():
        name = path.name.removesuffix(MANIFEST)[1:-1]
        for file, facts in Manifest(path.parent, name).files():
            sources = (path.parent / each for each in facts.get("inputs", ()))
            source = next(sources, None) if "source" not in facts else path.parent / facts["source"]
            if source and source.exists() and source.resolve().is_relative_to(folder.resolve()):
                made.add(file)
    return made
