import types

import pytest

from sequince import ArgumentError, progress
from sequince.progress import Reporter


@pytest.fixture
def clock(monkeypatch):
    clock = types.SimpleNamespace(now=0.0)
    monkeypatch.setattr(progress, "time", types.SimpleNamespace(monotonic=lambda: clock.now))
    return clock


def work(clock, reporter, seconds):
    for _ in range(seconds):
        clock.now += 1
        reporter.update(2)


def test_a_log_gets_its_first_line_after_a_minute_and_few_in_a_day(clock, capsys):
    with Reporter(True, unit="calls", total=400, initial=100) as reporter:
        reporter.describe(stage="search 1", log_evidence=-3.0, log_evidence_error=0.25)
        work(clock, reporter, 59)
        assert not capsys.readouterr().err
        work(clock, reporter, 1)
        line = "search 1: 220 calls in 01:00, about 01:30 left, log Z = -3.000 ± 0.250\n"
        assert capsys.readouterr().err == line
        work(clock, reporter, 86_400)
    assert 96 <= len(capsys.readouterr().err.splitlines()) <= 130


def test_the_callback_hears_each_stage_and_the_end_even_with_no_bar(clock, capsys):
    heard = []
    with Reporter(False, heard.append, unit="sweeps") as reporter:
        reporter.describe(stage="warming up")
        reporter.update(3)
        reporter.describe(stage="sampling")
        work(clock, reporter, 100)
        reporter.update(1)
    assert [(each.stage, each.done) for each in heard[:2]] == [("warming up", 0), ("sampling", 3)]
    assert (len(heard), heard[-1].done) == (103, 204)
    assert not capsys.readouterr().err


def test_the_time_left_ignores_the_compiling_before_the_first_work(clock):
    heard = []
    with Reporter(False, heard.append, unit="sweeps", total=100) as reporter:
        clock.now += 30
        work(clock, reporter, 2)
    assert [each.seconds_left for each in heard] == [None, 48, None]


def test_a_callback_must_be_a_function():
    with pytest.raises(ArgumentError, match="callback must be a function"):
        Reporter(True, 3, unit="calls")
