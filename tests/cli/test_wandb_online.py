"""W&B online, against a stand-in server on this machine that can go down."""

import gzip
import json
import os
import re
import runpy
import shlex
import signal
import subprocess
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Thread

import pytest
import wandb

from ringvox.training import Task
from ringvox.training.run import tracking

PROJECT = {"id": "p", "name": "p", "entity": {"id": "e", "name": "e"}}
STOP_IN_R = "{class_path: EarlyStopping, init_args: {monitor: train/stage, mode: max, stopping_threshold: 0}}"  # noqa: E501


class Handler(BaseHTTPRequestHandler):
    """Keeps one run's history and fate, the projects that it was filed under, and saved views."""

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if self.server.down:
            return self.send_error(503)
        if self.headers["Content-Type"] != "application/json":
            return self.send_error(404)
        request = json.loads(gzip.decompress(body) if self.headers["Content-Encoding"] else body)
        self.server.fate |= {k: request[k] for k in request.keys() & {"preempting", "exitcode"}}
        if lines := (request.get("files") or {}).get("wandb-history.jsonl"):
            self.server.history[lines["offset"] :] = lines["content"]
        operation = re.search(r"(?:query|mutation) (\w+)|$", request.get("query", ""))[1]
        answer = json.dumps({"data": self.answer(operation, request.get("variables"))}).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(answer)))
        self.end_headers()
        self.wfile.write(answer)

    def answer(self, operation, variables):
        history, views = self.server.history, self.server.views
        run = {"id": "r", "config": "{}", "historyLineCount": len(history)}
        match operation:
            case "UpsertBucket":
                self.server.projects.add(variables["project"])
                run |= {"name": variables["name"], "project": PROJECT}
                return {"upsertBucket": {"bucket": run}}
            case "RunResumeStatus":
                run |= {"historyTail": json.dumps(history[-1:]), "eventsTail": "[]"}
                run |= {"summaryMetrics": "{}", "wandbConfig": '{"t": {}}'}
                run |= {"logLineCount": 0, "eventsLineCount": 0, "name": variables["name"]}
                return {"model": PROJECT | {"bucket": run if history else None}}
            case "CreateRunFiles":
                return {"createRunFiles": {"runID": "r", "uploadHeaders": [], "files": []}}
            case "UpsertView2":  # only an id makes it an update
                key = variables.get("id") or str(len(views))
                views[key] = variables | {"id": key}
                return {"upsertView": {"view": views[key]}}
            case "View":
                named = (view for view in views.values() if view["name"] == variables["viewName"])
                return {"project": {"allViews": {"edges": [{"node": view} for view in named]}}}
        return {"viewer": {"id": "u", "entity": "e", "username": "e", "teams": {"edges": []}}}

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch, tmp_path):
    """The user is logged in to it. A run waits only briefly for it."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server, monkeypatch.context() as patch:
        vars(server).update(history=[], projects=set(), views={}, fate={}, down=False)
        Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        wandb.teardown()
        patch.delenv("WANDB_MODE")
        patch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{server.server_port}")
        patch.setenv("WANDB_API_KEY", "a" * 40)
        patch.setenv("WANDB_CONFIG_DIR", str(tmp_path))
        patch.setenv("NETRC", str(tmp_path / "netrc"))
        yield server
        server.down = False
        wandb.teardown()
        server.shutdown()


@pytest.fixture
def fit(ringvox, options):
    return lambda *extra: ringvox("fit", *options["seg"], "--run_dir=run", *extra)


def sync(server, printed):
    """Run the last command that was printed, and return it."""
    server.down = False
    *_, command = re.findall("To upload the run: (.*)", printed)
    environment = {name: value for name, value in os.environ.items() if name != "WANDB_SERVICE"}
    subprocess.run(
        [sys.executable, "-m", *shlex.split(command)], env=environment, check=True, timeout=120
    )
    return command


def logged_steps(server):
    rows = [json.loads(line) for line in server.history]
    assert [row["_step"] for row in rows] == list(range(len(rows)))
    return [row["trainer/global_step"] for row in rows if "train/loss" in row]


def test_offline_parts_are_one_history_in_the_user_s_own_project(server, fit, capsys):
    own = ["--trainer.logger=WandbLogger", "--trainer.logger.project=mine"]
    own.append("--trainer.logger.offline=true")
    fit(*own, f"--trainer.callbacks={STOP_IN_R}")
    fit(*own)
    assert not server.history and sync(server, capsys.readouterr().out).count("offline-run") == 2
    assert logged_steps(server) == list(range(10))
    assert server.projects - {None, PROJECT["name"]} == {"mine"}


def test_a_run_resumed_out_of_the_server_s_reach_is_joined_later(server, fit, capsys, monkeypatch):
    fit(f"--trainer.callbacks={STOP_IN_R}")
    assert logged_steps(server) == list(range(4)) and "wandb sync" not in capsys.readouterr().out
    server.down = True
    monkeypatch.setattr(tracking, "_START_PATIENCE", 1.0)
    fit()
    printed = capsys.readouterr().out
    assert "cannot be reached" in printed and "not logged" not in printed
    sync(server, printed)
    assert logged_steps(server) == list(range(10))


def test_a_run_that_goes_online_names_its_offline_part(server, fit, capsys):
    offline = "--trainer.logger=WandbLogger", "--trainer.logger.offline=true"
    fit(*offline, f"--trainer.callbacks={STOP_IN_R}")
    capsys.readouterr()
    fit()
    sync(server, capsys.readouterr().out)
    assert sorted(logged_steps(server)) == list(range(10))


def test_a_run_ends_though_the_network_has_gone_down(server, fit, capsys, monkeypatch):
    monkeypatch.setattr(tracking, "_FINISH_PATIENCE", 1.0)
    monkeypatch.setattr(Task, "on_train_start", lambda _: setattr(server, "down", True))
    fit()
    assert not server.history
    sync(server, capsys.readouterr().out)
    assert logged_steps(server) == list(range(10))


def test_a_run_at_slurm_s_time_limit_is_pre_empted(server, fit, monkeypatch):
    monkeypatch.setattr(Task, "on_train_epoch_end", lambda _: signal.raise_signal(signal.SIGUSR1))
    with pytest.raises(SystemExit, match="143"):
        fit()
    assert server.fate["preempting"] and server.fate["exitcode"]


def test_the_dashboard_is_updated_and_not_duplicated(server, monkeypatch):
    pytest.importorskip("wandb_workspaces")
    monkeypatch.setattr(sys, "argv", ["dashboard.py", "e"])
    script = str(Path(__file__).parents[2] / "scripts/dashboard.py")
    runpy.run_path(script, run_name="__main__")
    view = server.views["0"]
    view["spec"] = view["spec"].replace("val/miou", "val/outdated")
    runpy.run_path(script, run_name="__main__")
    assert len(server.views) == 3 and "val/miou" in server.views["0"]["spec"]
