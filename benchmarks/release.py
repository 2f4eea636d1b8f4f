"""The CPU time of `zsvc caption` from file to Parquet, beside that of release 0.1's default preset.

python -m benchmarks.release CLIPS BASELINE_PROGRAM

BASELINE_PROGRAM is the `zsvc` command of an environment with that release. A job of one clip gives the start-up cost,
which is subtracted. Exits 1 if a target is missed.
"""

import argparse
import sys
import tempfile
from pathlib import Path

from benchmarks.usage import CAPTION, measure

MAX_FRACTIONS = {"default": 0.75, "fast": 0.3}


def measure_clip_cpu_s(name, command, clips_directory):
    clips_directory = clips_directory.resolve()
    paths = sorted(clips_directory.iterdir())
    with tempfile.TemporaryDirectory() as directory:
        single = measure(*command, paths[0], f"{directory}/single")
        full = measure(*command, clips_directory, f"{directory}/full")
    clip_cpu_s = (full.cpu_s - single.cpu_s) / (len(paths) - 1)
    print(f"{name}: one clip {single.cpu_s:.1f} CPU-s, {len(paths)} clips {full.cpu_s:.1f}, each {clip_cpu_s:.2f}")
    return clip_cpu_s


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("clips", type=Path)
    parser.add_argument("baseline_program", type=Path)
    arguments = parser.parse_args()
    # PYTHONPATH or the working directory would make the baseline's workers import this checkout.
    baseline_command = ["env", "--chdir=/", "--unset=PYTHONPATH", arguments.baseline_program.absolute(), "caption"]
    baseline_cpu_s = measure_clip_cpu_s("baseline", baseline_command, arguments.clips)
    passed = True
    for preset, max_fraction in MAX_FRACTIONS.items():
        fraction = measure_clip_cpu_s(preset, [*CAPTION, f"--preset={preset}"], arguments.clips) / baseline_cpu_s
        print(f"{preset}: {fraction:.2f} of the baseline; the target is at most {max_fraction}", flush=True)
        passed &= fraction <= max_fraction
    sys.exit(not passed)


if __name__ == "__main__":
    main()
