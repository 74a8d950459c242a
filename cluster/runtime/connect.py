"""Joining a cluster, or starting a private one."""

import atexit
import logging
import os
import secrets
import socket
import threading
from pathlib import Path
from typing import Any
from unittest import mock
from urllib.parse import urlsplit

import ray

from passport.cluster.runtime import ray_internals
from passport.kernels.host import usable_cores
from passport.model.errors import ClusterError, UsageError, one_line
from passport.model.settings import setting

_KNOCK_S = 3
_REFUSAL_CHARS = 1000  # Ray's advice comes at the end of its message
_connecting = threading.Lock()


class UnreachableError(ClusterError):
    """No cluster answers at an address."""


def connect(address: str | None = None, *, quiet: bool = False) -> None:
    """Use the program's connection; else `address` or RAY_ADDRESS; else this machine's Ray; else start one.

    The connection then stays until the program ends, since results live in it.
    """
    with _connecting:
        if ray.is_initialized():
            return
        if quiet:
            atexit.register(ray.shutdown)  # before Ray's own hook, which waits half a second for logs
        address = setting("address", address)
        options: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": not quiet}
        if address in (None, "auto"):
            address = local_address() or address
        if address in (None, "local"):
            _start_embedded(options)
            return
        if address != "auto" and (silence := knock(address)):
            raise UnreachableError(f"cannot reach a Ray cluster at {address}: {silence}")
        try:
            ray.init(address=address, **options)
        except Exception as error:
            cause = " ".join(str(error).split())[:_REFUSAL_CHARS] or type(error).__name__
            raise ClusterError(f"cannot join the Ray cluster at {address}: {cause}") from error


def local_address() -> str | None:
    """The address of a Ray that runs on this machine. It is tested, since a killed Ray leaves it behind."""
    address = ray_internals.last_local_address()
    return address if address and knock(address) is None else None


def require_connection() -> None:
    """A background thread calls this before it uses Ray. Unconnected, Ray would start a new cluster."""
    if not ray.is_initialized():
        raise ClusterError("Ray has been shut down")


def own_node() -> str | None:
    return None if ray_internals.is_client() else ray.get_runtime_context().get_node_id()


def head_address() -> str | None:
    return None if ray_internals.is_client() else ray.get_runtime_context().gcs_address


def live_nodes() -> dict[str, dict[str, Any]]:
    require_connection()
    return {node["NodeID"]: node for node in ray.nodes() if node["Alive"]}


def knock(address: str) -> str | None:
    """Why no Ray answers at the address, or None if one does. Ray itself would keep trying for minutes."""
    url = urlsplit(address if "://" in address else f"gcs://{address}")
    if url.scheme not in ("gcs", "ray"):
        raise UsageError(f"{address} is not a cluster's address: give HOST:6379, or ray://HOST:10001")
    try:
        port = url.port or (10001 if url.scheme == "ray" else None)
    except ValueError:
        port = None
    if not url.hostname or not port:
        raise UsageError(f"{address!r} is not an address: give HOST:6379, or ray://HOST:10001")
    try:
        with socket.create_connection((url.hostname, port), _KNOCK_S) as connection:
            # Both kinds of port speak gRPC, whose servers answer HTTP/2's greeting with a SETTINGS frame.
            connection.sendall(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n")
            if connection.recv(4)[3:] != b"\x04" and not os.environ.get("RAY_USE_TLS"):
                return "something else listens there"
    except OSError as error:
        return error.strerror or "no answer"
    return None


def _start_embedded(options: dict[str, Any]) -> None:
    environment = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
    if not os.access(Path.home(), os.W_OK) and "RAY_AUTH_TOKEN" not in os.environ:
        environment["RAY_AUTH_TOKEN"] = secrets.token_hex(32)  # Ray would save a new one in the home
    try:
        with mock.patch.dict(os.environ, environment), ray_internals.loopback_only():
            ray.init(address="local", num_cpus=usable_cores(), include_dashboard=False, **options)
    except Exception as error:
        raise ClusterError(f"cannot start Ray on this machine: {one_line(error)}") from error
