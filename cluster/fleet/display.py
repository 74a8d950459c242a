"""How a Fleet shows itself: as one line of text, and as tables in a notebook."""

from collections import Counter
from collections.abc import Collection

from passport.cluster.fleet.dispatcher import Dispatcher
from passport.cluster.fleet.summary import Row
from passport.model.html_table import html_table
from passport.model.units import counted, format_seconds
from passport.placement.view import DeviceStatus


def headline(dispatcher: Dispatcher) -> str:
    """It never waits for the dispatcher, so that a debugger or a log line can use it."""
    profiles = dispatcher.parts.devices.profiles.values()
    counts = (
        (len({profile.node for profile in profiles}), "node"),
        (sum(profile.cores for profile in profiles if profile.device_kind == "cpu"), "core"),
        (sum(profile.device_kind == "gpu" for profile in profiles), "GPU"),
        (dispatcher.parts.history.tasks, "task"),
    )
    text = ", ".join(counted(count, noun) for count, noun in counts)
    return f"{text} done{', shut down' * dispatcher.stopped.is_set()}"


def as_html(dispatcher: Dispatcher) -> str:
    parts = dispatcher.parts
    devices, rows = dispatcher.read(lambda: (parts.view.devices(), parts.history.totals.snapshot()))
    html = _devices_table(devices, rows, f"Fleet: {headline(dispatcher)}")
    return html + (_functions_table(rows) if rows else "")


def _devices_table(devices: Collection[DeviceStatus], rows: list[Row], caption: str) -> str:
    """Devices in trouble come first, and then the busiest, since a large Fleet's table is cut short."""
    tasks = Counter[str | None]()
    for row in rows:
        tasks[row.device_id] += row.tasks
    cells = [
        (p.node, p.device_id, p.device_model, device.down or p.state, device.lanes, tasks[p.device_id])
        for device in devices
        for p in [device.profile]
    ]
    cells.sort(key=lambda row: (row[3] in ("healthy", "unmeasured"), -row[5], *row[:2]))
    return html_table(("node", "device", "model", "state", "lanes", "tasks"), cells, caption)


def _functions_table(rows: list[Row]) -> str:
    cells = [
        (
            row.function,
            row.device_id,
            row.tasks,
            row.failed,
            *(None if s is None else format_seconds(s) for s in (row.compute_s, row.copy_s, row.wait_s)),
            None if row.prediction_error is None else f"{row.prediction_error:.0%}",
        )
        for row in sorted(rows, key=lambda row: -(row.compute_s or 0))
    ]
    headers = "function", "device", "tasks", "failed", "computing", "copying", "waiting", "prediction error"
    return html_table(headers, cells, "What ran where")
