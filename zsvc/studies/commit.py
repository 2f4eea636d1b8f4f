"""Identifies the commit of the running code, for the nightly history."""

import json
import os
import subprocess
from importlib import metadata
from pathlib import Path


def find_commit() -> str:
    """`ZSVC_COMMIT`, or else the commit of the checkout, or of the git URL that zsvc was installed from."""
    if commit := os.environ.get("ZSVC_COMMIT"):
        return commit
    root = Path(__file__).parents[2]
    try:
        if (root / ".git").exists():
            command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
            return subprocess.run(command, cwd=root, capture_output=True, text=True, check=True).stdout.strip()
        return json.loads(metadata.distribution("zsvc").read_text("direct_url.json") or "{}")["vcs_info"]["commit_id"]
    except OSError, subprocess.CalledProcessError, metadata.PackageNotFoundError, KeyError:
        return "unknown"
