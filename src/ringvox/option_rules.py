"""What each option needs in order to take effect, and the values that it may have.

A class lists its rules as `option_rules`. Its constructor refuses arguments that break them. The
command line applies the same rules itself, since it knows which options the user gave and which
were stored with a run; a stored option is never refused.
"""

import inspect
import operator
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from fnmatch import fnmatchcase
from typing import Any

from ringvox.errors import ConfigError
from ringvox.options import Config, Configurable, flatten, plain

_BOUNDS = {
    "least": (operator.ge, "at least"),
    "above": (operator.gt, "above"),
    "most": (operator.le, "at most"),
    "below": (operator.lt, "below"),
}

_constructors_refuse = ContextVar("constructors_refuse", default=True)


class Rule:
    """A condition on the options whose dotted names match one of the `patterns`."""

    def __init__(self, *patterns: str) -> None:
        self.patterns = patterns

    def fault(self, value: Any, options: Config) -> str | None:
        """What is wrong with `value`, with a remedy, as words to follow the option's name.

        `options` has all of the class's options by name, and the run's `command` and `task`.
        """
        raise NotImplementedError


class Needs(Rule):
    """The options do nothing unless `holds(options)`. Switching one off is always accepted."""

    def __init__(self, what: str, holds: Callable[[Config], object], *patterns: str) -> None:
        super().__init__(*patterns)
        self.what, self.holds = what, holds

    def fault(self, value: Any, options: Config) -> str | None:
        with suppress(KeyError):  # a user's subclass has set that option itself
            if value and not self.holds(options):
                return f"is only for {self.what}. Leave it out"
        return None


class OnlyIn(Rule):
    """The options do nothing in any other than these `commands`, such as "fit or test"."""

    def __init__(self, commands: str, *patterns: str) -> None:
        super().__init__(*patterns)
        self.commands = commands

    def fault(self, value: Any, options: Config) -> str | None:
        if options["command"] in self.commands.split(" or "):
            return None
        return f"is only for {self.commands}, and not for {options['command']}. Leave it out"


class Within(Rule):
    """The options' numbers are within the `bounds`: `least` or `above`, and `most` or `below`."""

    def __init__(self, *patterns: str, **bounds: float) -> None:
        super().__init__(*patterns)
        self.bounds = [(*_BOUNDS[name], bound) for name, bound in bounds.items()]

    def fault(self, value: Any, options: Config) -> str | None:
        numbers = [each for each in _listed(value) if isinstance(each, int | float)]
        if all(holds(each, bound) for each in numbers for holds, _, bound in self.bounds):
            return None
        wanted = " and ".join(f"{words} {bound:g}" for _, words, bound in self.bounds)
        return f"is {value}. Make it {wanted}"


def rules_of(owner: type) -> list[Rule]:
    return [rule for base in owner.__mro__[::-1] for rule in vars(base).get("option_rules", ())]


def faults(rules: Iterable[Rule], options: Config) -> dict[str, tuple[Rule, str]]:
    """For each option that breaks a rule: the first such rule, and its message."""
    found: dict[str, tuple[Rule, str]] = {}
    for rule in rules:
        for name, value in options.items():
            matches = any(fnmatchcase(name, pattern) for pattern in rule.patterns)
            if matches and (fault := rule.fault(value, options)):
                found.setdefault(name, (rule, fault))
    return found


def by_name(config: Config) -> Config:
    """Options by their names on the command line. A class's path is under the option's own name."""
    return {
        name.replace(".init_args", "").removesuffix(".class_path"): value
        for name, value in flatten(config).items()
    }


def defaults_of(owner: type) -> Config:
    """By name, the defaults of the class's constructor and of its bases'."""
    defaults: Config = {}
    for base in reversed(owner.__mro__):
        if inspect.isfunction(constructor := vars(base).get("__init__")):
            parameters = inspect.signature(constructor).parameters.values()
            defaults |= {p.name: plain(p.default) for p in parameters if p.default is not p.empty}
    return by_name(defaults)


def require_effect(built: Configurable, **resolved: Any) -> None:
    """Refuse an argument of `built`'s constructor that breaks a rule and is not its default."""
    if not _constructors_refuse.get():
        return
    owner, given = type(built), by_name(built.recorded_config["init_args"])
    defaults = defaults_of(owner)
    # A user's constructor may hand its base other values than the defaults.
    known = defaults if owner.__init__.__module__.startswith("ringvox.") else {}
    options = known | given | resolved | {"command": "fit"}
    for name, (_, fault) in faults(rules_of(owner), options).items():
        if options[name] != defaults.get(name):
            raise ConfigError(f"{name} {fault}.")


@contextmanager
def already_vetted() -> Iterator[None]:
    """Constructors take their arguments as they are: stored ones, or those of a command line."""
    token = _constructors_refuse.set(False)
    try:
        yield
    finally:
        _constructors_refuse.reset(token)


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
