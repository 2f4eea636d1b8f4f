"""What the command line and Python callers see of the `zsvc` logger."""

import logging
import subprocess
import sys

import pytest

from zsvc import ZsvcError
from zsvc.cli.main import app, main

URL = "s3://user:hunter2@bucket/clips"
logger = logging.getLogger("zsvc.example")


@pytest.fixture(autouse=True)
def example_command(monkeypatch):
    monkeypatch.setattr(app, "registered_commands", [])

    @app.command("example")
    def log_and_fail(error_name: str = ""):
        logger.info("Reading %s", URL)
        logger.debug("Detail")
        if error_name:
            raise {"user": ZsvcError, "library": OSError}[error_name](f"cannot open {URL}")


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["--verbose", "example"], "Reading s3://bucket/clips\nDetail\n"),
        (["example", "--verbose"], "Reading s3://bucket/clips\nDetail\n"),
        (["example"], "Reading s3://bucket/clips\n"),
    ],
)
def test_a_command_logs_plain_redacted_lines(capsys, arguments, expected):
    with pytest.raises(SystemExit, match="0"):
        main(arguments)
    assert capsys.readouterr() == ("", expected)


@pytest.mark.parametrize("error_name", ["user", "library"])
def test_errors_and_tracebacks_are_redacted(capsys, error_name):
    with pytest.raises(SystemExit, match="cannot open s3://bucket/clips") as exit_info:
        main(["example", "--verbose", "--error-name", error_name])
    output = capsys.readouterr().err + str(exit_info.value)
    assert "Traceback" in output
    assert "hunter2" not in output


@pytest.mark.parametrize(
    ("setup", "expected"),
    [
        ("pass", "s3://bucket/clips\n"),
        ("logging.basicConfig(format='mine: %(message)s')", "mine: s3://bucket/clips\n"),
        ("logging.getLogger('zsvc').setLevel('WARNING')", ""),
    ],
)
def test_python_callers_see_progress_once_unless_they_silence_it(setup, expected):
    code = (
        f"import logging, zsvc.logs; {setup}; zsvc.logs.enable_default_logging();"
        f"logging.getLogger('zsvc.example').info('%s', {URL!r})"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr == expected


def test_a_callers_handler_on_a_ray_logger_keeps_its_level(monkeypatch):
    from zsvc.runtime.session import _silence_ray_data

    handler = logging.StreamHandler()
    ray_logger = logging.getLogger("ray")
    monkeypatch.setattr(ray_logger, "handlers", [*ray_logger.handlers, handler])
    _silence_ray_data()
    assert handler.level == logging.NOTSET
    assert logging.CRITICAL in {handler.level for handler in logging.getLogger("ray.data").handlers}
