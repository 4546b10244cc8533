"""W&B online, against a stand-in server that each test starts and can take down."""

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
from run_helpers import CHECKOUT, NO_VALIDATION, VALIDATE_ONE_FRAME, stop_early_in, wandb_ids

from ringvox.training import Task

API_KEY = "a" * 40
PROJECT = {"id": "p", "name": "p", "entity": {"id": "e", "name": "e"}}
STOP_AFTER_TWO_STEPS = stop_early_in("ring")
OFFLINE_LOGGER = ["--trainer.logger=WandbLogger", "--trainer.logger.offline=true"]


class StandInServer(ThreadingHTTPServer):
    """A W&B server on this machine, which keeps what one run and the dashboard send to it."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.address = f"127.0.0.1:{self.server_port}"
        self.down = False  # whether it answers every request with an error
        self.history = []  # the run's rows, as JSON
        self.ending = {}  # the run's exit code, and whether it was pre-empted
        self.projects = set()  # that the run was filed under
        self.views = {}  # saved workspaces, by id

    def logged_steps(self):
        """Return the training steps in the history, whose rows must be numbered without gaps."""
        rows = [json.loads(line) for line in self.history]
        assert [row["_step"] for row in rows] == list(range(len(rows)))
        return [row["trainer/global_step"] for row in rows if "train/loss" in row]


class Handler(BaseHTTPRequestHandler):
    """Answers the few GraphQL operations and file streams that W&B's client needs."""

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if self.server.down:
            return self.send_error(503)
        if self.headers["Content-Type"] != "application/json":
            return self.send_error(404)
        if self.headers["Content-Encoding"]:
            body = gzip.decompress(body)
        request = json.loads(body)
        for key in request.keys() & {"preempting", "exitcode"}:
            self.server.ending[key] = request[key]
        if lines := (request.get("files") or {}).get("wandb-history.jsonl"):
            self.server.history[lines["offset"] :] = lines["content"]
        operation = re.search(r"(?:query|mutation) (\w+)|$", request.get("query", ""))[1]
        answer = json.dumps({"data": self.answer(operation, request.get("variables"))}).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(answer)))
        self.end_headers()
        self.wfile.write(answer)

    def answer(self, operation, variables):
        """Return the data of the reply to one GraphQL operation."""
        history = self.server.history
        views = self.server.views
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
    """A stand-in server that W&B's client is pointed at and logged in to."""
    with StandInServer() as server:
        Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        wandb.teardown()  # so that W&B reads the environment again
        monkeypatch.delenv("WANDB_MODE")
        monkeypatch.setenv("WANDB_BASE_URL", f"http://{server.address}")
        monkeypatch.setenv("WANDB_API_KEY", API_KEY)
        monkeypatch.setenv("WANDB_CONFIG_DIR", str(tmp_path))
        monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
        yield server
        server.down = False
        wandb.teardown()
        server.shutdown()


@pytest.fixture
def fit(fit_seg):
    """A function that trains two epochs of two steps in the directory `run`."""
    short = ["--trainer.max_steps=4", "--data.epoch_size=4", VALIDATE_ONE_FRAME]
    return lambda *extra: fit_seg(*short, *extra)


def run_suggested_sync(server, printed):
    """Bring the server up, run the last `wandb sync` command that was printed, and return it."""
    server.down = False
    command = re.findall("To upload the run: (.*)", printed)[-1]
    environment = {name: value for name, value in os.environ.items() if name != "WANDB_SERVICE"}
    subprocess.run(
        [sys.executable, "-m", *shlex.split(command)], env=environment, check=True, timeout=120
    )
    return command


@pytest.mark.parametrize(
    ("environment", "netrc_host", "expected"),
    [
        ({}, None, "offline"),
        ({"WANDB_MODE": "online"}, None, "offline"),
        ({"WANDB_API_KEY": API_KEY}, None, "online"),
        ({}, "{server}", "online"),
        ({}, "other.example", "offline"),
        ({"WANDB_API_KEY": API_KEY, "WANDB_MODE": "offline"}, None, "offline"),
        ({"WANDB_API_KEY": API_KEY, "WANDB_MODE": "disabled"}, None, "disabled"),
        ({"WANDB_API_KEY": "too short"}, None, "offline"),
    ],
)
def test_a_run_is_online_only_if_the_user_is_logged_in(
    environment, netrc_host, expected, server, fit, monkeypatch
):
    monkeypatch.delenv("WANDB_API_KEY")
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    if netrc_host:
        host = netrc_host.format(server=server.address)
        Path("netrc").write_text(f"machine {host} login user password {API_KEY}")
    fit("--trainer.max_steps=1", NO_VALIDATION)
    assert bool(server.history) == (expected == "online")
    assert bool(wandb_ids("run")) == (expected == "offline")


def test_a_resumed_offline_run_syncs_as_one_history_to_the_user_s_own_project(server, fit, capsys):
    logger = [*OFFLINE_LOGGER, "--trainer.logger.project=mine"]
    fit(*logger, STOP_AFTER_TWO_STEPS)
    fit(*logger)
    assert not server.history
    command = run_suggested_sync(server, capsys.readouterr().out)
    assert command.count("offline-run") == 2
    assert server.logged_steps() == [0, 1, 2, 3]
    assert server.projects - {None, PROJECT["name"]} == {"mine"}


def test_a_run_resumed_while_the_server_is_down_joins_its_history_on_syncing(
    server, fit, capsys, monkeypatch
):
    fit(STOP_AFTER_TWO_STEPS)
    assert server.logged_steps() == [0, 1]
    assert "wandb sync" not in capsys.readouterr().out

    server.down = True
    with monkeypatch.context() as patch:
        patch.setenv("WANDB_INIT_TIMEOUT", "1")
        fit()
    printed = capsys.readouterr().out
    assert "cannot be reached" in printed
    assert "not logged" not in printed
    run_suggested_sync(server, printed)
    assert server.logged_steps() == [0, 1, 2, 3]


def test_a_run_resumed_online_says_how_to_sync_its_offline_part(server, fit, capsys):
    fit(*OFFLINE_LOGGER, STOP_AFTER_TWO_STEPS)
    capsys.readouterr()
    fit()
    run_suggested_sync(server, capsys.readouterr().out)
    assert sorted(server.logged_steps()) == [0, 1, 2, 3]


def test_a_run_ends_and_can_be_synced_if_the_server_goes_down_during_it(
    server, fit, capsys, monkeypatch
):
    def take_the_server_down(task):
        server.down = True

    with monkeypatch.context() as patch:
        patch.setenv("WANDB_FINISH_TIMEOUT", "1")
        patch.setattr(Task, "on_train_start", take_the_server_down)
        fit()
    assert not server.history
    run_suggested_sync(server, capsys.readouterr().out)
    assert server.logged_steps() == [0, 1, 2, 3]


def test_a_run_stopped_by_slurm_s_time_limit_is_marked_as_pre_empted(server, fit, monkeypatch):
    monkeypatch.setattr(Task, "on_train_epoch_end", lambda _: signal.raise_signal(signal.SIGUSR1))
    with pytest.raises(SystemExit, match="143"):
        fit()
    assert server.ending["preempting"]
    assert server.ending["exitcode"]


def test_running_the_dashboard_script_again_updates_its_workspaces(server, monkeypatch):
    pytest.importorskip("wandb_workspaces")
    monkeypatch.setattr(sys, "argv", ["dashboard.py", "e"])
    script = str(CHECKOUT / "scripts/dashboard.py")
    runpy.run_path(script, run_name="__main__")
    view = server.views["0"]
    view["spec"] = view["spec"].replace("val/miou", "val/outdated")
    runpy.run_path(script, run_name="__main__")
    assert len(server.views) == 3
    assert "val/miou" in server.views["0"]["spec"]
