import pytest

import dkjax as dk


@pytest.mark.parametrize("in_terminal", [True, False])
def test_the_bar_goes_to_standard_error_and_only_in_a_terminal(in_terminal, monkeypatch, capsys):
    for name in ("FORCE_COLOR", "TTY_COMPATIBLE", "TTY_INTERACTIVE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr("sys.stderr.isatty", lambda: in_terminal)
    with dk.progress_bar() as progress:
        progress("choosing units", 0.5)
        print("the result")
    shown = capsys.readouterr()
    assert shown.out == "the result\n"
    assert ("choosing units" in shown.err) == in_terminal
