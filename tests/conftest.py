import os
import shutil
import signal
from pathlib import Path

import pytest
from auditing import bare_run
from hypothesis import settings
from playwright.sync_api import sync_playwright
from sandboxes import machine_called
from support import Project

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=150)
settings.load_profile("seeded")
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it, and so would ours


@pytest.fixture(autouse=True)
def _own_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("NIGHTBOOK_CACHE", str(tmp_path_factory.mktemp("cache")))
    monkeypatch.delenv("NIGHTBOOK_SUITE", raising=False)


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path / "suite")


@pytest.fixture
def machine(request):
    with machine_called(getattr(request, "param", "landlock")) as made:
        yield made
        assert not made.processes()


@pytest.fixture(scope="session")
def real_data():
    if not os.environ.get("NIGHTBOOK_TEST_DATA"):
        pytest.skip("NIGHTBOOK_TEST_DATA does not name the folder with others' logs and data sets")
    return Path(os.environ["NIGHTBOOK_TEST_DATA"])


@pytest.fixture
def run(tmp_path):
    return bare_run(tmp_path)


@pytest.fixture
def page():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not on the PATH")
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=chromium, args=QUIET) as browser:
        yield browser.new_page()
