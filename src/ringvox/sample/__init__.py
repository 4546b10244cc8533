"""A generated sample of street scenes, in the datasets' real on-disk formats."""

import tempfile
from importlib import import_module
from pathlib import Path

from ringvox.io.files import cache_folder

SAMPLE = "@sample"
"""The root that stands for the generated sample."""

_REVISION = 2  # raise it when the generator's output changes, so that caches are not reused


def resolve_root(root: str, benchmark: str) -> Path:
    """`root` as a path. The sample is generated into the user's cache the first time."""
    if root != SAMPLE:
        return Path(root)
    layout = "semantickitti" if benchmark.startswith("semantickitti") else "nuscenes"
    cache = cache_folder()
    folder = cache / f"sample-{_REVISION}-{layout}"
    if not folder.is_dir():
        print(f"Generating the synthetic sample in {folder}")
        cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache) as scratch:
            draft = Path(scratch, "sample")
            import_module(f"ringvox.sample.{layout}").write(draft)
            try:
                draft.rename(folder)
            except OSError:
                if not folder.is_dir():  # else another process finished first
                    raise
    return folder / layout
