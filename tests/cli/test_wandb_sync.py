"""`wandb sync` of a run's offline parts, to a stand-in server on this machine."""

import gzip
import json
import os
import re
import shlex
import subprocess
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import pytest

PROJECT = {"id": "p", "name": "p", "entity": {"id": "e", "name": "e"}}


class Handler(BaseHTTPRequestHandler):
    """Keeps one run's history, and the projects that it was filed under."""

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        request = json.loads(gzip.decompress(body) if self.headers["Content-Encoding"] else body)
        history, data = self.server.history, {}
        run = {"id": "r", "name": "r", "config": "{}", "historyLineCount": len(history)}
        if lines := (request.get("files") or {}).get("wandb-history.jsonl"):
            history[lines["offset"] :] = lines["content"]
        match request.get("operationName"):
            case "UpsertBucket":
                self.server.projects.add(request["variables"]["project"])
                data = {"upsertBucket": {"bucket": run | {"project": PROJECT}}}
            case "RunResumeStatus":
                run |= {"historyTail": json.dumps(history[-1:]), "eventsTail": "[]"}
                run |= {"summaryMetrics": "{}", "wandbConfig": '{"t": {}}'}
                run |= {"logLineCount": 0, "eventsLineCount": 0}
                data = {"model": PROJECT | {"bucket": run if history else None}}
            case "CreateRunFiles":
                data = {"createRunFiles": {"runID": "r", "uploadHeaders": [], "files": []}}
        answer = json.dumps({"data": data}).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(answer)))
        self.end_headers()
        self.wfile.write(answer)

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.history, server.projects = [], set()
        Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def test_a_resumed_run_is_one_history_in_the_user_s_own_project(
    server, ringvox, options, capsys, tmp_path
):
    own = ["--trainer.logger=WandbLogger", "--trainer.logger.project=mine"]
    stop = "{class_path: EarlyStopping, init_args: {monitor: train/stage, mode: max, stopping_threshold: 0}}"  # noqa: E501
    ringvox("fit", *options["seg"], *own, "--run_dir=run", f"--trainer.callbacks={stop}")
    ringvox("fit", *options["seg"], *own, "--run_dir=run")
    *_, command = re.findall("To upload the run: (.*)", capsys.readouterr().out)
    assert command.count("offline-run") == 2

    environment = {name: value for name, value in os.environ.items() if "WANDB" not in name} | {
        "WANDB_BASE_URL": f"http://127.0.0.1:{server.server_port}",
        "WANDB_API_KEY": "a" * 40,
        "WANDB_ERROR_REPORTING": "false",
        "WANDB_CONFIG_DIR": str(tmp_path),
    }
    subprocess.run(
        [sys.executable, "-m", *shlex.split(command)], env=environment, check=True, timeout=120
    )
    rows = [json.loads(line) for line in server.history]
    assert [row["_step"] for row in rows] == list(range(len(rows)))
    assert [row["trainer/global_step"] for row in rows if "train/loss" in row] == list(range(10))
    assert server.projects - {None, PROJECT["name"]} == {"mine"}
