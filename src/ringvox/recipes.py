"""Finds the files that ship with ringvox. `ringvox --help` lists some, so torch is not needed."""

import shutil
from difflib import get_close_matches
from pathlib import Path
from typing import get_args

from ringvox.errors import ConfigError, WriteError
from ringvox.task_names import TaskChoice

_PACKAGE = Path(__file__).parent
# A wheel carries these inside the package; a checkout has them at the top.
_TOP = _PACKAGE if (_PACKAGE / "conf").is_dir() else _PACKAGE.parents[1]
RECIPES = _TOP / "conf"
CLASS_MAPS = RECIPES / "class_maps"
ABLATIONS = _TOP / "scripts/ablations"
SLURM_TEMPLATE = _TOP / "scripts/slurm.sbatch"
EXAMPLES = _TOP / "examples"


def recipe_names() -> list[str]:
    """List the built-in recipes by the names that `-c` takes, such as `seg/sample`."""
    paths = (path for task in get_args(TaskChoice) for path in RECIPES.glob(f"{task}/*.yaml"))
    return sorted(f"{path.parent.name}/{path.stem}" for path in paths)


def find_built_in(name: str | Path, folder: Path, kind: str) -> Path:
    """Find the YAML file that `name` means: a path, or else the name of one in `folder`."""
    built_in = {path.stem: path for path in sorted(folder.glob("*.yaml"))}
    if (path := Path(name).expanduser()).is_file():
        return path
    if str(name) not in built_in:
        raise ConfigError(
            f"'{name}' is neither a file nor a built-in {kind}: {', '.join(built_in)}."
        )
    return built_in[str(name)]


def find_recipe(name: str, folder: Path = Path()) -> Path:
    """Find the YAML file that `name` means: a path from `folder`, or else a built-in recipe."""
    path = folder / Path(name).expanduser()
    if path.is_file():
        return path
    if name in recipe_names():
        return RECIPES / f"{name}.yaml"
    near = get_close_matches(name, recipe_names(), n=1)
    remedy = f"Did you mean {near[0]}?" if near else f"The recipes: {', '.join(recipe_names())}."
    raise ConfigError(f"'{name}' is neither a file nor a recipe. {remedy}")


def copy_example(folder: Path) -> None:
    """Copy the example project into `folder`, with the Slurm template and the lists of variants."""
    sources = [*filter(Path.is_file, EXAMPLES.iterdir()), SLURM_TEMPLATE]
    copies = {folder / source.name: source for source in sources}
    copies |= {folder / "ablations" / source.name: source for source in ABLATIONS.glob("*.yaml")}
    if existing := [path for path in copies if path.exists()]:
        raise ConfigError(f"{existing[0]} exists already. Give a new folder.")
    try:
        for path, source in copies.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, path)
    except OSError as error:
        raise WriteError(f"{folder} cannot be written: {error.strerror}. Give another.") from None
