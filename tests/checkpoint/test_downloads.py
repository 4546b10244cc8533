"""Downloading published models by name, from a loopback server."""

import hashlib
import shlex
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np
import pytest
from published_files import points, save

import ringvox as package
from ringvox.checkpoint.published.downloads import MODELS, cached_model
from ringvox.errors import DataError

MINKUNET, LITEPT = "minkunet34-semantickitti", "litept-nuscenes"


class Publisher(BaseHTTPRequestHandler):
    """Serves `server.files` with Hugging Face's hash header, after `server.spoil` alters them."""

    def do_HEAD(self):
        content = self.server.files[self.path]
        self.send_response(200)
        self.send_header("Content-Length", str(len(content)))
        self.send_header("X-Linked-Etag", f'"{hashlib.sha256(content).hexdigest()}"')
        self.end_headers()
        return content

    def do_GET(self):
        self.server.downloads += 1
        self.wfile.write(self.server.spoil(self.do_HEAD()))

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch, tmp_path):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Publisher)
    server.files = {}
    server.downloads = 0
    server.spoil = bytes  # leaves the content as it is
    for name, layout in ((MINKUNET, "torchsparse_v2"), (LITEPT, "litept")):
        content = Path(save(layout, f"{name}.pth")).read_bytes()
        model = MODELS[name]
        server.files[urlsplit(model.url).path] = content
        digest = hashlib.sha256(content).hexdigest()[: len(model.sha256)]
        monkeypatch.setitem(MODELS, name, replace(model, sha256=digest))
    monkeypatch.setenv("RINGVOX_MIRROR", f"http://127.0.0.1:{server.server_port}")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


def cached():
    """List the names of the cache's files and folders, without locks."""
    return [path.name for path in Path("cache").rglob("*") if path.suffix != ".lock"]


def test_a_published_name_works_in_every_command_that_takes_a_checkpoint(
    server, ringvox, imported, kitti_root, capsys
):
    np.save("scan.npy", points())
    ringvox("label", MINKUNET, "scan.npy", "--out=labelled")
    said = capsys.readouterr().err
    assert all(word in said for word in ("mmdetection3d", "Apache-2.0", "non-commercial", "100%"))
    assert np.array_equal(
        package.load(MINKUNET)(points()), package.load(imported("torchsparse_v2"))(points())
    )
    for command in ("validate", "predict"):
        ringvox(command, "--ckpt_path", MINKUNET, "--data.root", kitti_root)
    fit = "fit", "-c", "seg/semantickitti-warm", "--data.root", kitti_root, "--run_dir=run"
    for _ in range(2):  # the second resumes
        ringvox(*fit, "--trainer.max_steps=1", "--data.num_workers=0")
    assert f"init_from: {MINKUNET}" in Path("run/config.yaml").read_text()
    assert server.downloads == 1 and not list(Path("cache/ringvox/models").glob("*/"))


@pytest.mark.parametrize("name", [MINKUNET, LITEPT])
@pytest.mark.parametrize(
    "spoil", [lambda b: b[: len(b) // 2], lambda b: b[:-1] + b"?"], ids=["cut", "altered"]
)
def test_a_cut_or_altered_download_is_not_kept(name, spoil, server):
    server.spoil = spoil
    with pytest.raises(DataError, match="cut short, or without the published hash"):
        package.load(name)
    assert cached() == ["ringvox", "models"]
    server.spoil = bytes
    assert package.load(name)(points()).all()


@pytest.mark.parametrize("name", [MINKUNET, LITEPT])
def test_the_offline_error_says_what_to_fetch_and_how_to_import_it(
    name, server, monkeypatch, ringvox
):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("RINGVOX_MIRROR", f"http://127.0.0.1:{closed.getsockname()[1]}")
        with pytest.raises(DataError, match=MODELS[name].url) as refusal:
            package.load(name)
        command = str(refusal.value).partition("run: ringvox ")[2].replace("FILE", f"{name}.pth")
        ringvox(*shlex.split(command))
        assert package.load(name)(points()).all()


def test_concurrent_loads_download_once_and_clear_a_killed_download(server):
    left = Path(f"cache/ringvox/models/{MINKUNET}.download")
    left.mkdir(parents=True)
    (left / "file.pth.partial").write_bytes(b"PK")
    with ThreadPoolExecutor(2) as pool:
        assert len(set(pool.map(cached_model, [MINKUNET] * 2))) == 1
    assert server.downloads == 1 and cached() == ["ringvox", "models", f"{MINKUNET}.ckpt"]
