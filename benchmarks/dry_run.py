"""Compares the estimate of `zsvc caption --dry-run` with the job itself. Exits 1 if it is off by more than 30%.

The times are comparable only on a machine that is otherwise idle.

python -m benchmarks.dry_run INPUT [--preset fast]
"""

import argparse
import sys
import tempfile

from benchmarks.usage import CAPTION, measure
from zsvc import estimate_job, load_settings
from zsvc.workflows.dry_run import format_estimate

MAX_ERROR = 0.3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("input")
    parser.add_argument("--preset", default="fast")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as run_directory:
        estimate = estimate_job(arguments.input, run_directory, load_settings(arguments.preset))
        print(format_estimate(estimate), flush=True)
        usage = measure(*CAPTION, arguments.input, run_directory, "--preset", arguments.preset)
    print(usage.output)
    errors = []
    comparisons = {"seconds": (estimate.wall_s, usage.wall_s), "CPU-seconds": (3600 * estimate.cpu_hours, usage.cpu_s)}
    for unit, (estimated, measured) in comparisons.items():
        errors.append(estimated / measured - 1)
        print(f"{unit}: {estimated:,.0f} estimated, {measured:,.0f} measured ({errors[-1]:+.0%})")
    sys.exit(max(map(abs, errors)) > MAX_ERROR)


if __name__ == "__main__":
    main()
