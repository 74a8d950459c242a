"""Timing on a device that others use too, or that is too slow for its deadline."""

import itertools
import math
from types import SimpleNamespace

import pytest

from passport.cluster.probing.sweep import _trouble
from passport.kernels import contention, host, probe, timing
from passport.kernels.cpu.backend import HostSession
from passport.model.records import Device
from tests.panels import panel
from tests.passports import measured, report
from tests.sweeps import only_disturbed, rivals

CPU = host.describe_cpu("here", 1)


class Bench:
    """A device on a fake clock. A rival triples the time of the runs that start within its span."""

    window_s = 0.05

    def __init__(self, rival=(0, 0)):
        self.now, self.order, self.looks = 0.0, [], 0
        self._rival, self._met = rival, False

    def series(self, label, *times_s, threads=1):
        times = itertools.cycle(times_s)

        def timer(repeats):
            met = self._rival[0] <= self.now < self._rival[1]
            seconds = repeats * next(times) * (3 if met else 1)
            self.now, self._met = self.now + seconds, self._met or met
            self.order.append(label)
            return seconds

        return timing.Series(label, timer, threads)

    def begin(self):
        self._met = False

    def look(self):
        met, self._met, self.looks = self._met, False, self.looks + 1
        return lambda threads: met

    def sample(self, cells, budget_s):
        list(timing.Sampler(self, lambda: self.now).sample(cells, budget_s))


def test_sampling_interleaves_and_stops_when_tight_or_out_of_time():
    bench = Bench()
    steady, noisy = bench.series("steady", 0.01), bench.series("noisy", 0.01, 0.03)
    bench.sample([steady, noisy], 0.3)
    assert bench.order[:4] == ["steady", "noisy"] * 2
    assert (len(steady.samples), steady.median_s, steady.spread_s) == (7, 0.01, 0)
    assert 7 < len(noisy.samples) < timing.MAX_ROUNDS
    assert noisy.spread_s == pytest.approx(0.01)


def test_an_undisturbed_device_leaves_its_budget_unspent_and_is_seldom_asked():
    bench = Bench()
    bench.sample([bench.series("steady", 0.01), bench.series("noisy", 0.01, 0.03)], 100)
    assert len(bench.order) == 7 + timing.MAX_ROUNDS
    assert bench.looks <= bench.now / bench.window_s + 1


@pytest.mark.parametrize("rival", [(0, 3), (0, 0.1), (0.2, 9)], ids=["outlasts the rounds", "early", "late"])
@pytest.mark.parametrize("latency_s", [0.01, 0.004])
def test_a_passing_rival_leaves_no_trace(rival, latency_s):
    bench = Bench(rival)
    cell = bench.series("", latency_s, latency_s * 1.05)
    bench.sample([cell], 5)
    assert cell.disturbed and not cell.is_shared
    assert max(cell.kept) < 1.1 * latency_s


def test_a_lasting_rival_costs_the_budget_and_no_more():
    bench = Bench((0, math.inf))
    cell = bench.series("", 0.01)
    bench.sample([cell], 2)
    assert cell.is_shared and cell.median_s == pytest.approx(0.03)
    assert 2 < bench.now < 2.1


def test_a_cell_is_shared_only_if_disturbed_samples_can_move_its_median():
    assert not timing.Series("", None, samples=[1, 1], disturbed=[3]).is_shared
    assert timing.Series("", None, samples=[1], disturbed=[3, 3]).is_shared


@pytest.mark.parametrize("rival, unseen", [((0.01, math.inf), 1), ((0, 0.2), 4)], ids=["came", "went"])
def test_a_stretch_in_which_a_rival_hides_is_not_taken_for_clean(rival, unseen):
    bench = Bench(rival)
    look = bench.look

    def averaging():
        crowds = look()
        return lambda threads, missed=bench.looks == unseen: crowds(threads) and not missed

    bench.look = averaging
    cell = bench.series("", 0.01)
    bench.sample([cell], 1)
    assert cell.disturbed and all(sample < 0.02 for sample in cell.samples)


@pytest.mark.parametrize(
    "rival, times_s", [((0, 0.1), [0.4]), ((0, 0), [0.3, 0.5, 0.4])], ids=["shared", "unsteady"]
)
def test_a_slow_doubtful_cell_has_first_claim_on_the_budget(rival, times_s):
    bench = Bench(rival)
    slow = bench.series("slow", *times_s)
    quick = [bench.series("quick", 0.01, 0.0105) for _ in range(20)]
    bench.sample([slow, *quick], 1.5)
    assert bench.order.count("slow") > timing.MIN_ROUNDS


def test_a_gpu_is_disturbed_only_while_a_newcomer_is_there(monkeypatch):
    counts = iter([1, 1, 2, 1, 1])
    monkeypatch.setattr(contention.gpus, "processes", lambda device_id: [0] * next(counts))
    gpu = contention.contention_on(Device(device_id="g", device_kind="gpu", device_model="g"))
    gpu.begin()
    assert [gpu.look()(0) for _ in range(4)] == [False, True, False, False]


LAYOUTS = {
    "v2": {
        "proc/self/cgroup": "0::/pod/app",
        "sys/fs/cgroup/pod/app/cpu.max": "max 100000",
        "sys/fs/cgroup/pod/cpu.max": "{quota} 100000",
        "sys/fs/cgroup/pod/cpu.stat": "usage_usec {used}\nnr_periods 99\nnr_throttled {throttles}",
    },
    **{
        f"v1 with usage under {mount}": {
            "proc/self/cgroup": "3:cpu:/x",
            "sys/fs/cgroup/cpu/x/cpu.cfs_quota_us": "{quota}",
            "sys/fs/cgroup/cpu/x/cpu.cfs_period_us": "100000",
            "sys/fs/cgroup/cpu/x/cpu.stat": "nr_periods 99\nnr_throttled {throttles}\nthrottled_time 5",
            f"sys/fs/cgroup/{mount}/x/cpuacct.usage": "{used}000",
        }
        for mount in ("cpu", "cpuacct")
    },
}


@pytest.fixture(params=LAYOUTS)
def container(request, tmp_path, monkeypatch):
    """On a host with 64 cores. Each call lets time pass, with loads in cores, and says who was disturbed."""
    state = SimpleNamespace(at=0.0, own_s=0.0, all_s=0.0, throttles=0)

    def write(quota):
        counters = {"quota": int(quota * 1e5), "used": int(state.all_s * 1e6), "throttles": state.throttles}
        for name, text in LAYOUTS[request.param].items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text.format(**counters))

    def start(quota):
        write(quota)
        cpu = contention.CpuContention(CPU.model_copy(update={"cpu_quota": quota}), tmp_path)
        cpu.begin()

        def elapse(own, others, throttled, quota=quota, seconds=1):
            state.at += seconds
            state.own_s += own * seconds
            state.all_s += (own + others) * seconds
            state.throttles += throttled
            write(quota)
            return cpu.look()

        return elapse

    clocks = SimpleNamespace(monotonic=lambda: state.at, process_time=lambda: state.own_s)
    monkeypatch.setattr(contention, "time", clocks)
    monkeypatch.setattr(host, "affinity", lambda: set(range(64)))
    monkeypatch.setattr(
        contention.psutil, "cpu_times", lambda percpu: [SimpleNamespace(user=state.all_s, nice=0, system=0)]
    )
    return start


def test_rivals_inside_a_quota_disturb_only_when_it_runs_out(container):
    elapse = container(4)
    assert elapse(0.8, 3.2, True)(1)
    assert not elapse(1, 2, False)(1)
    assert elapse(3, 1, True)(4)


def test_a_probe_that_throttles_itself_is_not_disturbed_unless_its_quota_was_cut(container):
    elapse = container(2)
    assert not elapse(1.9, 0.1, True)(2)
    assert elapse(1, 0, True, quota=1)(2)


def test_a_quota_below_one_core(container):
    elapse = container(0.5)
    assert not elapse(0.45, 0.05, True)(1)
    assert elapse(0.25, 0.25, True)(1)


def test_the_agent_that_asks_for_the_turns_is_no_rival(container, monkeypatch):
    used_s = iter([0, 0.5])
    agent = SimpleNamespace(cpu_times=lambda: SimpleNamespace(user=next(used_s), system=0))
    monkeypatch.setattr(contention.psutil, "Process", {7: agent}.get)
    monkeypatch.setenv(contention.AGENT_PID_VARIABLE, "7")
    assert not container(1)(0.5, 0.5, True)(1)


def test_a_short_stretch_is_judged_with_the_time_before_it(container):
    elapse = container(2)
    elapse(1, 1, True)
    assert elapse(1, 0, False, seconds=0.01)(1)
    assert not elapse(1, 0, False)(1)


def test_real_rivals_mark_every_cell():
    prober = probe.Prober(CPU, panel({"class": "fft", "sizes": [2**20]}, siblings=False, budget_s=1), 100)
    steps = prober.steps()
    next(step for step in steps if step.share >= 0.5)
    with rivals():
        *_, last = steps
    assert {m.shared for m in last.interim.measurements} == {True}


@pytest.fixture
def slowed(monkeypatch):
    """Probes with a limit of 100 s, on a clock that only checks and timed runs advance."""
    now = [0.0]

    def taking(seconds, method):
        def slow(*arguments):
            now[0] += seconds
            return method(*arguments)

        return slow

    def steps(check_s, run_s):
        monkeypatch.setattr(probe.Prober, "_check", taking(check_s, probe.Prober._check))
        monkeypatch.setattr(HostSession, "time", taking(run_s, lambda self, run, repeats: 0.01))
        ten = panel({"class": "fft", "sizes": list(range(2, 12))}, siblings=False)
        return probe.Prober(CPU, ten, 100)

    monkeypatch.setattr(probe, "time", SimpleNamespace(monotonic=lambda: now[0]))
    monkeypatch.setattr(HostSession, "bandwidths", lambda *arguments: probe.Bandwidths())
    return steps


def test_slow_checks_leave_time_for_timing(slowed):
    result = slowed(check_s=15, run_s=0.1).run()
    statuses = [m.status for m in result.measurements]
    assert result.status == "timeout" and statuses == ["ok"] * 6 + ["timeout"] * 4


def test_progress_never_goes_back(slowed):
    shares = [step.share for step in slowed(check_s=8, run_s=0.1).steps()]
    assert shares == sorted(shares) and shares[-1] == 1


def test_cells_with_few_samples_are_kept_and_claim_no_spread(slowed):
    cells = slowed(check_s=0, run_s=7).run().measurements
    assert [(m.latency_s, m.samples, m.spread_s) for m in cells] == [(0.01, 2, 0)] * 5 + [(0.01, 1, None)] * 5


def test_an_interim_report_stands_in_for_a_probe_that_never_ends(slowed):
    interims = (step.interim for step in slowed(check_s=0, run_s=2).steps() if step.interim)
    third = next(itertools.islice(interims, 2, None))
    cut = probe.cut_short(third, "failed", "crashed")
    assert (cut.status, cut.reason) == ("failed", "crashed") and cut.versions
    assert [(m.status, m.reason) for m in cut.measurements] == [("ok", None)] * 3 + [
        ("failed", "crashed")
    ] * 7
    assert probe.cut_short(third.model_copy(update={"status": "wrong"}), "timeout", "hung").status == "wrong"


def test_a_device_is_a_trouble_only_if_every_measured_cell_was_disturbed():
    def trouble(*shared):
        cells = [measured(1, shared=each) for each in shared]
        gap = measured(1)._replace(status="not_probed")
        return _trouble("n", report("d").model_copy(update={"measurements": (*cells, gap)}))

    assert trouble(True, False) is None and trouble() is None
    line = str(trouble(True, True))
    assert line.startswith("busy: n (d)") and "outside" in line
    assert only_disturbed(line) and not only_disturbed(f"{line}\nfailed: m: died") and not only_disturbed("")
