import platform
import shutil

import pytest

import passport
from tests.clusters import OLD_ISA, Cluster, free_port
from tests.panels import panel

needs_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="the old instruction set is x86's")
ROUTING = panel(
    {"class": "dense_linear", "sizes": [128, 512, 2048]},
    {"class": "divergent", "sizes": [2**16]},
    siblings=False,
)


@pytest.fixture(scope="package")
def unlike(tmp_path_factory):
    """Two nodes of one core each, swept. The head is the slow one, which Ray alone would prefer."""
    with Cluster() as cluster:
        cluster.client_port = free_port()
        cluster.add("old", f"--ray-client-server-port={cluster.client_port}", cores=[0], env=OLD_ISA)
        cluster.add("new", '--resources={"special": 1}', cores=[1])
        cluster.connect()
        cluster.store = tmp_path_factory.mktemp("swept") / "store"
        cluster.swept = passport.sweep(ROUTING, store=cluster.store)
        yield cluster


@pytest.fixture(scope="class")
def fleet(unlike, tmp_path_factory):
    """Shared by the tests of a class."""
    with passport.Fleet(store=shutil.copytree(unlike.store, tmp_path_factory.mktemp("s") / "s")) as fleet:
        yield fleet
