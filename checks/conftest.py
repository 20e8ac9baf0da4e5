from pathlib import Path

import pytest


def pytest_addoption(parser):
    def absolute(path):
        return Path(path).resolve()

    add = parser.getgroup("torchops").addoption
    add("--no-skips", action="store_true", help="fail if any check is skipped")
    add("--second-python", help="default: the oldest other Python that is found")
    add("--torch-cache", type=absolute, help="keep each torch here: 5 GB a CUDA build")
    add("--wheel", type=absolute, help="check this wheel, and build none")
    add("--keep-dist", type=absolute, help="keep the sdist and the wheel here")


def pytest_sessionfinish(session):
    """A run that could check nothing must not look like one that passed."""
    reporter = session.config.pluginmanager.getplugin("terminalreporter")
    may_skip = reporter.stats.get("passed") and not session.config.getoption("no_skips")
    if reporter.stats.get("skipped") and not may_skip:
        reporter.write_line("\nFailing, because of the checks that were skipped.", red=True)
        session.exitstatus = session.exitstatus or pytest.ExitCode.TESTS_FAILED
