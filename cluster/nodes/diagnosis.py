"""What `passport doctor` finds out about the cluster."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from passport.cluster.nodes.inspector import ask_nodes
from passport.cluster.runtime.connect import live_nodes
from passport.kernels.software import Setup
from passport.model.units import counted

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
    yield Diagnosis(
        "cluster", "ok", f"joined, and any token was accepted; {counted(len(nodes), 'live node')}"
    )
    answers, errors = ask_nodes("inspect", dict.fromkeys(nodes, ()), _PATIENCE_S)
    setups = list(answers.values())
    for setup in setups:
        yield from of_setup(setup)
    for id_, error in errors.items():
        name = "node {NodeManagerHostname} ({NodeManagerAddress})".format(**nodes[id_])
        fix = "install hardware-passport there" if "not installed" in str(error) else "restart Ray there"
        yield Diagnosis(name, "fault", str(error), fix)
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
