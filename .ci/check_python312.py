"""Imports every module that must run on a GPU host's stock image: Python 3.12 with only torch 2.11 and transformers.

Run it from the repository root in such an environment.
"""

import sys
from importlib import import_module
from pathlib import Path

import torch

PACKAGE_DIRECTORIES = ("zsvc/models", "zsvc/search", "zsvc/settings", "benchmarks/engine")

assert sys.version_info[:2] == (3, 12), sys.version
assert torch.__version__.startswith("2.11."), torch.__version__
sys.path.insert(0, str(Path.cwd()))
for directory in PACKAGE_DIRECTORIES:
    paths = sorted(Path(directory).rglob("*.py"))
    assert paths, f"{directory} has no modules"
    for path in paths:
        import_module(".".join(path.with_suffix("").parts).removesuffix(".__init__"))
    print(f"{directory}: {len(paths)} modules import on Python 3.12 with torch {torch.__version__}")
