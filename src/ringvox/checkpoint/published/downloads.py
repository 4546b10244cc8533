"""Published models by name: downloaded from the publisher once, converted and cached."""

import os
import re
import shlex
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from http.client import HTTPException
from pathlib import Path
from shutil import rmtree
from urllib.parse import urlsplit

import torch
from filelock import FileLock

from ringvox.checkpoint.published import import_checkpoint
from ringvox.errors import DataError
from ringvox.io.files import DISK_FULL, cache_folder, writing_to

_PATIENCE = 30.0  # seconds of silence from the server
_HUB = "https://huggingface.co"


@dataclass(frozen=True)
class Published:
    publisher: str
    kind: str
    licence: str  # of its code
    data: str  # that it was trained on
    url: str
    sha256: str = ""  # its first digits; a file on the hub has it in a header

    @property
    def credit(self) -> str:
        return (
            f"{self.publisher}'s {self.kind} ({self.licence}). It was trained on {self.data}, "
            "which is for non-commercial use (CC BY-NC-SA)."
        )


MODELS = {
    "minkunet34-semantickitti": Published(
        "mmdetection3d",
        "MinkUNet",
        "Apache-2.0",
        "SemanticKITTI",
        "https://download.openmmlab.com/mmdetection3d/v1.1.0_models/minkunet/minkunet34v2_w32_"
        "torchsparse_8xb2-amp-laser-polar-mix-3x_semantickitti_20230510_221853-b14a68b3.pth",
        "b14a68b3",
    ),
    "litept-nuscenes": Published(
        "prs-eth",
        "LitePT",
        "MIT",
        "nuScenes",
        f"{_HUB}/prs-eth/LitePT/resolve/main/nuscenes-semseg-litept-small-v1m1/model/model_best.pth",
    ),
}


def is_published(name: str | Path) -> bool:
    """A file of that name comes first."""
    return str(name) in MODELS and not Path(name).is_file()


def cached_model(name: str) -> Path:
    path = cache_folder() / "models" / f"{name}.ckpt"
    if not path.is_file():
        with writing_to(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(path.with_suffix(".lock")):
                if not path.is_file():  # else another process has fetched it meanwhile
                    _fetch(name, path)
    return path


def _fetch(name: str, path: Path) -> None:
    model, scratch = MODELS[name], path.with_suffix(".download")
    url = _mirrored(model.url)
    print(f"{name} is {model.credit}\nDownloading {url}", file=sys.stderr)
    rmtree(scratch, ignore_errors=True)  # what a killed process left
    scratch.mkdir()
    try:
        with _explained(name, path):
            digest = model.sha256 or _hash_on_hub(url)
            if digest is None:
                print("The server gives no SHA-256 for it, so none is checked.", file=sys.stderr)
            torch.hub.download_url_to_file(url, str(file := scratch / "file.pth"), digest)
            notes = import_checkpoint(file, scratch / path.name, kind=model.kind)
        (scratch / path.name).replace(path)
    finally:
        rmtree(scratch, ignore_errors=True)
    print(*notes[1:], f"It is kept as {path}", sep="\n", file=sys.stderr)


def _mirrored(url: str) -> str:
    """A mirror has the publishers' paths."""
    hub = os.environ.get("HF_ENDPOINT") if url.startswith(_HUB) else None
    mirror = os.environ.get("RINGVOX_MIRROR") or hub
    return mirror.rstrip("/") + urlsplit(url).path if mirror else url


def _hash_on_hub(url: str) -> str | None:
    from huggingface_hub import get_hf_file_metadata

    try:
        etag = get_hf_file_metadata(url, token=False, timeout=_PATIENCE).etag or ""
    except Exception as error:  # its HTTP library's, which changes with its version
        raise ConnectionError(error) from None
    return etag if re.fullmatch("[0-9a-f]{64}", etag) else None


@contextmanager
def _explained(name: str, path: Path) -> Iterator[None]:
    usual = socket.getdefaulttimeout()
    socket.setdefaulttimeout(_PATIENCE)  # torch.hub has no timeout of its own
    try:
        yield
    except (OSError, HTTPException, RuntimeError, DataError) as error:
        if getattr(error, "errno", None) in DISK_FULL:
            raise
        cause = str(getattr(error, "reason", error)).strip().partition("\n")[0]
        if isinstance(error, RuntimeError):
            cause = "it arrived cut short, or without the published hash"
        if isinstance(error, DataError):
            cause = re.sub(r"^.*file\.pth", "what arrived", cause).partition(". ")[0]
        raise DataError(
            f"Cannot download {name} ({cause}). Try again; or fetch {MODELS[name].url} elsewhere, "
            f"and run: ringvox import FILE --out {shlex.quote(str(path))}"
        ) from None
    finally:
        socket.setdefaulttimeout(usual)
