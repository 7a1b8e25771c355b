"""Hooks that tell of each gradient that backward has accumulated."""

from collections.abc import Callable
from typing import Any

from torch import Tensor


def add_hook(parameter: Tensor, hook: Callable[[Tensor], None]) -> Any:
    """On a frozen parameter too, for when it thaws. Returns PyTorch's handle."""
    was_trainable = parameter.requires_grad
    handle = parameter.requires_grad_(True).register_post_accumulate_grad_hook(hook)  # type: ignore[no-untyped-call]
    parameter.requires_grad_(was_trainable)
    return handle


class SharedHook:
    """One hook on many parameters. Muting it costs far less than its calls, or than removing it."""

    def __init__(self, hook: Callable[[Tensor], None]) -> None:
        self._hook, self._is_muted = hook, False
        # By parameter: PyTorch's dict of its hooks, and this one's key there.
        self._entries: dict[int, tuple[dict[int, object], int]] = {}

    def add_to(self, parameter: Tensor) -> None:
        if id(parameter) not in self._entries:
            handle = add_hook(parameter, self._hook)
            self._entries[id(parameter)] = handle.hooks_dict_ref(), handle.id

    def remove(self) -> None:
        self.mute()
        self._entries.clear()

    def mute(self) -> None:
        self._is_muted = True
        for hooks, key in self._entries.values():
            hooks.pop(key, None)

    def unmute(self) -> None:
        if self._is_muted:
            self._is_muted, hook = False, self._hook
            for hooks, key in self._entries.values():
                hooks[key] = hook
