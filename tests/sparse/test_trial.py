"""How `auto` chooses on a GPU. Here numba's back end stands in for a GPU's own."""

import pytest
import torch

from ringvox.sparse import choice, numba_backend, trial

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def _as_on_a_gpu(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(trial, "_RIVALS", ("numba",))
    monkeypatch.setattr(trial, "_SIDE", 8)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "Test GPU")
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda _: True)
    monkeypatch.setattr(trial, "_seconds", lambda *_: 1.0 if choice._chosen == "numba" else 3.0)


def test_the_fastest_is_taken_and_remembered_and_draws_are_left_alone(monkeypatch, capsys):
    state = torch.get_rng_state()
    with torch.inference_mode(), torch.autocast("cpu"):
        assert trial.fastest_that_agrees(CPU) == "numba"
    assert torch.equal(state, torch.get_rng_state()) and choice._chosen == "auto"
    monkeypatch.delattr(trial, "_outcomes")
    assert trial.fastest_that_agrees(CPU) == "numba"
    assert capsys.readouterr().err.count("back end: numba (torch took 3.0x as long)") == 2


def test_a_wrong_gradient_loses_however_fast(monkeypatch, capsys):
    correlate = numba_backend._correlate
    monkeypatch.setattr(numba_backend, "_correlate", lambda *args: 1.05 * correlate(*args))
    assert trial.fastest_that_agrees(CPU) == "torch"
    assert "numba gave wrong results" in capsys.readouterr().err


def test_one_that_fails_is_named_and_tried_again_next_time(monkeypatch, capsys):
    with monkeypatch.context() as patch:
        patch.setattr(numba_backend, "_correlate", lambda *_: 1 / 0)
        assert trial.fastest_that_agrees(CPU) == "torch"
    assert "numba failed: ZeroDivisionError" in capsys.readouterr().err
    assert trial.fastest_that_agrees(CPU) == "numba"
