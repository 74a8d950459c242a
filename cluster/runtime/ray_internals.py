"""Every use of a private name of Ray, so that a new version of it can break only this file."""

import contextlib
import inspect
import os
import pickle
import re
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any
from unittest import mock

import ray
from ray._private import services
from ray._raylet import split_buffer, unpack_pickle5_buffers  # type: ignore[attr-defined]
from ray.experimental import get_local_object_locations
from ray.experimental.internal_kv import internal_kv_get_gcs_client

_PLAIN_ARRAY = re.compile(rb".{,20}numpy\.[\w.]+..._frombuffer.{,400}", re.DOTALL)  # its whole pickle


def _worker() -> Any:
    return ray._private.worker.global_worker


def is_client() -> bool:
    """Whether this program reaches the cluster over `ray://`, and so has no node of its own."""
    return ray.util.client.ray.is_connected()


def connection() -> object:
    """A value that identifies the present connection, and differs from earlier ones. None without one."""
    if is_client():
        return ray.util.client.ray.get_context().client_worker
    return _worker().worker_id if ray.is_initialized() else None


def before_shutdown(callback: Callable[[], None]) -> None:
    """Have `ray.shutdown` call it first. A thread that is inside Ray meanwhile hangs, or ends the process."""
    disconnect = ray._private.worker.disconnect

    def call_first(*args: Any, **kwargs: Any) -> None:
        try:
            callback()
        finally:
            disconnect(*args, **kwargs)

    ray._private.worker.disconnect = call_first


def last_local_address() -> str | None:
    return services.find_bootstrap_address(None)


@contextlib.contextmanager
def loopback_only() -> Iterator[None]:
    """A Ray started in this context contacts no other machine. If Ray renames what we patch, it fails."""
    with (
        mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
        # Even with no dashboard and no usage statistics, it asks cloud metadata addresses where it runs.
        mock.patch("ray._private.node.Node.start_api_server"),
    ):
        yield


def resource_state() -> Any:
    """The cluster as the autoscaler sees it."""
    from ray.autoscaler.v2.sdk import get_cluster_resource_state  # slow, and only the head needs it

    return get_cluster_resource_state(internal_kv_get_gcs_client())


def locations_of(refs: list[Any]) -> dict[Any, Any]:
    """By ref, its nodes and its size. A `ray://` client cannot know them."""
    return {} if is_client() or not refs else get_local_object_locations(refs)


def draining_nodes() -> frozenset[str]:
    """The nodes that are being drained. The autoscaler's state would show them only a moment later."""
    return frozenset(ray._private.state.state.get_draining_nodes())


def reveal_gpus() -> None:
    """Show this actor its node's GPUs. Before version 2.56, Ray hides them from one that holds none."""
    if (ids := _worker().original_visible_accelerator_ids.get("GPU")) is None:
        os.environ.pop("CUDA_VISIBLE_DEVICES", None)
    elif not os.environ.get("CUDA_VISIBLE_DEVICES"):
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(ids)


def on_completed(ref: Any, callback: Callable[[Any], None]) -> None:
    """Call back with the value or the error. `ref.future()` would cost a lock and a Future more."""
    # The callback keeps the ref alive. If a value over 100 kB arrives for a dropped ref, Ray aborts.
    ref._on_completed(lambda value, kept=ref: callback(value))


def owner_of(ref: Any) -> bytes | None:
    """Identifies the process that owns the object, which dies with it. A `ray://` client cannot tell."""
    return None if is_client() else _worker().core_worker.get_owner_address(ref)


def plain_arrays_among(refs: list[Any]) -> dict[Any, Any]:
    """Those objects in this node's store that are one array. Large ones are mapped, and never read."""
    found = {}
    with contextlib.suppress(Exception):  # the rest can be described in the slower way
        for ref, raw in zip(refs, _worker().core_worker.get_objects(refs, 0), strict=True):
            pickled = raw.metadata == b"PYTHON" and unpack_pickle5_buffers(split_buffer(raw.data)[1])[0]
            if pickled and _PLAIN_ARRAY.fullmatch(pickled):
                found[ref] = _worker().deserialize_objects([raw], [ref])[0]
    return found


def body_of(remote_function: Any) -> tuple[Any, dict[str, Any]]:
    """The function under `@ray.remote`, and its options."""
    node = remote_function.bind()
    return node._body, node.get_options()


def upload_local_code(runtime_env: dict[str, Any], scratch: str) -> dict[str, Any]:
    """Put addresses in place of local folders and modules. Ray itself does so only in `ray.init`."""
    from ray._private.runtime_env.py_modules import upload_py_modules_if_needed
    from ray._private.runtime_env.working_dir import upload_working_dir_if_needed

    for upload in (upload_py_modules_if_needed, upload_working_dir_if_needed):
        offered: dict[str, Any] = {"include_gitignore": True, "scratch_dir": scratch}
        known = inspect.signature(upload).parameters  # they differ between versions
        runtime_env = upload(runtime_env, **{name: offered[name] for name in offered.keys() & known})
    return runtime_env


def keep_uploaded(uri: str, seconds: int) -> None:
    from ray._private.runtime_env.packaging import pin_runtime_env_uri

    pin_runtime_env_uri(uri, expiration_s=seconds)


def http_status_of(result: Any) -> "Future[int]":
    """The HTTP status of a replica's answer, known once Serve's proxy has read it. Routers are not told."""
    status: Future[int] = Future()

    async def first_part() -> Any:
        del result.__anext__
        part = await result.__anext__()
        with contextlib.suppress(Exception):  # a WebSocket has none, and the future may be cancelled
            status.set_result(pickle.loads(part)[0]["status"])
        return part

    result.__anext__ = first_part  # Serve calls it by name
    return status
