"""A made-up fleet's history, written through the store's own path. Its latencies are simulated."""

from datetime import UTC, datetime, timedelta

import numpy as np
import pyarrow as pa

from passport.kernels import catalogue
from passport.model.panel import load_panel
from passport.model.records import Bandwidths, Device, DeviceReport, Health, Measurement, Passport, Sweep
from passport.store import writer
from passport.store.encode import passport_table

CELLS = 64
NOISY = ("latency_s", "round_trip_s", "spread_s", "throughput")


def cells_of(device):
    """The quick panel's, filled up with the standard one's."""
    plans = (catalogue.plan(load_panel(name), device) for name in ("quick", "standard"))
    return list(dict.fromkeys(item.cell for plan in plans for item in (*plan.todo, *plan.gaps)))[:CELLS]


class Fleet:
    """Each node has a CPU and four GPUs, of four models each."""

    def __init__(self, nodes, seed=0):
        self.random, self.nodes = np.random.default_rng(seed), []
        cells = {}
        for n in range(nodes):
            name = f"node-{n:04}"
            cpu = Device(
                device_id=f"{name}/cpu-000000",
                device_kind="cpu",
                device_model=f"CPU {n % 4}",
                cores=32,
                arch="x86_64",
            )
            facts = {
                "device_kind": "gpu",
                "device_model": f"GPU {n % 4}",
                "driver_version": "580.1",
                "compute_capability": 9.0,
            }
            devices = [
                cpu,
                *(Device(device_id=f"GPU-{self.random.bytes(16).hex()}", **facts) for _ in range(4)),
            ]
            for device in devices:
                cells.setdefault(
                    device.device_kind, None if device.device_kind in cells else cells_of(device)
                )
            self.nodes.append((name, [(device, cells[device.device_kind], 1 + n % 4) for device in devices]))

    def passports(self, sweep_id, nodes=slice(None)):
        for name, devices in self.nodes[nodes]:
            reports = tuple(self._report(*device) for device in devices)
            yield Passport(
                sweep_id=sweep_id,
                node=name,
                ray_node_id=name,
                labels={"ray.io/instance-type": "x"},
                reports=reports,
            )

    def _report(self, device, cells, age):
        scale = age * (1e-9 if device.cores else 1e-11)
        noise = np.exp(self.random.normal(0, 0.01, (CELLS, 2))).tolist()
        measurements = tuple(
            Measurement(
                c,
                "ok",
                None,
                s := a * (2e-6 + scale * (c.problem.volume / 50 or c.problem.size) / max(c.threads / 4, 1)),
                s if device.cores else s * b + 3e-10 * c.problem.size,
                s * b * 0.004,
                9,
                c.problem.size / s / 1e9,
                "GB/s",
                1e-7,
            )
            for c, (a, b) in zip(cells, noise, strict=True)
        )
        readings = (
            {"health": Health(clock_mhz=1980, temperature_c=int(self.random.integers(50, 60)))}
            if not device.cores
            else {}
        )
        return DeviceReport(
            device=device,
            versions={"numpy": "2.5"},
            bandwidths=Bandwidths(copy_bytes_per_s=4 / scale),
            measurements=measurements,
            **readings,
        )


def write_history(store, fleet, sweeps, step=timedelta(days=1), checks=0):
    """Publishes each sweep as a registry does. To save time, a sweep is the first one with fresh noise."""
    start = datetime.now(UTC) - step * (sweeps + 1)
    first = pa.concat_tables(passport_table(p, start) for p in fleet.passports("first")).combine_chunks()
    writer.create(store.folder)
    events = [(start + step * n, None) for n in range(sweeps)]
    events += [(start + step * sweeps * (n + 0.37) / checks, n % len(fleet.nodes)) for n in range(checks)]
    for number, (at, node) in enumerate(sorted(events, key=lambda event: event[0])):
        table = first if node is None else first.slice(5 * node, 5)
        name, end = f"{at:%Y%m%dT%H%M%S}-{number:08x}", at + timedelta(seconds=10)
        panel = "quick" if node is None else "check"
        sweep = Sweep(
            sweep_id=name,
            panel=panel,
            whole_cluster=node is None,
            started_at=at,
            finished_at=end,
            nodes=len(table) // 5,
        )
        writer.publish(
            store.folder, name, [_renewed(table, name, at, fleet.random)], writer.sweeps_table([sweep], name)
        )


def _renewed(table, sweep_id, at, random):
    nested = table["cells"].combine_chunks()
    cells = nested.flatten()
    columns = dict(zip(cells.type.names, cells.flatten(), strict=True))
    noise = np.exp(0.01 * random.standard_normal((2, len(cells)), np.float32))
    on_cpu = columns["threads"].to_numpy() > 0
    factors = noise[0], np.where(on_cpu, noise[0], noise[1]), noise[1] ** 30, 1 / noise[0]
    columns |= {name: pa.array(columns[name].to_numpy() * f) for name, f in zip(NOISY, factors, strict=True)}
    times = np.datetime64(at.replace(tzinfo=None), "us") + 1000 * (1 + np.arange(len(table)) // 5)
    fresh = {
        "cells": pa.ListArray.from_arrays(
            np.arange(len(table) + 1) * CELLS,
            pa.StructArray.from_arrays(list(columns.values()), list(columns)),
        ),
        "sweep_id": pa.repeat(sweep_id, len(table)),
        "measured_at": pa.array(times, table["measured_at"].type),
    }
    return pa.table({name: fresh.get(name, table[name]) for name in table.column_names})
