"""Starting actors on chosen nodes, and hearing back."""

import contextlib
import io
import pickle
import threading
import time
import zipfile
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

import ray
from ray import cloudpickle
from ray.exceptions import GetTimeoutError, RayError, RayTaskError
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy, PlacementGroupSchedulingStrategy

from passport.cluster.runtime import bootstrap
from passport.cluster.runtime.connect import require_connection
from passport.model import scratch
from passport.model.errors import ClusterError, PassportError, one_line

_INLINE_BYTES = 90_000
_SLOWEST_BYTES_PER_S = 2e7
_pickling = threading.Lock()


@cache
def _package() -> tuple[str, list[bytes]]:
    files = bootstrap.package_files(Path(scratch.__file__).parents[1])
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    # In pieces that Ray keeps with the actor's description, where a restart finds them.
    data = buffer.getvalue()
    return bootstrap.digest_of(files), [
        data[i : i + _INLINE_BYTES] for i in range(0, len(data), _INLINE_BYTES)
    ]


@cache
def _shell(name: str) -> Any:
    """A class for each role, so that Ray's dashboard and logs tell them apart."""
    for module in (bootstrap, scratch):
        cloudpickle.register_pickle_by_value(module)
    return ray.remote(type(f"Passport{name}", (bootstrap.Shell,), {"__module__": bootstrap.__name__}))


class Remote:
    """An instance of one of our classes, in an actor of its own. It takes no resources unless asked to."""

    def __init__(
        self,
        cls: type | str,
        *arguments: Any,
        where: str | PlacementGroup,
        environment: dict[str, str] | None = None,
        **options: Any,
    ) -> None:
        """`cls` may be given as "module:Class". `where` is a node's id, or a reservation.

        `arguments` are unpickled once the package is there.
        """
        target = cls if isinstance(cls, str) else f"{cls.__module__}:{cls.__name__}"
        strategy = on_node(where) if isinstance(where, str) else PlacementGroupSchedulingStrategy(where)
        require_connection()
        with _pickling:
            options = {"num_cpus": 0, "scheduling_strategy": strategy} | options
            shell = _shell(target.partition(":")[2]).options(**options)
            digest, archive = _package()
            self._actor = shell.remote(digest, target, pickle.dumps(arguments), environment or {}, *archive)

    def send(self, method: str, *arguments: Any) -> Any:
        require_connection()
        return self._actor.call.remote(method, *arguments)

    def send_for(self, returns: int, method: str, *arguments: Any) -> list[Any]:
        """Call a method that returns a list, and get a ref for each item. A lone ref holds the list."""
        require_connection()
        refs = self._actor.call.options(num_returns=returns).remote(method, *arguments)
        return refs if returns > 1 else [refs]

    def ask(self, method: str, *arguments: Any, timeout_s: float | None = None) -> Any:
        return fetch(self.send(method, *arguments), timeout_s)

    def kill(self) -> None:
        if ray.is_initialized():
            with contextlib.suppress(Exception):  # the connection that made it may be gone
                ray.kill(self._actor)


def on_node(node_id: str) -> NodeAffinitySchedulingStrategy:
    return NodeAffinitySchedulingStrategy(node_id, soft=False)


def patience_s(size_bytes: int, least_s: float = 5) -> float:
    """If an object takes longer than this to arrive, its node may be frozen."""
    return least_s + size_bytes / _SLOWEST_BYTES_PER_S


class ActorLostError(ClusterError):
    """The process behind a call is gone."""


class NoAnswerError(ClusterError):
    """A call did not return in time."""


def fetch(ref: Any, timeout_s: float | None = None) -> Any:
    """`ray.get`, with Ray's pages of error text cut down to the cause."""
    require_connection()
    try:
        return ray.get(ref, timeout=None if timeout_s is None else max(timeout_s, 0.001))
    except GetTimeoutError as error:
        raise NoAnswerError(f"no answer within {timeout_s:.0f} s") from error
    except RayTaskError as error:
        if isinstance(error.cause, PassportError):
            raise error.cause from None
        plain = type(error.cause) is RuntimeError
        raise ClusterError(str(error.cause) if plain else one_line(error.cause)) from error
    except RayError as error:
        raise ActorLostError("its process died") from error


def ready_among(refs: list[Any], timeout_s: float = 0, count: int = 0, fetching: bool = True) -> list[Any]:
    """Waits for `count` of them, by default all."""
    require_connection()
    options: dict[str, Any] = {
        "num_returns": count or len(refs),
        "timeout": timeout_s,
        "fetch_local": fetching,
    }
    return ray.wait(refs, **options)[0] if refs else []


def fetch_all[K](refs: Mapping[K, Any], timeout_s: float) -> tuple[dict[K, Any], dict[K, PassportError]]:
    """The answers that come within one time limit, and why the others did not."""
    give_up, answers, errors = time.monotonic() + timeout_s, {}, dict[K, PassportError]()
    for key, ref in refs.items():
        try:
            answers[key] = fetch(ref, give_up - time.monotonic())
        except NoAnswerError:
            errors[key] = NoAnswerError(f"no answer within {timeout_s:.0f} s")
        except PassportError as error:
            errors[key] = error
    return answers, errors
