import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch


def test_the_triton_kernels_match_the_torch_implementations():
    """In a new process, because Triton reads TRITON_INTERPRET when it is imported."""
    pytest.importorskip("triton")
    environment = os.environ | {"TRITON_INTERPRET": "0" if torch.cuda.is_available() else "1"}
    command = [sys.executable, "-m", "tests.models.triton_checks"]
    subprocess.run(command, cwd=Path(__file__).parents[2], env=environment, check=True)
