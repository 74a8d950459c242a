import json
import shutil

import pytest

import passport
from tests.clusters import OLD_ISA, Cluster
from tests.panels import TINY

# So that Ray marks a killed node dead in about 3 s, not 15.
QUICK_TO_NOTICE = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 500}


@pytest.fixture(scope="package")
def unlike(tmp_path_factory):
    """Two nodes of one core each, swept. The head is the slow one."""
    with Cluster() as cluster:
        cluster.add("old", f"--system-config={json.dumps(QUICK_TO_NOTICE)}", cores=[0], env=OLD_ISA)
        cluster.add("new", cores=[1])
        cluster.connect()
        cluster.store = tmp_path_factory.mktemp("swept") / "store"
        passport.sweep(TINY, store=cluster.store)
        yield cluster


@pytest.fixture(scope="module")
def fleet(unlike, tmp_path_factory):
    with passport.Fleet(store=shutil.copytree(unlike.store, tmp_path_factory.mktemp("s") / "s")) as fleet:
        yield fleet


@pytest.fixture
def doomed(unlike):
    """A third node, named "doomed", for the test to kill."""
    import ray

    from tests.clusters import eventually

    node = unlike.add("doomed", cores=[1])
    yield node
    unlike.nodes.pop("doomed").kill()
    eventually(lambda: sum(each["Alive"] for each in ray.nodes()) == 2)
