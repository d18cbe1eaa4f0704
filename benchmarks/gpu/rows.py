"""A pytest plugin that writes a row when a test begins and when it ends, so that a time limit loses no result."""

import json
from pathlib import Path

import pytest


class Rows:
    def __init__(self, file: Path) -> None:
        self._file = file

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self._write(nodeid, status="unfinished")

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.failed:
            errors = [line[1:].strip() for line in report.longreprtext.splitlines() if line.startswith("E ")]
            self._write(report.nodeid, status="failed", reason="\n".join(errors), seconds=report.duration)
        elif isinstance(report.longrepr, tuple):
            self._write(report.nodeid, status="skipped", reason=report.longrepr[2])
        elif report.when == "call":
            self._write(report.nodeid, status="passed", seconds=report.duration)

    def _write(self, nodeid: str, **row: object) -> None:
        with self._file.open("a") as file:
            print(json.dumps({"name": nodeid.partition("::")[2]} | row), file=file)


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--rows", type=Path, help="the file for the rows")
    parser.addoption("--share", default="1/1", help="as in 2/6, for every sixth test from the second on")


def pytest_configure(config: pytest.Config) -> None:
    config.pluginmanager.register(Rows(config.getoption("rows")))


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    first, step = map(int, config.getoption("share").split("/"))
    items[:] = items[first - 1 :: step]
