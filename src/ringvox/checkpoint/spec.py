"""The description of a model that a checkpoint stores beside its weights."""

import json
from collections.abc import Callable, Mapping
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
    """Everything needed to rebuild a network and feed it, without its dataset or its run.

    It inherits the sensor, input options and file conventions of the training data.
    """

    network: Config  # its class and every option
    label_spaces: dict[TaskName, LabelSpace]

    @classmethod
    def of(cls, network: Network, frames: Provenance) -> Self:
        """Describe a network that was trained on frames of this provenance."""
        own: Config = {"network": network.recorded_config, "label_spaces": network.label_spaces}
        return cls(**vars(frames) | own)

    @classmethod
    def from_plain(cls, stored: Config) -> Self:
        """Rebuild a spec from the plain data that `options.plain` made of it."""
        parts = with_tuples(stored)
        return cls(
            network=stored["network"],
            label_spaces={t: LabelSpace.from_plain(s) for t, s in stored["label_spaces"].items()},
            sensor=parts["sensor"] and Sensor(**parts["sensor"]),
            inputs=Inputs(**parts["inputs"]),
            conventions=Conventions(**parts["conventions"]),
            sweep_period=stored.get("sweep_period"),
        )

    def predicts_like(self, label_spaces: Mapping[TaskName, LabelSpace]) -> bool:
        """Tell whether the model has the same classes and grid for each of these tasks."""
        own = self.label_spaces
        return all(t in own and space.predicts_like(own[t]) for t, space in label_spaces.items())

    def differences(self, network: Network) -> list[str]:
        """Name the options in which `network` differs from this spec, of those that both record."""
        ours = flatten(self.network.get("init_args", {}))
        theirs = flatten(network.recorded_config.get("init_args", {}))
        shared = (name for name in ours if name in theirs and not name.endswith("class_path"))
        names = [name for name in shared if ours[name] != theirs[name]]
        return names if self.predicts_like(network.label_spaces) else [*names, "label_space"]

    def with_every_option(self) -> Self:
        """Write out today's defaults, so that the model stays the same when they change."""
        parser = _network_parser()
        dumped = parser.dump(
            parser.parse_object({"network": self.network}), "json", skip_unset=False
        )
        return replace(self, network=json.loads(dumped)["network"])

    def build(self) -> Network:
        """Build the network with new weights. This imports each class that the spec names."""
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
