"""Notices the changes to a network that a captured graph would miss."""

from collections.abc import Callable
from typing import Any, TypeVar

from torch import nn

Hook = TypeVar("Hook", bound=Callable[..., Any])

_TRUSTED = (
    "ringvox.",
    "torch.nn.modules.",
)  # whose modules are known to heed padding, or not to see it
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
            if isinstance(value, bool | int | float | str | nn.Module)
        ]
        tables = [table for module in modules for table in (module._parameters, module._buffers)]
        self._tensors = [
            (table, name) for table in tables for name in table if table[name] is not None
        ]

    def state(self, with_values: bool) -> list[Any]:
        """List all that a graph holds fixed. `with_values` adds each tensor's count of changes."""
        tensors: list[Any] = [table[name] for table, name in self._tensors]
        state = [table.get(name) for table, name in self._settings]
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
        return None
