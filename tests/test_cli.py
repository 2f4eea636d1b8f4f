"""The `zsvc` program as a process."""

import runpy
import subprocess
import sys
import tomllib

import pytest

from testkit.servers import ROOT


def run_python(*arguments):
    result = subprocess.run([sys.executable, *arguments], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


def run_zsvc(*arguments):
    return run_python("-c", "from zsvc.cli.main import main; main()", *arguments)


def test_help_imports_no_large_library():
    code = "import sys, zsvc.cli.main; print({'torch', 'ray', 'pyarrow', 'numpy'} & set(sys.modules))"
    assert run_python("-c", code) == "set()\n"


def test_version_is_the_projects():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert run_zsvc("--version") == f"zsvc {version}\n"


@pytest.mark.parametrize("script", sorted((ROOT / "jobs").glob("*.py")), ids=lambda script: script.name)
def test_a_job_script_runs_its_command_and_accepts_verbose(script, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [str(script), "--verbose", "--help"])
    with pytest.raises(SystemExit, match="0"):
        runpy.run_path(str(script), run_name="__main__")
    assert capsys.readouterr().out.startswith(f"Usage: zsvc {script.stem} ")
