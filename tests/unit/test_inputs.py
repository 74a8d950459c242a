"""Sizes, durations and panel files, as people type and save them."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from passport import PassportError
from passport.model.files import write_file
from passport.model.panel import load_panel
from passport.model.units import parse_duration, parse_size
from tests.clusters import ROOT

PANEL = '# café\nbudget_s = 2\n[[probe]]\nclass = "Dense-Linear"\nsizes = [64, "2^7"]\n'


@pytest.mark.parametrize("text, size", [("1e6", 10**6), ("2^20", 2**20), ("4M", 4 * 10**6), ("1.5Ki", 1536)])
def test_sizes(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize("text, seconds", [("90s", 90), ("1H", 3600), ("1h30m", 5400), ("2 weeks", 1209600)])
def test_durations(text, seconds):
    assert parse_duration(text) == seconds


@pytest.mark.parametrize("parse", [parse_size, parse_duration])
@pytest.mark.parametrize("text", ["", "0", "-1", "1.5", "9^99", "nan", "1,5h"])
def test_nonsense_is_refused(parse, text):
    with pytest.raises(PassportError):
        parse(text)


@pytest.mark.parametrize("data", [PANEL.encode(), PANEL.replace("\n", "\r\n").encode("utf-8-sig")])
def test_a_panel_as_editors_save_it(tmp_path, data):
    (tmp_path / "p.toml").write_bytes(data)
    (probe,) = load_panel(tmp_path / "p.toml").probes
    assert (probe.kernel_class, probe.sizes) == ("dense_linear", (64, 128))


@pytest.mark.parametrize(
    "data, cause",
    [
        (PANEL.replace("sizes", "sises").encode(), "'sises'. Did you mean 'sizes'"),
        (PANEL.replace("Linear", "Liner").encode(), "Did you mean 'dense_linear'"),
        (PANEL.replace("64", "99999").encode(), "more than 2\\^30"),
        (PANEL.encode("utf-16"), "save it as UTF-8"),
        (b"#" * 2**21, "1 MiB at most"),
    ],
    ids=["key", "class", "size", "utf-16", "huge"],
)
def test_a_bad_panel_names_the_file_and_the_cause(tmp_path, data, cause):
    (tmp_path / "p.toml").write_bytes(data)
    with pytest.raises(PassportError, match=f"p.toml.*{cause}"):
        load_panel(tmp_path / "p.toml")


def test_the_example_panel_loads():
    assert load_panel(ROOT / "configs/panels/matmul.toml").probes


def test_a_panel_may_name_an_op_for_its_class(tmp_path):
    (tmp_path / "p.toml").write_text('[[probe]]\nclass = "gemv"\nsizes = [64]')
    (problem,) = load_panel(tmp_path / "p.toml").probes[0].problems()
    assert (problem.kernel_class, problem.op) == ("dense_linear", "gemv")


def test_a_written_file_keeps_its_mode_and_links_and_is_whole_under_many_writers(tmp_path):
    (shared := tmp_path / "shared/file").parent.mkdir()
    shared.touch()
    shared.chmod(0o666)  # more than the umask gives
    write_file(shared, b"")
    assert shared.stat().st_mode & 0o777 == 0o666
    shutil.rmtree(shared.parent)

    (tmp_path / "file").touch(0o600)
    (link := tmp_path / "link").symlink_to("file")

    def write(number):
        write_file(link, bytes([number]) * 2**20)
        return len(link.read_bytes())

    with ThreadPoolExecutor(4) as threads:
        assert set(threads.map(write, range(40))) == {2**20}
    assert link.is_symlink() and link.stat().st_mode & 0o777 == 0o600 and len(list(tmp_path.iterdir())) == 2
