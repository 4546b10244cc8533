"""Rules that say when an option takes effect, and which values it may have.

A class lists its rules as `option_rules`. Its constructor refuses arguments that break them. The
command line applies the same rules itself, since it knows which options the user gave and which
were stored with a run; a stored option is never refused.
"""

import operator
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from ringvox.errors import ConfigError
from ringvox.options import Config, Configurable, as_list, constructor_parameters, flatten, plain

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
        """Say what is wrong with `value` and how to mend it, in words that follow its name.

        `options` has all of the class's options by name, and the run's `command` and `task`.
        """
        raise NotImplementedError


class Needs(Rule):
    """A rule that the options are set only if `holds(options)`. Switching one off is accepted."""

    def __init__(self, what: str, holds: Callable[[Config], object], *patterns: str) -> None:
        super().__init__(*patterns)
        self.what, self.holds = what, holds

    def fault(self, value: Any, options: Config) -> str | None:
        with suppress(KeyError):  # a user's subclass has set that option itself
            if value and not self.holds(options):
                return f"is only for {self.what}. Leave it out"
        return None


class OnlyIn(Rule):
    """A rule that the options are given only to these `commands`, such as "fit or test"."""

    def __init__(self, commands: str, *patterns: str) -> None:
        super().__init__(*patterns)
        self.commands = commands

    def fault(self, value: Any, options: Config) -> str | None:
        if options["command"] in self.commands.split(" or "):
            return None
        return f"is only for {self.commands}, and not for {options['command']}. Leave it out"


class Within(Rule):
    """A rule that the options' numbers keep to `bounds`: `least`, `above`, `most` or `below`."""

    def __init__(self, *patterns: str, **bounds: float) -> None:
        super().__init__(*patterns)
        self.bounds = [(*_BOUNDS[name], bound) for name, bound in bounds.items()]

    def fault(self, value: Any, options: Config) -> str | None:
        numbers = [each for each in as_list(value) if isinstance(each, int | float)]
        if all(holds(each, bound) for each in numbers for holds, _, bound in self.bounds):
            return None
        wanted = " and ".join(f"{words} {bound:g}" for _, words, bound in self.bounds)
        return f"is {value}. Make it {wanted}"


class Fault(NamedTuple):
    """The first rule that an option breaks, and the message that follows the option's name."""

    rule: Rule
    message: str


def rules_of(owner: type) -> list[Rule]:
    """Collect the `option_rules` of a class, after those of its bases."""
    return [rule for base in owner.__mro__[::-1] for rule in vars(base).get("option_rules", ())]


def find_faults(rules: Iterable[Rule], options: Config) -> dict[str, Fault]:
    """Check options against rules, and give the fault of each option that breaks one."""
    found: dict[str, Fault] = {}
    for rule in rules:
        for name, value in options.items():
            matches = any(fnmatchcase(name, pattern) for pattern in rule.patterns)
            if matches and (message := rule.fault(value, options)):
                found.setdefault(name, Fault(rule, message))
    return found


def by_name(config: Config) -> Config:
    """Key options by their names on the command line. A class's path takes its option's name."""
    return {
        name.replace(".init_args", "").removesuffix(".class_path"): value
        for name, value in flatten(config).items()
    }


def defaults_of(owner: type) -> Config:
    """Give the defaults of a class's constructor and of its bases', by their dotted names."""
    parameters = constructor_parameters(owner)
    return by_name({p.name: plain(p.default) for p in parameters if p.default is not p.empty})


def require_effect(built: Configurable, **resolved: Any) -> None:
    """Refuse an argument of `built`'s constructor that breaks a rule and is not its default."""
    if not _constructors_refuse.get():
        return
    owner, given = type(built), by_name(built.recorded_config["init_args"])
    defaults = defaults_of(owner)
    # A user's constructor may hand its base other values than the defaults.
    known = defaults if owner.__init__.__module__.startswith("ringvox.") else {}
    options = known | given | resolved | {"command": "fit"}
    for name, fault in find_faults(rules_of(owner), options).items():
        if options[name] != defaults.get(name):
            raise ConfigError(f"{name} {fault.message}.")


@contextmanager
def already_vetted() -> Iterator[None]:
    """Let constructors skip the rules, for arguments that were stored or already checked."""
    token = _constructors_refuse.set(False)
    try:
        yield
    finally:
        _constructors_refuse.reset(token)
