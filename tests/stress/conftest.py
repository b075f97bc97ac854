"""The long GPU profile. `HYPOTHESIS_PROFILE=long` gives these tests their full size."""

from collections import Counter

import hypothesis
import pytest

IS_LONG = hypothesis.settings.default.max_examples >= 1000


@pytest.fixture
def tally(record_property):
    """Counts what a test has checked, for the summary."""
    counts = Counter()
    yield counts
    for what, count in counts.items():
        record_property(what, count)


def pytest_terminal_summary(terminalreporter):
    totals = Counter()
    for report in terminalreporter.getreports(""):
        if report.when == "teardown":
            totals.update(dict(report.user_properties))
    for what, count in totals.items():
        terminalreporter.write_line(f"{count} {what}")
