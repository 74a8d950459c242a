"""The report in a real browser: from a file, and live from a real server."""

import contextlib
import re
import shutil
import threading
import time
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from passport import Store
from passport.model.classes import CLASSES
from passport.model.units import parse_size
from passport.registry import Registry
from passport.report.data import gather
from passport.report.metrics import Snapshot
from passport.report.page import render
from passport.report.server import Server
from tests import report_fleets
from tests.passports import measured, record_bench, report
from tests.report_fleets import NASTY, cpu, crashed, gpu, publish
from tests.servers import need
from tests.terminal import run as run

PATIENCE_MS = 40_000
expect.set_options(timeout=PATIENCE_MS)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=need("chromium"),
            args=["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"],
        )


@contextlib.contextmanager
def tab(browser, url, **options):
    """It fails on an error in a script, and on any request that leaves the page's own place."""
    with browser.new_page(**options) as page:
        problems, place = [], url.partition("#")[0]
        page.set_default_timeout(PATIENCE_MS)
        page.on("pageerror", problems.append)
        page.on("request", lambda request: request.url.startswith(place) or problems.append(request.url))
        page.clock.install()
        page.goto(url)
        yield page
        assert (problems, page.get_attribute("body", "data-ready")) == ([], "yes")


def written(store):
    file = Path(store.path).with_suffix(".html")
    file.write_bytes(render(gather(store)))
    return file.as_uri()


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    report_fleets.mixed(store := Store(tmp_path_factory.mktemp("report") / "store"))
    record_bench(
        store, {"big": 0.02, "worker-1": 0.08, "worker-10": "failed", "unswept": 0.04}, function=NASTY
    )
    record_bench(store, {"big": 3.0})
    return store


@pytest.fixture(scope="module")
def shared_tab(browser, mixed):
    with tab(browser, written(mixed)) as page:
        yield page


@pytest.fixture
def page(shared_tab):
    """The report of `mixed` as a file, with nothing chosen. Loading one takes a second, so tests share it."""
    shared_tab.set_viewport_size({"width": 1280, "height": 720})
    go(shared_tab, "")
    return shared_tab


def go(page, choices):
    page.goto(f"{page.url.partition('#')[0]}#{choices}")


def type_filter(page, text):
    page.fill("#filter", text)
    page.clock.run_for(200)


def listed(page, section="devices"):
    return page.locator(f"#{section} tbody tr").evaluate_all("rows => rows.map(row => row.dataset.key)")


def rows(page, section):
    return [" ".join(text.split()) for text in page.locator(f"#{section} tbody tr").all_inner_texts()]


def lines(page, chart):
    return {trace["name"]: trace for trace in page.evaluate("id => document.getElementById(id).data", chart)}


def view(page):
    choices = page.input_value("#filter"), page.input_value("#class"), page.text_content("#device-about code")
    return *choices, listed(page)


def test_reload_back_and_a_sent_link_give_the_same_view(browser, page):
    views = [view(page)]
    for step in (
        lambda: [type_filter(page, text) for text in ("w", "wor", "worker")],  # one step of Back
        lambda: page.select_option("#class", "scan"),
        lambda: page.click("#devices [data-key='worker-10/cpu'] td:last-child"),
        lambda: page.click("#devices th:has-text('device') button"),
        lambda: page.click("#devices th:has-text('device') button"),
    ):
        step()
        views.append(view(page))
    assert views[-1] == (
        "worker",
        "scan",
        "worker-10/cpu",
        ["worker-11/cpu", "worker-10/cpu", "worker-1/cpu"],
    )
    with tab(browser, page.url) as other:
        assert view(other) == views[-1]
        expect(other.locator("#device-title")).to_be_in_viewport()
    page.reload()
    assert view(page) == views.pop()
    for earlier in reversed(views):
        page.go_back()
        assert view(page) == earlier


def test_an_address_that_no_longer_fits(page):
    go(page, "device=gone&class=nothing&sort=-nothing&bench=%")
    assert "no device named gone" in page.inner_text("#device-section") and page.is_hidden("#history")
    assert page.input_value("#class") == "fft" and len(listed(page)) == 7
    assert "a class named nothing, so this page shows fft" in page.text_content("#warnings")
    assert "no bench named %" in page.text_content("#warnings")


def test_an_address_takes_names_as_the_commands_do(page):
    for choices in ("class=SCAN&device=BIG/c&sort=-FFT", "class=prefix-sum&device=big&sort=-fft"):
        go(page, choices)
        assert view(page)[1:3] == ("scan", "big/cpu") and listed(page)[0] == "GPU-a"
    go(page, "device=gpu-")
    assert "gpu- fits 2 devices" in page.text_content("#device-about")


def test_names_stay_text(page):
    page.locator("#attention .device").first.click()
    assert page.evaluate("window.hacked") is None and page.locator("main b").count() == 0
    assert NASTY in page.text_content("#attention") and NASTY in page.text_content("#bench")
    type_filter(page, "script")
    assert len(listed(page)) == 2


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("worker-1", ["worker-1/cpu"]),
        ("WORKER-1*", ["worker-1/cpu", "worker-10/cpu", "worker-11/cpu"]),
        ("big gpu", ["GPU-a"]),
        ("card slowdown", ["GPU-b"]),
        ('"gpu-a" healthy', ["GPU-a"]),
    ],
)
def test_the_filter_chooses_the_device(page, text, expected):
    go(page, "device=big/cpu")
    type_filter(page, text)
    assert (listed(page), page.text_content("#device-about code")) == (expected, expected[0])
    assert f"{len(expected)} of 7 shown" in page.text_content("#shown")


def test_a_filter_never_passes_for_good_news(page):
    type_filter(page, "wroker")
    assert "0 of 7 shown" in page.text_content("#attention") and page.is_hidden("#curves")
    type_filter(page, "worker")
    assert page.text_content("#attention") == "The filter hides 2 devices that need attention."


def test_the_keyboard_reaches_and_leaves_every_row(page):
    page.focus("#devices th:has-text('fft') button")
    page.keyboard.press("Enter")
    page.keyboard.press("Enter")
    assert listed(page)[0] == "GPU-a"
    expect(page.locator("#devices th[aria-sort] button")).to_be_focused()
    page.keyboard.press("Tab")
    for id_ in listed(page):
        page.keyboard.press("Tab")
        assert page.evaluate("document.activeElement.closest('tr').dataset.key") == id_
    page.keyboard.press("Shift+Tab")
    page.keyboard.press("Enter")
    assert page.text_content("#device-about code") == listed(page)[-2]
    expect(page.locator("#device-title")).to_be_focused()


def test_the_gpu_wins_where_fastest_says_so(page, mixed, cli):
    assert cli.json("fastest", "fft", "--size", "2^18", "--store", mixed.path)[0]["device_id"] == "big/cpu"
    assert page.text_content("#overtakes") == (
        "In the whole fleet, a GPU is fastest from 2^22 elements. "
        "With copies from and to the host, it is fastest at no measured size."
    )
    curves = lines(page, "curves")
    assert curves["Zen, 64 cores"]["y"][2] < curves["Card"]["y"][2] < curves["Zen, 2 cores"]["y"][2]


@pytest.mark.parametrize("seed", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_it_agrees_with_fastest_by_size_on_generated_fleets(browser, store, seed):
    report_fleets.generated(store, seed)
    winners, kinds = (
        store.records("FROM fastest_by_size"),
        dict(store.rows("SELECT device_id, device_kind FROM devices")[1]),
    )
    with tab(browser, written(store)) as page:
        for name in CLASSES:
            go(page, f"class={name}")
            own = [row for row in winners if row["kernel_class"] == name]
            claims = re.findall(r"is fastest ([^.]*)\.", page.text_content("#overtakes"))
            for claim, column in zip(claims, ("device_id", "round_trip_device_id"), strict=True):
                sizes = [parse_size(size) for size in re.findall(r"\d[\d^,]*", claim)]
                claimed = [
                    row["size"] in sizes or (claim.startswith("from") and row["size"] > sizes[0])
                    for row in own
                ]
                assert claimed == [kinds[row[column]] == "gpu" for row in own], claim
            curves = [line for label, line in lines(page, "curves").items() if "copies" not in label]
            for row in own:
                lowest = min(
                    y
                    for line in curves
                    for x, y in zip(line["x"], line["y"], strict=True)
                    if x == row["size"]
                )
                assert lowest == pytest.approx(row["latency_s"], rel=1e-4)


def test_the_fastest_of_each_class_and_units(page, mixed):
    for row in mixed.records("FROM fastest"):
        assert (
            page.get_attribute(f"#fastest [data-key={row['kernel_class']}] .device", "title")
            == row["device_id"]
        )
    assert page.inner_text("#fastest [data-key=fft]").split("\n")[:2] == [
        "fft 2^22 elements",
        "1.09 TB/s 919 µs",
    ]
    type_filter(page, "worker-11")
    assert rows(page, "devices")[0].endswith("1 day ago 4.77 GB/s? 0.44% 2.5 GB/s 3.1%")
    assert "64 GiB" in page.inner_text("#passport")


def test_a_model_has_one_colour(page):
    def colours():
        drawn = [
            lines(page, "curves")["Card"],
            lines(page, "spread")["Card"],
            *lines(page, "soak-curves").values(),
        ]
        dots = page.locator(".model[title=Card] i").evaluate_all(
            "dots => dots.map(dot => dot.getAttribute('style'))"
        )
        return {line["line"]["color"] for line in drawn} | {style.split()[-1] for style in dots}

    (colour,) = colours()
    assert lines(page, "curves")["Zen, 2 cores"]["line"]["color"] != colour
    type_filter(page, "gpu")
    assert colours() == {colour}


def test_a_cpu_that_is_slow_only_on_all_threads(page):
    type_filter(page, "script cpu")
    history = lines(page, "history")
    assert (history["fft, all threads"]["y"], history["fft, one thread"]["y"]) == ([1, 1, 3, 3], [1] * 4)
    assert "slowdown: unknown" in page.text_content("#history")


def test_links_soaks_and_benches(page):
    assert rows(page, "links") == [
        "big worker-1 100 MB/s 200 µs 1 day ago",
        "worker-10 big 1.25 GB/s 200 µs 1 day ago",
    ]
    assert rows(page, "soaks") == ["big · GPU Card 5 min 1.5 TFLOP/s 75% 3 days ago"]
    assert lines(page, "soak-curves")["big · GPU"]["y"] == [1] * 2 + [0.75] * 8
    assert "3 s 100%" in rows(page, "benches")[0]
    page.select_option("#bench", index=1)
    assert listed(page, "benches") == ["big/cpu", "unswept/cpu", "worker-1/cpu", "worker-10/cpu"]
    assert "80 ms 25%" in rows(page, "benches")[2] and "failed: made up" in rows(page, "benches")[3]
    type_filter(page, "worker-1")
    assert (listed(page, "benches"), len(listed(page, "links"))) == (["worker-1/cpu"], 1)
    assert page.is_hidden("#soaks-section")


def test_a_phone(page):
    page.set_viewport_size({"width": 390, "height": 800})
    expect(page.locator("html")).to_have_js_property("scrollWidth", 390)
    squeezed = """cells => cells.filter(cell => {
        const range = document.createRange();
        range.selectNodeContents(cell);
        const {width, height} = range.getBoundingClientRect();
        return height > 50 && width < 140;
    }).map(cell => cell.textContent)"""
    assert page.locator("td, dd, dt, p, h2, li").evaluate_all(squeezed) == []
    assert page.locator("#attention .prose div").first.bounding_box()["width"] > 200


@pytest.mark.slow
def test_a_fleet_wide_slowdown_is_one_line(browser, store, run):
    report_fleets.slowed_together(store)
    assert store.rows("SELECT count(*) FROM drift WHERE kind = 'fleet'")[1] == [(2240,)]
    summary, _ = run("drift", "--store", store.path, code=3)[0].splitlines()
    assert summary.startswith("280 devices on 10 nodes slowed with the fleet, in 8 classes, typically 1.5×")
    with tab(browser, written(store)) as page:
        assert page.locator("#attention > *").count() == 1
        assert "280 GPUs on 10 nodes slowed with the fleet, typically by 1.5×" in page.text_content(
            "#attention"
        )
        page.click("text=List them")
        assert "280 of 280 shown" in page.text_content("#shown")
        page.click("#devices .more")
        assert len(listed(page)) == 60 and len(listed(page, "models")) == 1
        go(page, "device=GPU-9-9")  # the last
        assert "fleet: 1.5× slower" in page.text_content("#changes")
        assert [line["y"] for line in lines(page, "history").values()] == [[1, 1, 1.5, 1.5]]


@contextlib.contextmanager
def serving(store, port=0):
    with Server(str(port), store.version, lambda: gather(store), lambda: Snapshot.of(store)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield server
        finally:
            server.shutdown()


def poll_until(page, selector, text):
    """The page asks again only once it has an answer, so a single jump of its clock might come too early."""
    deadline = time.monotonic() + PATIENCE_MS / 1000
    while text not in page.text_content(selector):
        assert time.monotonic() < deadline, page.text_content(selector)
        page.clock.fast_forward(1000)
        time.sleep(0.02)


def test_a_quarantine_arrives_in_place(browser, mixed, store):
    shutil.copytree(mixed.path, store.path)
    with serving(store) as server, tab(browser, f"{server.url}#filter=card") as page:
        assert page.text_content("#device-about code") == "GPU-b"  # only by default
        page.focus("#devices [data-key=GPU-a] a")
        page.evaluate("getSelection().selectAllChildren(document.querySelector('#device-about code'))")
        page.locator("#history").scroll_into_view_if_needed()
        place = page.locator("#history").bounding_box()
        Registry(store).act("quarantine", "GPU-a", "fan <failure>")
        poll_until(page, "#devices [data-key=GPU-a]", "quarantined")
        expect(page.locator("#devices [data-key=GPU-a] a")).to_be_focused()
        assert page.evaluate("getSelection().toString()") == "GPU-b"
        assert page.locator("#history").bounding_box() == pytest.approx(place, abs=1)
        assert page.input_value("#filter") == "card" and "device=GPU-b" in page.url

        Registry(store).act("quarantine", "GPU-b", "was slow before")
        poll_until(page, "#attention", "was slow before")
        for at, id_, reason in store.rows(
            "SELECT recorded_at, device_id, reason FROM states WHERE action = 'quarantine'"
        )[1]:
            go(page, f"device={id_}")
            told = f"{at.astimezone(UTC):%Y-%m-%d %H:%M} UTC"
            assert f"{told}quarantined: {reason}" in page.text_content(f"#attention [data-key={id_}]")
            assert f"{told} quarantine: {reason}" in rows(page, "changes")
            assert f"quarantine: {reason}" in page.text_content("#history")


def test_stale_and_recovery_from_an_empty_store_on(browser, store):
    Path(store.path).mkdir()
    (unreadable := Path(store.path, "FORMAT.99")).touch()
    with contextlib.ExitStack() as first_server:
        server = first_server.enter_context(serving(store))
        with tab(browser, server.url) as page:  # its very first answer is a 503
            assert "Stale" in page.text_content("#status") and "format" in page.text_content("#warnings")
            unreadable.unlink()
            poll_until(page, "#status", "No sweep yetLive")
            assert "passport sweep" in page.inner_text("main") and page.locator(".chart:visible").count() == 0

            for digest in ("aa", "bb"):
                record_bench(store, {"only": 1.0}, arguments_hash=digest)
            poll_until(page, "#bench", "work.step(float32[8]), arguments bb")
            assert page.is_visible("#benches")

            publish(store, {"only": [cpu("only/cpu", 2)]})
            poll_until(page, "#status", "Last sweep")
            assert rows(page, "devices")[0].endswith("4.77 GB/s 210 ms 2.5 GB/s 400 ms")
            assert [chart.get_attribute("id") for chart in page.locator(".chart:visible").all()] == ["curves"]

            unreadable.touch()
            poll_until(page, "#warnings", "answered 503")
            unreadable.unlink()
            poll_until(page, "#status", "Live")
            first_server.close()
            poll_until(page, "#warnings", "does not answer")
            assert page.title().startswith("(stale)") and listed(page) == ["only/cpu"]
            with serving(store, server.server_address[1]):
                poll_until(page, "#status", "Live")
                assert page.text_content("#warnings") == ""
            with Server(str(server.server_address[1]), str, dict, dict):  # it listens, but never answers
                poll_until(page, "#warnings", "does not answer")


@pytest.mark.slow
def test_an_old_store_says_so_and_a_file_ages(browser, store):
    node, ids = "raycluster-prod-gpu-group-worker-4xk2p", [f"GPU-0123456789ab-{i}" for i in range(2)]
    publish(store, {node: [*map(gpu, ids)]}, days_ago=20.5)
    publish(store, {}, panel="roll call")
    publish(store, {node: [crashed(ids[0])], "b": [report("b/cpu", measured("failed"))]})
    with tab(browser, written(store)) as page:
        day = f"{datetime.now(UTC) - timedelta(days=20.5):%Y-%m-%d}"
        assert f"The last sweep with results was 20 days ago, on {day}" in page.text_content("#warnings")
        assert "No probe has measured 1 device yet" in page.text_content("#attention")
        assert "probe failed: no driver" in page.text_content("#attention")
        assert "its newest probe failed" in page.text_content("#devices")
        assert "2 probes failed" in page.text_content("#summary")
        assert page.text_content("#passport [data-key=status] dd") == "failed"
        names = page.locator("#devices .device")
        assert len(set(names.all_text_contents())) == 3
        for width in (1280, 390):
            page.set_viewport_size({"width": width, "height": 800})
            assert names.evaluate_all("names => names.every(name => name.scrollWidth <= name.clientWidth)")
        page.clock.fast_forward(3 * 86400 * 1000)
        assert (
            page.text_content("#status")
            == "Last sweep 3 days ago measured nothingLast results 23 days agoFile written 3 days ago"
        )


def test_what_follows_from_the_clock_is_served_anew(mixed, monkeypatch):
    with serving(mixed) as server:
        before, later = server.version(), time.time() + 3600
        monkeypatch.setattr(time, "time", lambda: later)
        assert server.version() != before
