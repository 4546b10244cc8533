"""All that it takes to build a model again and to feed it, without its data or its run."""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

from jsonargparse import ArgumentParser

from ringvox.models import Network
from ringvox.options import Config, flatten
from ringvox.sensors import Conventions, Inputs, Provenance, Sensor
from ringvox.structures import Grid, LabelSpace, TaskName


@dataclass(frozen=True, kw_only=True)
class ModelSpec(Provenance):
    """With the sensor, inputs and conventions of the frames that it was trained on."""

    network: Config  # its class and every option
    label_spaces: dict[TaskName, LabelSpace]

    @classmethod
    def of(cls, network: Network, frames: Provenance) -> Self:
        own: Config = {"network": network.recorded_config, "label_spaces": network.label_spaces}
        return cls(**vars(frames) | own)

    @classmethod
    def from_plain(cls, stored: Config) -> Self:
        """The inverse of `options.plain`."""
        parts = _with_tuples(stored)
        return cls(
            network=stored["network"],
            label_spaces={
                task: LabelSpace(**space | {"grid": space["grid"] and Grid(**space["grid"])})
                for task, space in parts["label_spaces"].items()
            },
            sensor=parts["sensor"] and Sensor(**parts["sensor"]),
            inputs=Inputs(**parts["inputs"]),
            conventions=Conventions(**parts["conventions"]),
        )

    def differences(self, network: Network) -> list[str]:
        """The options that both record and that differ, and any label space that does."""
        ours, theirs = (
            flatten(each.get("init_args", {})) for each in (self.network, network.recorded_config)
        )
        shared = (name for name in ours if name in theirs and not name.endswith("class_path"))
        spaces = zip(self.label_spaces.values(), network.label_spaces.values(), strict=False)
        alike = all(saved.predicts_like(own) for saved, own in spaces)
        return [name for name in shared if ours[name] != theirs[name]] + ["label_space"] * (
            not alike
        )

    def with_every_option(self) -> Self:
        """Today's defaults written out, so that it stays the same model when they change."""
        parser = _network_parser()
        dumped = parser.dump(
            parser.parse_object({"network": self.network}), "json", skip_unset=False
        )
        return replace(self, network=json.loads(dumped)["network"])

    def build(self) -> Network:
        """With new weights. It imports each class that it names."""
        parser = _network_parser()
        construct = parser.instantiate(parser.parse_object({"network": self.network})).network
        first, *others = self.label_spaces.values()
        network = construct([first, *others] if others else first)
        network.recorded_config = self.network
        return network


def _network_parser() -> ArgumentParser:
    parser = ArgumentParser(exit_on_error=False)
    parser.add_argument("--network", type=Callable[[LabelSpace], Network])
    return parser


def _with_tuples(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _with_tuples(part) for key, part in value.items()}
    return tuple(map(_with_tuples, value)) if isinstance(value, list) else value
