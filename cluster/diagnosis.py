"""What `passport doctor` finds out about the cluster."""

import time
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from passport.cluster.connect import live_nodes
from passport.cluster.remote import Remote, fetch
from passport.cluster.scout import Scout
from passport.kernels.software import Setup
from passport.model.errors import PassportError

_PATIENCE_S = 30


class Diagnosis(NamedTuple):
    subject: str
    status: str  # ok, note or fault
    finding: str
    fix: str | None = None


def of_setup(setup: Setup) -> Iterator[Diagnosis]:
    yield from (Diagnosis(f"node {setup.node}", "fault", *problem) for problem in setup.problems)
    if not setup.problems:
        yield Diagnosis(f"node {setup.node}", "ok", ", ".join(map(" ".join, setup.versions.items())))


def of_nodes() -> Iterator[Diagnosis]:
    nodes = live_nodes()
    yield Diagnosis("cluster", "ok", f"joined, and any token was accepted; {len(nodes)} live node(s)")
    scouts = {id_: Remote(Scout, where=id_) for id_ in nodes}
    asked = {id_: scout.send("inspect") for id_, scout in scouts.items()}
    give_up, setups = time.monotonic() + _PATIENCE_S, []
    for id_, answer in asked.items():
        try:
            setups.append(fetch(answer, give_up - time.monotonic()))
            yield from of_setup(setups[-1])
        except PassportError as error:
            name = "node {NodeManagerHostname} ({NodeManagerAddress})".format(**nodes[id_])
            lacking = "not installed" in str(error)
            yield Diagnosis(
                name,
                "fault",
                str(error),
                "install hardware-passport there" if lacking else "restart Ray there",
            )
        scouts[id_].kill()
    for name, count in Counter(setup.node for setup in setups).items():
        if count > 1:
            fix = "set PASSPORT_NODE_NAME on each, before `ray start`"
            yield Diagnosis(
                f"node {name}",
                "fault",
                f"{count} live nodes have this name, so none is watched for drift",
                fix,
            )
    for library in sorted({name for setup in setups for name in setup.versions}):
        having = {setup.versions[library]: setup.node for setup in setups if library in setup.versions}
        if len(having) > 1:
            listed = ", ".join(f"{version} on {node}" for version, node in having.items())
            yield Diagnosis(
                "versions",
                "note",
                f"{library} differs: {listed}",
                "install one version, or speeds will differ with it",
            )
