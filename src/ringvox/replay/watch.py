"""Notices the changes to a network that a captured graph would miss."""

from collections.abc import Callable
from dataclasses import is_dataclass
from typing import Any, TypeVar

from torch import nn

from ringvox.sparse.norm import Norm

Hook = TypeVar("Hook", bound=Callable[..., Any])

# The packages whose modules heed padding, or do not see it.
_TRUSTED = "ringvox.", "torch.nn.modules."
_SETTINGS = None | int | float | str | tuple | list | nn.Module
_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")


def replayable(hook: Hook) -> Hook:
    """Mark a module's hook that only changes tensors in place, so that a graph can hold it."""
    vars(hook)["replayable"] = True
    return hook


class NetworkWatch:
    """Reads a network's settings, parts and weights' addresses, quickly enough for every step."""

    def __init__(self, network: nn.Module) -> None:
        self._modules = modules = list(network.modules())
        self._hooks = [getattr(module, name) for module in modules for name in _HOOKS]
        self._settings: list[tuple[dict[str, Any], str]] = [
            (table, name)
            for module in modules
            for table in (vars(module), module._modules)
            for name, value in table.items()
            if not name.startswith("_") and (isinstance(value, _SETTINGS) or is_dataclass(value))
        ]
        tables = [table for module in modules for table in (module._parameters, module._buffers)]
        self._tensors = [
            (table, name) for table in tables for name in table if table[name] is not None
        ]

    def state(self, with_values: bool) -> list[Any]:
        """List all that a graph holds fixed. `with_values` adds each tensor's count of changes."""
        tensors = [each for table, name in self._tensors if (each := table.get(name)) is not None]
        values = (table.get(name) for table, name in self._settings)
        state = [value.copy() if type(value) is list else value for value in values]
        state += [(each.data_ptr(), each.requires_grad) for each in tensors]
        if with_values:
            state += [each._version for each in tensors if not each.is_inference()]
        return state

    def has_hooks(self) -> bool:
        """Tell whether a module has a hook, which a replay would not call."""
        hooks = (hook for table in filter(None, self._hooks) for hook in table.values())
        return not all(getattr(hook, "replayable", False) for hook in hooks)

    def foreign_part(self) -> str | None:
        """Name a module that has a user's class or methods, and so may not expect padding."""
        for module in self._modules:
            kind = type(module)
            is_patched = any(callable(getattr(kind, name, None)) for name in vars(module))
            if is_patched or not kind.__module__.startswith(_TRUSTED):
                return kind.__name__
            for name, child in module.named_children():
                if (
                    isinstance(child, Norm) and name != "norm"
                ):  # our layers apply theirs with a mask
                    return f"a {type(child).__name__} in {kind.__name__}"
        return None
