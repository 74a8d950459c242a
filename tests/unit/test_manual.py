"""The docs and configs, against the code."""

import os
import re
import shutil

import pytest
import typer
import yaml

from passport import PassportError, Store
from passport.cli.main import app
from passport.model.panel import load_panel
from passport.model.settings import setting, store_path
from passport.store.database import PUBLIC_VIEWS
from tests.clusters import ROOT
from tests.manual import PAGES, blocks, commands

GROUP = typer.main.get_command(app)


def parse(name, *arguments):
    return GROUP.commands[name].make_context(name, list(arguments)).params


def test_every_command_has_an_example_that_parses():
    assert {words[0] for words in commands() if parse(*words)} == set(GROUP.commands)


def test_every_column_is_documented(store):
    text = (ROOT / "docs/reference/sql.md").read_text()
    columns = {name for view in PUBLIC_VIEWS for name in store.sql(f"FROM {view}").column_names}
    assert columns - set(re.findall(r"`(\w+)`", text)) == set()


def test_the_recipes_run(tmp_path):
    store = Store(shutil.copytree(ROOT / "tests/stores/format-1/store", tmp_path / "store"))
    driver, slowest, _ = (store.rows(query)[1] for query in blocks("sql", [ROOT / "docs/reference/sql.md"]))
    assert driver == [("1", "2", "fft", 2.0)] and slowest[0][2] == "c"


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    def anchors(path):
        headings = re.findall(r"^#+ (.*)", path.read_text(), re.M)
        return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}

    for to, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)", page.read_text()):
        target = page.parent / to if to else page
        assert target.exists() and (not anchor or anchor in anchors(target)), (to, anchor)


def test_the_commands_in_the_kuberay_files_parse():
    def found(value):
        if isinstance(value, dict):
            yield from [value["entrypoint"].split()] if "entrypoint" in value else [value.get("command")]
        for item in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
            yield from filter(None, found(item))

    documents = [
        d for path in ROOT.glob("configs/kuberay/*.yaml") for d in yaml.safe_load_all(path.read_text())
    ]
    assert {words[1] for words in found(documents) if parse(*words[1:])} == {
        "check",
        "sweep",
        "watch",
        "serve",
    }


def test_the_panel_in_configs_loads():
    assert len(load_panel(ROOT / "configs/panels/matmul.toml").probes) == 2


def test_flags_outrank_the_environment_and_that_the_file(monkeypatch):
    monkeypatch.setenv("PASSPORT_CONFIG", str(ROOT / "configs/settings.toml"))
    assert store_path() == os.path.expanduser("~/fleet-passports") and setting("address") is None
    monkeypatch.setenv("PASSPORT_EVERY", "2h")
    monkeypatch.setenv("RAY_ADDRESS", "a:1")
    assert (setting("every"), setting("every", "3h"), setting("address")) == ("2h", "3h", "a:1")


def test_a_settings_file_as_windows_saves_it_and_a_mistyped_one(monkeypatch, tmp_path):
    monkeypatch.setenv("PASSPORT_CONFIG", str(file := tmp_path / "s.toml"))
    file.write_bytes('store = "données"\r\naddress = "b:2"\r\n'.encode("utf-8-sig"))
    assert (store_path(), setting("address")) == (str(tmp_path / "données"), "b:2")
    file.write_text('stoer = "x"')
    with pytest.raises(PassportError, match=f"{file}: unknown key 'stoer'. Did you mean 'store'"):
        store_path()


def test_completion_and_no_colour(cli):
    asked = {"_PASSPORT_COMPLETE": "complete_bash", "COMP_WORDS": "passport qua", "COMP_CWORD": "1"}
    assert cli(env=os.environ | asked).stdout.split() == ["quarantine"]
    assert "\x1b" not in cli("--help", env=os.environ | {"NO_COLOR": "1", "FORCE_COLOR": "1"}).stdout
