"""Train a list of variants over several seeds, and print the mean and spread of their scores.

    python scripts/ablate.py scripts/ablations/rapid_seg.yaml --only unet ring \\
        --out runs/ablation -- -c seg/semantickitti-cpu --data.root DIR

Everything after `--` goes to `ringvox fit`. The same command again carries on where it stopped.
In W&B the runs share a group, and each variant is a job type in it.
"""

import json
import os
import re
import statistics
import subprocess
import sys
from argparse import ArgumentParser
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from ringvox.errors import ConfigError, RingvoxError
from ringvox.io.documents import read_yaml
from ringvox.metrics.report import Metrics, caveats, read_metrics
from ringvox.task_names import TaskName, subfolder
from ringvox.viz.charts import write_charts


def read_variants(path: Path, only: list[str] | None) -> dict[str, list[str]]:
    """Each variant's name, and its command-line options."""
    listed = read_yaml(path)
    if not isinstance(listed, dict) or not all(
        isinstance(name, str) and re.fullmatch(r"\w[\w.+-]*", name) and isinstance(options, dict)
        for name, options in listed.items()
    ):
        raise ConfigError(f"{path} must hold lines like `plain-name: {{some.option: value}}`.")
    if unknown := [name for name in only or [] if name not in listed]:
        raise ConfigError(f"{path} has no variant {unknown[0]}. It has: {', '.join(listed)}.")
    return {
        name: [
            f"--{key}={value if isinstance(value, str) else json.dumps(value)}"
            for key, value in listed[name].items()
        ]
        for name in only or listed
    }


def train(
    out: Path, name: str, seed: int, args: list[str], threads: int | None
) -> dict[TaskName, Metrics]:
    """One run's metrics. A finished run is not repeated, and an interrupted one resumes."""
    run = out / f"{name}-seed{seed}"
    run.mkdir(parents=True, exist_ok=True)
    args = [*args, f"--seed_everything={seed}"]
    record, finished, log = run / "arguments.json", run / "finished", run / "output.log"
    last = run / "checkpoints" / "last.ckpt"
    if last.exists() and not (record.exists() and json.loads(record.read_text()) == args):
        raise ConfigError(f"{run} was trained with other options. Give another --out.")
    if not finished.exists():
        print(f"Training {run.name}; its output is in {log}", file=sys.stderr)
        record.write_text(json.dumps(args))
        command = [sys.executable, "-m", "ringvox", "fit", *args, f"--run_dir={run}"]
        environment = os.environ | {"WANDB_RUN_GROUP": out.resolve().name, "WANDB_JOB_TYPE": name}
        environment |= {"OMP_NUM_THREADS": str(threads)} if threads else {}
        with log.open("a") as output:
            result = subprocess.run(command, env=environment, stdout=output, stderr=output)
        if result.returncode or not (run / "metrics.json").exists():
            raise RingvoxError(f"{run.name} ended without a score. The end of {log} says why.")
        finished.touch()
    return read_metrics(run)


def mean_of(values: list[Any]) -> Any:
    """The seeds' metrics as one run's: each score's mean, and the rest as it is."""
    if isinstance(values[0], dict):
        return {key: mean_of([value[key] for value in values]) for key in values[0]}
    scores = [value for value in values if isinstance(value, float)]
    return statistics.mean(scores) if scores else values[0]


def table(results: dict[str, list[dict[str, Any]]]) -> str:
    """Markdown, in percent: the mean, the sample standard deviation, and each seed's mIoU."""
    first = next(iter(results.values()))[0]
    columns = {key: title for key, title in (("miou", "mIoU"), ("iou", "IoU")) if key in first}

    def summary(values: list[float]) -> str:
        spread = f" ± {statistics.stdev(values):.1f}" if len(values) > 1 else ""
        return f"{statistics.mean(values):.1f}{spread}"

    rows = [["variant", *columns.values(), "mIoU by seed"], ["---"] * (len(columns) + 2)]
    for name, runs in results.items():
        percent = {key: [100 * (run[key] or 0) for run in runs] for key in columns}
        by_seed = ", ".join(f"{value:.1f}" for value in percent["miou"])
        rows.append([name, *map(summary, percent.values()), by_seed])
    frames = f"{first['frames']:,} of {first['expected_frames']:,} frames"
    marks = dict.fromkeys(mark.upper() for runs in results.values() for mark in caveats(runs[0]))
    note = f"Last checkpoints, on {', '.join([frames, *marks])}."
    return "\n".join([*(f"| {' | '.join(row)} |" for row in rows), "", note])


def main(argv: list[str]) -> None:
    parser = ArgumentParser(usage=__doc__)
    parser.add_argument("variants", type=Path, help="a YAML file that maps names to options")
    parser.add_argument("--only", nargs="+", help="the variants to run; by default, all")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--out", type=Path, required=True, help="the folder for all the runs")
    parser.add_argument("--jobs", type=int, default=1, help="runs at once, sharing the CPU's cores")
    cut = argv.index("--") if "--" in argv else len(argv)
    options, shared = parser.parse_args(argv[:cut]), argv[cut + 1 :]
    variants, seeds = read_variants(options.variants, options.only), sorted(set(options.seeds))
    threads = max((os.cpu_count() or 1) // options.jobs, 1) if options.jobs > 1 else None

    pool = ThreadPoolExecutor(max(options.jobs, 1))
    try:
        runs = {
            (name, seed): pool.submit(train, options.out, name, seed, shared + own, threads)
            for seed in seeds
            for name, own in variants.items()
        }
        scores = {key: run.result() for key, run in runs.items()}
    finally:
        pool.shutdown(cancel_futures=True)
    tasks, tables = dict.fromkeys(task for run in scores.values() for task in run), []
    for task in tasks:
        names = [name for name in variants if task in scores[name, seeds[0]]]
        results = {name: [scores[name, seed][task] for seed in seeds] for name in names}
        folder = subfolder(task, tasks)
        write_charts({name: mean_of(runs) for name, runs in results.items()}, options.out / folder)
        tables.append(f"## {task}\n\n" * bool(folder) + table(results))
    text = "\n\n".join(tables)
    (options.out / "results.md").write_text(text + "\n", encoding="utf-8")
    print(text)


if __name__ == "__main__":
    try:
        main(sys.argv[1:])
    except RingvoxError as error:
        sys.exit(f"error: {error}")
