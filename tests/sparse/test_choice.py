"""How `auto` chooses a back end on a GPU.

Triton's kernels run on the GPU, or else in its interpreter. Where the kernels themselves are not
the subject, the much faster numba back end stands in for a GPU's.
"""

import pytest
import torch

from ringvox.sparse import choice, numba_backend

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def _small_check(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(choice, "_GPU_BACKENDS", ("numba",))
    monkeypatch.setattr(choice, "_CHECK_SIDE", 4)
    monkeypatch.setattr(choice, "_CHECK_CHANNELS", 16)
    monkeypatch.setattr(choice, "_CHECK_POINTS", 12)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "Test GPU")
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda _: False)


@pytest.fixture
def triton_device(monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setattr(choice, "_GPU_BACKENDS", ("triton", "numba"))
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def scale_result(monkeypatch, owner, name, factor):
    function = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: factor * function(*args))


def test_a_back_end_that_agrees_is_chosen_and_checked_only_once(capsys):
    assert choice.first_that_agrees(CPU) == "numba"
    assert choice.first_that_agrees(CPU) == "numba"
    printed = capsys.readouterr().err
    assert printed.count("Sparse back end: numba (numba agrees with torch).") == 2
    assert printed.count("Checking numba on Test GPU") == 1


def test_the_check_runs_inside_inference_mode_and_leaves_the_random_state_alone():
    state = torch.get_rng_state()
    with torch.inference_mode(), torch.autocast("cpu"):
        assert choice.first_that_agrees(CPU) == "numba"
    assert torch.equal(state, torch.get_rng_state())


def test_a_back_end_that_is_not_installed_is_passed_over(monkeypatch, capsys):
    monkeypatch.setattr(choice, "_GPU_BACKENDS", ("no_such_library", "numba"))
    assert choice.first_that_agrees(CPU) == "numba"
    assert "no_such_library is not installed" in capsys.readouterr().err


def test_a_back_end_with_a_wrong_gradient_is_refused(monkeypatch, capsys):
    scale_result(monkeypatch, numba_backend, "_weight_gradient", 1.05)
    assert choice.first_that_agrees(CPU) == "torch"
    assert "numba gave wrong results" in capsys.readouterr().err


def test_a_back_end_that_raises_is_named_and_tried_again_next_time(monkeypatch, capsys):
    with monkeypatch.context() as patch:
        patch.setattr(numba_backend, "_weight_gradient", lambda *_: 1 / 0)
        assert choice.first_that_agrees(CPU) == "torch"
    assert "numba failed: ZeroDivisionError" in capsys.readouterr().err
    assert choice.first_that_agrees(CPU) == "numba"


def test_a_cache_that_cannot_be_written_does_not_stop_the_choice(tmp_path):
    (tmp_path / "ringvox").write_text("a file in the folder's place")
    assert choice.first_that_agrees(CPU) == "numba"


def test_triton_passes_the_check_and_is_preferred(triton_device, capsys):
    assert choice.first_that_agrees(triton_device) == "triton", capsys.readouterr().err


def test_triton_is_refused_if_a_kernel_other_than_convolution_is_wrong(
    triton_device, monkeypatch, capsys
):
    from ringvox.sparse.backends.triton_backend import norm

    monkeypatch.setattr(choice, "_GPU_BACKENDS", ("triton",))
    monkeypatch.setattr(choice, "load_convolution", lambda _: choice.torch_backend.KERNELS)
    scale_result(monkeypatch, norm, "gradient_sums", 1.05)
    assert choice.first_that_agrees(triton_device) == "torch"
    assert "triton gave wrong results" in capsys.readouterr().err
