"""The threads of `label`: one that reads scans, and one for each copy of the model."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from itertools import count
from typing import TypeVar

import torch

from ringvox.inference.predictor import Predictor
from ringvox.pipeline import Worker, has_spare_cores

_Result = TypeVar("_Result")

_SCANS_FOR_A_GPU = 50  # fewer would not repay the second or two that one more GPU takes to start


class Workers(ExitStack):
    """Shares a model's forward passes among devices, while another thread reads the next scans.

    A CPU counts as two devices with half of its threads each, since a pass has serial parts. If
    torch is kept to one thread, it does everything in turn.

    Args:
        spare_devices: The other GPUs that may each get a copy of the model.
    """

    def __init__(self, predictor: Predictor, spare_devices: Sequence[str] = ()) -> None:
        super().__init__()
        self._predictor = predictor
        self._spare_devices = list(spare_devices)
        self._on_cpu = torch.device(predictor.device).type == "cpu"
        self._threaded = has_spare_cores() or not self._on_cpu
        self._half = max(torch.get_num_threads() // 2, 1)
        self.reader = self.enter_context(Worker(self._threaded, torch_threads=1))
        self._models: list[tuple[Worker, Predictor]] = []
        self._turns = count()
        self._expected = 0

    @property
    def in_flight(self) -> int:
        """How many scans to begin before the first is finished, so that no thread is idle."""
        return len(self._models) + 2 if self._threaded and self._expected > 1 else 0

    def expect(self, scans: int) -> list[str]:
        """Start as many models as these further scans repay. Return notes for the user."""
        self._expected += scans
        if self._on_cpu:
            # A subclass may keep state in its forward pass, so only our own networks run twice.
            shared = self._threaded and self._expected > 1 and self._predictor.is_builtin
            if len(self._models) < 1 + shared:
                self._models = []
                for _ in range(1 + shared):
                    worker = Worker(self._threaded, self._half if shared else None)
                    self._models.append((self.enter_context(worker), self._predictor))
            return []

        notes = []
        self._models = self._models or [(self.enter_context(Worker()), self._predictor)]
        while self._spare_devices and self._expected > _SCANS_FOR_A_GPU * len(self._models):
            device = self._spare_devices.pop(0)
            try:
                self._models.append((self.enter_context(Worker()), self._predictor.copy_on(device)))
                notes.append(f"{device} shares the scans.")
            except RuntimeError as error:  # another job may fill it
                notes.append(f"{device} is not used: {str(error).splitlines()[0]}")
        return notes

    def submit(self, job: Callable[[Predictor], _Result]) -> Future[_Result]:
        """Queue a job for the next model in turn."""
        worker, predictor = self._models[next(self._turns) % len(self._models)]
        return worker.submit(job, predictor)
