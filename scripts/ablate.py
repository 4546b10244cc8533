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
from argparse import ArgumentParser, Namespace
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from ringvox.errors import ConfigError, RingvoxError
from ringvox.io.documents import read_yaml
from ringvox.metrics.report import Metrics, caveats, read_metrics
from ringvox.task_names import TaskName, subfolder
from ringvox.viz.charts import write_charts

VARIANT_NAME = re.compile(r"\w[\w.+-]*")  # it becomes part of a folder's name
SCORE_TITLES = {"miou": "mIoU", "iou": "IoU"}

RunMetrics = dict[TaskName, Metrics]


def read_variants(path: Path, only: list[str] | None) -> dict[str, list[str]]:
    """Read the command-line options of each variant in a YAML file, or of those in `only`."""
    variants = read_yaml(path)
    if not isinstance(variants, dict) or not all(
        isinstance(name, str) and VARIANT_NAME.fullmatch(name) and isinstance(options, dict)
        for name, options in variants.items()
    ):
        raise ConfigError(f"{path} must hold lines like `plain-name: {{some.option: value}}`.")
    chosen = {}
    for name in only or variants:
        if name not in variants:
            raise ConfigError(f"{path} has no variant {name}. It has: {', '.join(variants)}.")
        chosen[name] = [
            f"--{option}={value if isinstance(value, str) else json.dumps(value)}"
            for option, value in variants[name].items()
        ]
    return chosen


def train_run(out: Path, name: str, seed: int, args: list[str], threads: int | None) -> RunMetrics:
    """Train one variant with one seed in a process of its own, and return its metrics by task.

    A finished run is not repeated, and an interrupted one resumes.
    """
    run = out / f"{name}-seed{seed}"
    run.mkdir(parents=True, exist_ok=True)
    args = [*args, f"--seed_everything={seed}"]
    args_file = run / "arguments.json"
    finished_marker = run / "finished"
    log = run / "output.log"

    has_checkpoint = (run / "checkpoints" / "last.ckpt").exists()
    if has_checkpoint and not (args_file.exists() and json.loads(args_file.read_text()) == args):
        raise ConfigError(f"{run} was trained with other options. Give another --out.")
    if not finished_marker.exists():
        print(f"Training {run.name}; its output is in {log}", file=sys.stderr)
        args_file.write_text(json.dumps(args))
        command = [sys.executable, "-m", "ringvox", "fit", *args, f"--run_dir={run}"]
        environment = os.environ | {"WANDB_RUN_GROUP": out.resolve().name, "WANDB_JOB_TYPE": name}
        if threads:
            environment["OMP_NUM_THREADS"] = str(threads)
        with log.open("a") as output:
            result = subprocess.run(command, env=environment, stdout=output, stderr=output)
        if result.returncode or not (run / "metrics.json").exists():
            raise RingvoxError(f"{run.name} ended without a score. The end of {log} says why.")
        finished_marker.touch()
    return read_metrics(run)


def train_all(
    variants: dict[str, list[str]], seeds: list[int], out: Path, jobs: int
) -> dict[str, list[RunMetrics]]:
    """Train every variant with every seed, `jobs` at a time. Return each one's metrics by seed."""
    threads = None
    if jobs > 1:
        threads = max((os.cpu_count() or 1) // jobs, 1)
    results: dict[str, list[RunMetrics]] = {name: [] for name in variants}
    pool = ThreadPoolExecutor(max(jobs, 1))
    try:
        runs = [
            (name, pool.submit(train_run, out, name, seed, args, threads))
            for seed in seeds
            for name, args in variants.items()
        ]
        for name, run in runs:
            results[name].append(run.result())
    finally:
        pool.shutdown(cancel_futures=True)
    return results


def mean_over_seeds(values: list[Any]) -> Any:
    """Merge several seeds' metrics: scores are averaged, and the rest comes from the first seed."""
    if isinstance(values[0], dict):
        return {key: mean_over_seeds([value[key] for value in values]) for key in values[0]}
    scores = [value for value in values if isinstance(value, float)]
    return statistics.mean(scores) if scores else values[0]


def mean_and_deviation(values: list[float]) -> str:
    """Format the mean of `values`, and their sample standard deviation if there are several."""
    text = f"{statistics.mean(values):.1f}"
    if len(values) > 1:
        text += f" ± {statistics.stdev(values):.1f}"
    return text


def markdown_table(results: dict[str, list[Metrics]]) -> str:
    """Tabulate one task's scores in percent, from each variant's metrics by seed."""
    first = next(iter(results.values()))[0]
    columns = {key: title for key, title in SCORE_TITLES.items() if key in first}
    header = ["variant", *columns.values(), "mIoU by seed"]
    rows = [header, ["---"] * len(header)]
    for name, runs in results.items():
        percent = {key: [100 * (run[key] or 0) for run in runs] for key in columns}
        by_seed = ", ".join(f"{value:.1f}" for value in percent["miou"])
        rows.append([name, *map(mean_and_deviation, percent.values()), by_seed])
    lines = [f"| {' | '.join(row)} |" for row in rows]

    frames = f"{first['frames']:,} of {first['expected_frames']:,} frames"
    marks = dict.fromkeys(mark.upper() for runs in results.values() for mark in caveats(runs[0]))
    return "\n".join([*lines, "", f"Last checkpoints, on {', '.join([frames, *marks])}."])


def write_report(results: dict[str, list[RunMetrics]], out: Path) -> str:
    """Write each task's charts and `results.md` under `out`, and return that file's text."""
    tasks = dict.fromkeys(task for runs in results.values() for task in runs[0])
    sections = []
    for task in tasks:
        task_results = {
            name: [run[task] for run in runs] for name, runs in results.items() if task in runs[0]
        }
        means = {name: mean_over_seeds(runs) for name, runs in task_results.items()}
        write_charts(means, out / subfolder(task, tasks))
        if len(tasks) > 1:
            sections.append(f"## {task}")
        sections.append(markdown_table(task_results))
    text = "\n\n".join(sections)
    (out / "results.md").write_text(text + "\n", encoding="utf-8")
    return text


def parse_arguments(argv: list[str]) -> tuple[Namespace, list[str]]:
    """Return this script's own options, and the words after `--`, which are for `ringvox fit`."""
    parser = ArgumentParser(usage=__doc__)
    parser.add_argument("variants", type=Path, help="a YAML file that maps names to options")
    parser.add_argument("--only", nargs="+", help="the variants to run; by default, all")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--out", type=Path, required=True, help="the folder for all the runs")
    parser.add_argument("--jobs", type=int, default=1, help="runs at once, sharing the CPU's cores")
    separator = argv.index("--") if "--" in argv else len(argv)
    return parser.parse_args(argv[:separator]), argv[separator + 1 :]


def main(argv: list[str]) -> None:
    options, fit_options = parse_arguments(argv)
    variants = read_variants(options.variants, options.only)
    variants = {name: fit_options + own_options for name, own_options in variants.items()}
    results = train_all(variants, sorted(set(options.seeds)), options.out, options.jobs)
    print(write_report(results, options.out))


if __name__ == "__main__":
    try:
        main(sys.argv[1:])
    except RingvoxError as error:
        sys.exit(f"error: {error}")
