"""The recipes that ship with ringvox."""

from difflib import get_close_matches
from pathlib import Path

from ringvox.errors import ConfigError

_PACKAGE = Path(__file__).parents[1]
# A wheel carries conf/ inside the package; a checkout has it at the top.
RECIPES = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parents[1] / "conf"


def recipe_names() -> list[str]:
    return sorted(f"{path.parent.name}/{path.stem}" for path in RECIPES.glob("*/*.yaml"))


def find_recipe(name: str) -> Path:
    """The YAML file that `-c` means: a path, or a recipe's name."""
    if (path := Path(name).expanduser()).is_file():
        return path
    if name in recipe_names():
        return RECIPES / f"{name}.yaml"
    near = get_close_matches(name, recipe_names(), n=1)
    remedy = f"Did you mean {near[0]}?" if near else f"The recipes: {', '.join(recipe_names())}."
    raise ConfigError(f"'{name}' is neither a file nor a recipe. {remedy}")
