"""The choice between online and offline. No run is started, and the host is this machine."""

import os

import pytest
import wandb

from ringvox.training.run.tracking import choose_mode

KEY = "a" * 40


@pytest.mark.parametrize(
    ("environment", "netrc", "expected"),
    [
        ({}, "", "offline"),
        ({"WANDB_MODE": "online"}, "", "offline"),
        ({"WANDB_API_KEY": KEY}, "", "online"),
        ({}, f"machine localhost:9 login user password {KEY}", "online"),
        ({}, f"machine other.example login user password {KEY}", "offline"),
        ({"WANDB_API_KEY": KEY, "WANDB_MODE": "offline"}, "", "offline"),
        ({"WANDB_API_KEY": KEY, "WANDB_MODE": "disabled"}, "", "disabled"),
        ({"WANDB_API_KEY": "too short"}, "", "offline"),
    ],
)
def test_online_only_when_logged_in(environment, netrc, expected, tmp_path, monkeypatch):
    wandb.teardown()  # first, or the stopped service's address would be put back afterwards
    for name in [name for name in os.environ if name.startswith("WANDB_")]:
        monkeypatch.delenv(name)
    (tmp_path / "netrc").write_text(netrc)
    isolated = {
        "NETRC": str(tmp_path / "netrc"),
        "WANDB_CONFIG_DIR": str(tmp_path),
        "WANDB_BASE_URL": "http://localhost:9",
        "WANDB_ERROR_REPORTING": "false",
    }
    for name, value in (isolated | environment).items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(tmp_path)
    try:
        assert choose_mode() == expected
    finally:
        wandb.teardown()
