"""The commands `report` and `serve`, and the metrics in a real Prometheus."""

import json
import subprocess
import sys
from urllib.parse import quote

import pytest

from tests.clusters import ROOT, eventually, free_port
from tests.passports import built_once, measured, record, report
from tests.servers import get, need, running

NASTY = '<script>window.hacked=1</script><b>"\\\n{{plotly}}'


@pytest.fixture
@built_once
def filled(store):
    for slowness in (1, 1, 3, 3):
        cpu = report(NASTY, measured(8.0 * slowness), measured(1e-6 * slowness, size=1024), model=NASTY)
        gpu = report(
            "gpu", measured(1.0, threads=0), measured(0.1, size=1024, threads=0), kind="gpu", model="card"
        )
        record(store, {NASTY: [cpu], "box": [gpu]})


def test_the_report_is_written(filled, cli, tmp_path):
    cli("report", "-o", "out.html", "--store", filled.path)
    assert '"card"' in (tmp_path / "out.html").read_text()


@pytest.fixture
def served(filled, tmp_path):
    port = free_port()
    with running(
        sys.executable,
        "-m",
        "passport",
        "serve",
        "--listen",
        port,
        "--store",
        filled.path,
        log=tmp_path / "log",
    ):
        eventually(lambda: get(f"http://127.0.0.1:{port}/version"))
        assert "http://127.0.0.1" in (tmp_path / "log").read_text()
        yield f"127.0.0.1:{port}"


def test_serve_is_live_and_read_only(served, filled):
    url = f"http://{served}"
    assert "newcomer" not in get(url)[1]
    record(filled, {"newcomer": 1.0}, whole=False)
    assert "newcomer" in get(url)[1] and "newcomer" in get(f"{url}/metrics?sql=x")[1]
    assert [
        get(f"{url}/../FORMAT.1")[0],
        get(url, data=b"x")[0],
        get(url, headers={"Host": "a.invalid"})[0],
    ] == [404, 501, 403]


@pytest.mark.slow
def test_prometheus_scrapes_it_and_raises_the_alert(served, tmp_path):
    scrape = {"job_name": "passport", "scrape_interval": "1s", "static_configs": [{"targets": [served]}]}
    config = {
        "global": {"evaluation_interval": "1s"},
        "scrape_configs": [scrape],
        "rule_files": [str(ROOT / "configs/alerts.yaml")],
    }
    (tmp_path / "p.yaml").write_text(json.dumps(config))
    address = f"127.0.0.1:{free_port()}"

    def ask(query):
        status, body = get(f"http://{address}/api/v1/query?query={quote(query)}") or (0, "")
        return status == 200 and json.loads(body)["data"]["result"]

    options = (
        f"--config.file={tmp_path}/p.yaml",
        f"--storage.tsdb.path={tmp_path}/db",
        f"--web.listen-address={address}",
    )
    with running(need("prometheus"), *options, log=tmp_path / "prometheus.log"):
        (alert,) = eventually(lambda: ask('ALERTS{alertname="PassportDeviceDegraded"}'), 60)
        assert alert["metric"]["node"] == NASTY
        assert float(ask("min(passport_relative_speed)")[0]["value"][1]) == pytest.approx(1 / 24)
        assert len(ask("passport_age_seconds < 600")) == 2


def test_the_alert_rules():
    subprocess.run([need("promtool"), "check", "rules", ROOT / "configs/alerts.yaml"], check=True)
