"""A worker that runs single tests for the supervisor, as a pytest plugin."""

import os
import re
import zlib
from importlib.util import find_spec

from bench.rows import SELECTIONS


class Tests:
    def __init__(self, channel, kind, settings):
        self.channel, self.selection = channel, SELECTIONS[settings["selection"]]
        self.sanitized = kind == "sanitizer"
        self.items, self.uncollected, self.reports = {}, {}, []

    def serve(self):
        if absent := [name for name in ("pytest", "hypothesis") if find_spec(name) is None]:
            self.channel.serve(lambda *job: {"missing": f"{absent[0]} is not installed"})
        import pytest
        import torch

        torch.set_num_threads(1)
        # What else is installed can only slow the start down, or break it.
        os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
        arguments = [*self.selection.tests["cuda" if torch.cuda.is_available() else "cpu"]]
        arguments += ["-q", "--tb=short", "-p", "no:cacheprovider", "-m", "gpu or not slow"]
        if self.sanitized:
            arguments += ["-k", self.selection.sanitized]
        raise SystemExit(pytest.main(arguments, plugins=[self]))

    def collect(self):
        """The tests that use the device, those that only a GPU can run first."""
        items = [x for x in self.items.values() if _marked(x, "gpu") or "device" in x.fixturenames]
        # Neighbours in a file need the same kernels, which their workers would all compile at once.
        items.sort(key=lambda x: (not _marked(x, "gpu"), zlib.crc32(x.nodeid.encode())))
        return {
            "shared": [*self.uncollected, *(x.nodeid for x in items if not _marked(x, "slow"))],
            "alone": [x.nodeid for x in items if _marked(x, "slow")],
        }

    def run(self, test):
        if test in self.uncollected:
            return _outcome([self.uncollected[test]])
        item, self.reports = self.items[test], []
        # Which test follows is unknown. Naming the session keeps its fixtures, and only those.
        item.ihook.pytest_runtest_protocol(item=item, nextitem=item.session)
        return _outcome(self.reports)

    def pytest_collectreport(self, report):
        if report.failed:
            self.uncollected[report.nodeid] = report

    def pytest_runtest_logreport(self, report):
        self.reports.append(report)

    def pytest_runtestloop(self, session):
        self.items = {item.nodeid: item for item in session.items}
        self.channel.serve(lambda task, arguments: getattr(self, task)(**arguments))


def _marked(item, name):
    return item.get_closest_marker(name) is not None


def _outcome(reports):
    for report in reports:
        if report.failed:
            absent = re.search(r"No module named '(\w+)'", report.longreprtext)
            if absent and absent[1] != "slotfuse":
                return {"missing": f"{absent[1]} is not installed"}
            print(report.longreprtext)
            lines = report.longreprtext.splitlines()
            first_error = next((line[1:] for line in lines if line.startswith("E ")), lines[-1])
            return {"failed": first_error.strip()[:300]}
    for report in reports:
        if report.skipped:
            reason = report.longrepr[2] if isinstance(report.longrepr, tuple) else "known to fail"
            return {"missing": reason.removeprefix("Skipped: ")}
    return {}
