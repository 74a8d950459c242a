"""CPython's own cases for every executor, on a Fleet. test_cpython.py runs this in a process of its own."""

import unittest
from importlib import import_module

from tests.clusters import Cluster, isolate

home = isolate()

import passport  # noqa: E402
from tests.panels import TINY  # noqa: E402

if hasattr(import_module("test.test_concurrent_futures"), "__path__"):  # later versions split it up
    from test.test_concurrent_futures.executor import ExecutorTest
    from test.test_concurrent_futures.test_as_completed import AsCompletedTests
    from test.test_concurrent_futures.test_shutdown import ExecutorShutdownTest
    from test.test_concurrent_futures.test_wait import WaitTests
else:
    from test.test_concurrent_futures import AsCompletedTests, ExecutorShutdownTest, ExecutorTest, WaitTests


class OnAFleet(unittest.TestCase):
    worker_count = 5

    def setUp(self):
        self.executor = passport.Fleet(store=home / "store", idle_s=600)
        self.executor.warm()

    def tearDown(self):
        self.executor.shutdown(cancel_futures=True)


class Shared(unittest.TestCase):
    """One Fleet serves the cases that do not shut it down."""

    setUpClass, tearDownClass = classmethod(OnAFleet.setUp), classmethod(OnAFleet.tearDown)


class Running(ExecutorTest, WaitTests, AsCompletedTests, Shared):
    test_max_workers_negative = None  # a Fleet has no such argument
    test_shutdown_race_issue12456 = None


class Ending(ExecutorShutdownTest, OnAFleet):
    test_shutdown_race_issue12456 = ExecutorTest.test_shutdown_race_issue12456
    # These start a program that imports the executor from concurrent.futures.
    test_interpreter_shutdown = test_submit_after_interpreter_shutdown = test_hang_gh83386 = None


with Cluster() as cluster:
    cluster.add("head", cpus=5)
    cluster.connect()
    passport.sweep(TINY, store=home / "store")
    unittest.main(defaultTest=["Running", "Ending"], verbosity=2)
