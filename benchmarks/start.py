"""Wall time from a cold process, with the models cached. Exits 1 if a first line of output misses its target.

python -m benchmarks.start VIDEO
"""

import subprocess
import sys
import time
from pathlib import Path

import numpy as np

PYTHON = (sys.executable, "-u", "-c")
CAPTION = "import sys, zsvc; print(zsvc.caption_files(sys.argv[1])[0].caption.strip())"


def time_command(command):
    """Seconds until its first line, and until it has exited."""
    start_time = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        first_line_s = time.perf_counter() - start_time
        process.stdout.read()
    if process.returncode:
        sys.exit(f"{command} failed")
    return first_line_s, time.perf_counter() - start_time


def main():
    commands = {  # with their targets, in seconds
        "zsvc --help": ([Path(sys.executable).with_name("zsvc"), "--help"], 0.5),
        "Importing a transformers model": ([*PYTHON, "from transformers import LlamaModel; print()"], np.inf),
        "One clip through caption_files": ([*PYTHON, CAPTION, sys.argv[1]], 10),
    }
    has_missed_target = False
    for name, (command, target_s) in commands.items():
        first_line_s, total_s = np.median([time_command(command) for _ in range(5)], axis=0)
        print(f"{name}: first line in {first_line_s:.2f} s, exits in {total_s:.2f} s")
        has_missed_target |= bool(first_line_s > target_s)
    sys.exit(has_missed_target)


if __name__ == "__main__":
    main()
