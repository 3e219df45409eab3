from dataclasses import asdict

import pytest

from bench import measure, report
from bench.rows import SELECTIONS
from bench.workloads import WORKLOADS

_RESULTS = pytest.StashKey[dict]()
_PLANNED = pytest.StashKey[int]()
_ENVIRONMENT = pytest.StashKey[dict]()


def pytest_addoption(parser):
    parser.addoption("--selection", choices=list(SELECTIONS), default="full")


def pytest_configure(config):
    config.stash[_RESULTS] = {}
    config.option.benchmark_quiet = True  # the report replaces its tables
    if getattr(config.option, "numprocesses", None):
        raise pytest.UsageError("benchmarks run one at a time: leave out -n")


def pytest_generate_tests(metafunc):
    if "contender" in metafunc.fixturenames:
        rows = SELECTIONS[metafunc.config.getoption("selection")][measure.DEVICE.type]()
        cases = [
            pytest.param(row, name, id=f"{report.title(asdict(row))}, {name}")
            for row in rows
            for name in WORKLOADS[row.workload].contenders
            if not name.startswith(row.without)
        ]
        metafunc.config.stash[_PLANNED] = len(cases)
        metafunc.parametrize(("row", "contender"), cases)


@pytest.fixture(scope="session")
def environment(pytestconfig):
    return pytestconfig.stash.setdefault(_ENVIRONMENT, measure.environment())


@pytest.fixture
def figures(pytestconfig, environment, row, contender):
    """Where a contender's figures go."""
    return pytestconfig.stash[_RESULTS].setdefault(row, {}).setdefault(contender, {})


def pytest_terminal_summary(terminalreporter, config):
    results, selection = config.stash[_RESULTS], config.getoption("selection")
    if not results:
        return
    rows = [
        asdict(row) | {"contenders": {name: found for name, found in by_name.items() if found}}
        for row, by_name in results.items()
    ]
    run = config.stash[_ENVIRONMENT] | {"selection": selection, "rows": rows}
    finished = sum(len(row["contenders"]) for row in rows) == config.stash[_PLANNED]
    page = report.save(run, publish=selection == "full" and finished)
    terminalreporter.write_line(f"\n{report.headline(run)}\n\nThe whole report is in {page}")
