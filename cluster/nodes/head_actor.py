"""What runs in the registry actor."""

import sys
from importlib.abc import MetaPathFinder
from typing import Any

from passport.cluster.nodes.demand import ClusterState, read_state
from passport.registry.service import StoreService


class _WithoutPandas(MetaPathFinder):
    """Where pandas is installed, pyarrow imports it for nothing. That takes a third of a second."""

    def find_spec(self, name: str, *_: Any, **__: Any) -> None:
        if name == "pandas":
            raise ModuleNotFoundError(name=name)


class Head(StoreService):
    def __init__(self, path: str | None) -> None:
        sys.meta_path.insert(0, _WithoutPandas())
        super().__init__(path)

    def cluster_state(self) -> ClusterState:
        return read_state()
