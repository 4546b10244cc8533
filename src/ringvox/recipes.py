"""Finds the recipes that ship with ringvox. `ringvox --help` lists them, so torch is not needed."""

from difflib import get_close_matches
from pathlib import Path

from ringvox.errors import ConfigError

_PACKAGE = Path(__file__).parent
# A wheel carries conf/ inside the package; a checkout has it at the top.
RECIPES = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parents[1] / "conf"


def recipe_names() -> list[str]:
    """List the built-in recipes by the names that `-c` takes, such as `seg/sample`."""
    return sorted(f"{path.parent.name}/{path.stem}" for path in RECIPES.glob("*/*.yaml"))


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
