import subprocess
import sys

import pytest

from testkit.servers import ROOT
from zsvc.runtime.session import ABRUPT_EXIT_MESSAGE


@pytest.mark.parametrize(("statement", "expected"), [("os._exit(1)", ABRUPT_EXIT_MESSAGE), ("sys.exit(1)", "")])
def test_only_an_exit_that_runs_no_python_code_is_reported(statement, expected):
    script = f"import os, sys, zsvc.runtime.session as session\nwith session.report_abrupt_exit(): {statement}"
    result = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True, check=False)
    assert (result.returncode, result.stderr.strip()) == (1, expected)
