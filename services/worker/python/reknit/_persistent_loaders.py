"""The script's own DataLoaders with `persistent_workers`, such as one for validation."""

from collections.abc import Mapping
from typing import Any

from torch.utils.data import DataLoader

from ._loader import install_sigterm_filter
from ._torch_internals import has_started_workers


class PersistentLoaders:
    """Such a loader draws a seed in its first `iter()` only. A replacement must not draw again."""

    def __init__(self, script_objects: Mapping[str, Any]) -> None:
        self._loaders = {
            path: value
            for path, value in script_objects.items()
            if issubclass(type(value), DataLoader) and getattr(value, "persistent_workers", False)
        }

    def state_dict(self) -> dict[str, Any]:
        return {"started": [p for p, each in self._loaders.items() if has_started_workers(each)]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The generators must be restored afterwards."""
        for path, loader in self._loaders.items():
            if path in state["started"] and not has_started_workers(loader):
                install_sigterm_filter()
                iter(loader)
