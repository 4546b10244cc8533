"""The command line of `ringvox export`."""

from argparse import ArgumentParser
from pathlib import Path

from ringvox.checkpoint.trust import TRUST, take_trust
from ringvox.inference.export import export

_COUNTED = {"labels": "points", "occupancy": "occupied voxels"}


def run(command: str, args: list[str]) -> None:
    """Parse the arguments, export the model, and print the proof's result."""
    parser = ArgumentParser(
        f"ringvox {command}",
        description="Write a model as one ONNX file, if that gives ringvox's labels.",
    )
    parser.add_argument("checkpoint", help="a checkpoint, or the name of a published model")
    parser.add_argument("--out", type=Path, required=True, help="the .onnx file to write")
    parser.add_argument("--scan", type=Path, help="for the proof; by default one is generated")
    parser.add_argument(TRUST, action="store_true", help="import the checkpoint's own classes")
    trusted, args = take_trust(args)
    options = parser.parse_args([TRUST, *args] if trusted else args)

    result = export(**vars(options))
    for note in result.notes:
        print(note)
    scan = options.scan or "a generated scan"
    print(
        f"onnxruntime took {1000 * result.seconds:,.0f} ms on {scan}, of {result.points:,} points."
    )
    for name, (same, total) in result.agreement.items():
        fraction = f" ({same / total:.2%})" if total else ""
        print(f"It gives ringvox's label to {same:,} of {total:,} {_COUNTED[name]}{fraction}.")
    inputs, outputs = ", ".join(result.inputs), ", ".join(result.outputs)
    print(f"Wrote {result.path}, which takes {inputs} and gives {outputs}.")
