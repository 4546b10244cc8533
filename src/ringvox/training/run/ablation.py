"""`ringvox ablate`: trains a list of variants over several seeds, and tabulates their scores."""

import logging
import os
import re
import shlex
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from queue import SimpleQueue
from typing import NamedTuple

import torch

from ringvox.checkpoint.upgrade import upgrade_config
from ringvox.errors import ConfigError, RingvoxError
from ringvox.io.documents import read_yaml
from ringvox.io.files import write_file, writing_to
from ringvox.metrics.tables import summary_table
from ringvox.options import Config
from ringvox.recipes import ABLATIONS, SLURM_TEMPLATE, find_built_in
from ringvox.training.run.command import RingvoxCLI
from ringvox.training.run.compare import (
    RunMetrics,
    by_subfolder,
    changed_options,
    group_seeds,
    read_run,
    write_comparison,
)
from ringvox.training.run.directory import RunDirectory
from ringvox.training.run.sources import CommandLine, Sources, option_words
from ringvox.training.run.user_code import describe_changes

_VARIANT_NAME = re.compile(r"\w[\w.+-]*")  # it becomes part of a folder's name
_FINISHED = "finished"  # the file that marks a run as complete


class Variant(NamedTuple):
    """One row of an ablation."""

    title: str
    words: list[str]  # its options, as on the command line


@dataclass(frozen=True)
class _Trial:
    """One variant's run with one seed."""

    name: str
    path: Path
    words: list[str]  # all the arguments of `ringvox fit`
    config: Config  # every option that they resolve to

    @property
    def finished(self) -> bool:
        return (self.path / _FINISHED).exists()

    @property
    def environment(self) -> dict[str, str]:
        """The variables that put the study's runs into one W&B group."""
        return {"WANDB_RUN_GROUP": self.path.parent.name, "WANDB_JOB_TYPE": self.name}

    @property
    def gpus(self) -> int:
        """The number of GPUs that the run takes."""
        trainer = self.config["trainer"]
        if trainer["accelerator"] == "cpu":
            return 0
        if not str(trainer["devices"]).isdecimal():
            raise ConfigError("Give --trainer.devices as the number of GPUs for each run.")
        return int(trainer["devices"])


def ablate(
    variants: str | Path,
    out: str | Path,
    fit_options: Sequence[str],
    *,
    only: Sequence[str] | None = None,
    seeds: Sequence[int] = (0, 1, 2),
    jobs: int | None = None,
    slurm: bool = False,
) -> str:
    """Train variants over several seeds, and write their tables, as `ringvox ablate` does.

    A finished run is not repeated, and an interrupted one resumes. The tables have every finished
    run in `out` of any variant in the list.

    Args:
        variants: A YAML file that maps names to options; or `rapid_seg`, `pvp` or `joint`.
        out: The folder for all the runs and the tables.
        fit_options: The arguments of `ringvox fit` for every run, such as `["-c", "seg/sample"]`.
        only: The variants to train. By default they all are.
        seeds: The seeds to train each variant with.
        jobs: How many runs train at once. By default there is one for each GPU, or one on a CPU.
        slurm: Train nothing, and write the unfinished runs as a Slurm array, `out/array.sbatch`.

    Returns:
        The summary table in Markdown, as in `out/results.md`; empty if no run has finished.
    """
    path = find_built_in(variants, ABLATIONS, "list of variants")
    listed = read_variants(path)
    if unknown := set(only or ()) - listed.keys():
        raise ConfigError(f"{path} has no variant {min(unknown)}. It has: {', '.join(listed)}.")
    if jobs is not None and (jobs < 1 or slurm):
        raise ConfigError("Give --jobs as 1 or more, and only without --slurm.")
    out = Path(out).expanduser().absolute()

    @cache
    def trial(name: str, seed: int) -> _Trial:
        return _plan(name, seed, [*fit_options, *listed[name].words], out)

    trials = [trial(name, s) for s in sorted(set(seeds)) for name in dict.fromkeys(only or listed)]
    for each in trials:
        if changed := _changed_options(each):
            raise ConfigError(
                f"{each.path} was trained with other options: {changed}. Give another --out."
            )
    due = [each for each in trials if not each.finished]
    failures = []
    if due and slurm:
        script = out / "array.sbatch"
        write_file(script, _slurm_array(due))
        print(
            f"Next: {shlex.join(['sbatch', str(script)])}; then this command again, for the tables."
        )
    elif due:
        failures = _train_all(due, jobs)

    rows: dict[str, list[RunMetrics]] = {}
    for name, variant in listed.items():
        runs = {out / f"{name}-seed{seed}": seed for seed in _finished_seeds(out, name)}
        scores = {run: _marked_scores(run, partial(trial, name, runs[run])) for run in runs}
        groups = group_seeds(scores)
        for group in groups:  # several, if the options or the code changed between seeds
            which = f" (seed {', '.join(str(runs[run]) for run in group)})"
            title = variant.title + which if len(groups) > 1 else variant.title
            rows[title] = [scores[run] for run in group]
    summary = _write_results(rows, out) if rows else ""
    if failures:
        raise RingvoxError(" ".join(failures))
    return summary


def read_variants(path: Path) -> dict[str, Variant]:
    """Read each variant's title and options from a YAML file, by the variant's name."""
    document = read_yaml(path, unique_keys=True)
    if not isinstance(document, dict) or not document:
        raise ConfigError(f"{path} must hold lines like `plain-name: {{some.option: value}}`.")
    variants: dict[str, Variant] = {}
    for name, options in document.items():
        if not _VARIANT_NAME.fullmatch(str(name)) or not isinstance(options, dict | None):
            raise ConfigError(f"In {path}, write {name} like `plain-name: {{some.option: value}}`.")
        options = dict(options or {})
        title = str(options.pop("title", name))
        if title in (other.title for other in variants.values()):
            raise ConfigError(f"{path} has two rows called {title}. Give one another title.")
        variants[str(name)] = Variant(title, option_words(options))
    return variants


def _plan(name: str, seed: int, words: list[str], out: Path) -> _Trial:
    """Resolve one run's options, so that a mistake shows before anything is trained."""
    path = out / f"{name}-seed{seed}"
    if own := CommandLine.parse(words).option_names() & {"seed_everything", "run_dir"}:
        raise ConfigError(f"ablate sets --{min(own)} itself. Give --seeds and --out.")
    words = [*words, f"--seed_everything={seed}", f"--run_dir={path}"]
    logging.disable(logging.INFO)  # Lightning announces each seed
    try:
        config = RingvoxCLI(Sources.read("fit", CommandLine.parse(words))).resolved.config
    except ConfigError as error:
        raise ConfigError(f"In the variant {name}, which --only can leave out: {error}") from None
    finally:
        logging.disable(logging.NOTSET)
    return _Trial(name, path, words, config)


def _changed_options(trial: _Trial) -> str:
    """Name the options in which a run that has begun differs from the trial."""
    run = RunDirectory(trial.path)
    saved = run.saved_config() if run.last.exists() or trial.finished else None
    return ", ".join(
        changed_options(upgrade_config(saved, run.path), trial.config) if saved else []
    )


def _marked_scores(run: Path, plan: Callable[[], _Trial]) -> RunMetrics:
    """Read a finished run's scores, marked if `plan` or the present code would not give them."""
    marks = []
    if changes := describe_changes(RunDirectory(run).code_digests()):
        print(f"THE CODE HAS CHANGED since {run} was trained: {changes}.", file=sys.stderr)
        marks.append("code changed since")
    try:
        is_as_planned = not _changed_options(plan())
    except ConfigError:  # its variant does not suit the present options
        is_as_planned = False
    if not is_as_planned:
        marks.append("trained with other options")
    return {task: own | {"marks": marks} for task, own in read_run(run).items()}


def _finished_seeds(out: Path, name: str) -> list[int]:
    folders = (marker.parent.name for marker in out.glob(f"{name}-seed*/{_FINISHED}"))
    endings = (folder.removeprefix(f"{name}-seed") for folder in folders)
    return sorted(int(ending) for ending in endings if ending.isdecimal())


def _train_all(trials: Sequence[_Trial], jobs: int | None) -> list[str]:
    """Train each run in a process with its own GPUs or cores, and describe each failure."""
    count = torch.cuda.device_count()
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    gpus = visible.split(",")[:count] if visible else [str(number) for number in range(count)]
    size = max(trial.gpus for trial in trials) if gpus else 0
    teams = (
        [gpus[first : first + size] for first in range(0, count - size + 1, size)] if size else []
    )
    jobs = min(jobs or len(teams) or 1, len(trials))
    free: SimpleQueue[dict[str, str]] = SimpleQueue()
    for job in range(jobs):
        slot = {"CUDA_VISIBLE_DEVICES": ",".join(teams[job % len(teams)])} if teams else {}
        if jobs > 1:
            slot["OMP_NUM_THREADS"] = str(max(torch.get_num_threads() // jobs, 1))
        free.put(slot)

    def train(trial: _Trial) -> str | None:
        slot = free.get()
        try:
            return _train(trial, slot)
        finally:
            free.put(slot)

    pool = ThreadPoolExecutor(jobs)
    try:
        return list(filter(None, pool.map(train, trials)))
    finally:
        pool.shutdown(cancel_futures=True)


def _train(trial: _Trial, slot: Mapping[str, str]) -> str | None:
    """Train one run with the `slot`'s environment variables. Returns a sentence if it fails."""
    log = trial.path / "output.log"
    print(f"Training {trial.path.name}; its output is in {log}", file=sys.stderr)
    command = [sys.executable, "-P", "-m", "ringvox", "fit", *trial.words]
    environment = {**os.environ, **trial.environment, **slot}
    with writing_to(log):
        trial.path.mkdir(parents=True, exist_ok=True)
        output = log.open("a")
    with output:
        result = subprocess.run(command, env=environment, stdout=output, stderr=output)
    if result.returncode or not (trial.path / "metrics.json").exists():
        return f"{trial.path.name} ended without a score. The end of {log} says why."
    (trial.path / _FINISHED).touch()
    return None


def _slurm_array(trials: Sequence[_Trial]) -> str:
    """Turn the Slurm template into an array that has a task for each run."""
    header, _, body = SLURM_TEMPLATE.read_text().partition("\n\n")
    gpus = max(trial.gpus for trial in trials)
    sizes = {"ntasks-per-node": max(gpus, 1), "gpus-per-node": gpus, "mem": f"{24 * max(gpus, 1)}G"}
    sizes["nodes"] = max(trial.config["trainer"]["num_nodes"] for trial in trials)
    lines = [
        "#!/usr/bin/env bash",
        "# Written by `ringvox ablate`. Activate the environment first.",
    ]
    for option, value in re.findall(r"^#SBATCH --([\w-]+)(.*)", header, re.MULTILINE):
        if sizes.get(option) != 0:
            lines.append(f"#SBATCH --{option}{f'={sizes[option]}' if option in sizes else value}")
    lines += [f"#SBATCH --array=0-{len(trials) - 1}", ""]
    lines += [f"cd {shlex.quote(str(Path.cwd()))} || exit", 'case "$SLURM_ARRAY_TASK_ID" in']
    for number, trial in enumerate(trials):
        variables = [f"{name}={value}" for name, value in trial.environment.items()]
        lines += [
            f"{number})",
            f"    export {shlex.join(variables)}",
            f"    set -- {shlex.join(trial.words)}",
            f"    marker={shlex.quote(str(trial.path / _FINISHED))} ;;",
        ]
    lines += ["esac", """trap '(($? == 0)) && touch "$marker"' EXIT""", "", body]
    return "\n".join(lines)


def _write_results(rows: Mapping[str, Sequence[RunMetrics]], out: Path) -> str:
    """Write the tables, the charts and `results.md` under `out`, and return that file's text."""
    write_comparison(rows, out)
    sections = []
    for task, group in by_subfolder(rows).items():
        if task:
            sections.append(f"## {task}\n")
        sections.append(summary_table(group))
    text = "\n".join(sections)
    write_file(out / "results.md", text)
    return text
