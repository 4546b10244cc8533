"""All that it takes to build a model again and to feed it, without its data or its run."""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

from jsonargparse import ArgumentParser

from ringvox.models import Network
from ringvox.option_rules import already_vetted
from ringvox.options import Config, flatten, with_tuples
from ringvox.sensors import Conventions, Inputs, Provenance, Sensor
from ringvox.structures import LabelSpace, TaskName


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
        parts = with_tuples(stored)
        return cls(
            network=stored["network"],
            label_spaces={t: LabelSpace.from_plain(s) for t, s in stored["label_spaces"].items()},
            sensor=parts["sensor"] and Sensor(**parts["sensor"]),
            inputs=Inputs(**parts["inputs"]),
            conventions=Conventions(**parts["conventions"]),
            sweep_period=stored.get("sweep_period"),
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
        with already_vetted():
            network = construct([first, *others] if others else first)
        network.recorded_config = self.network
        return network


def _network_parser() -> ArgumentParser:
    parser = ArgumentParser(exit_on_error=False)
    parser.add_argument("--network", type=Callable[[LabelSpace], Network])
    return parser
