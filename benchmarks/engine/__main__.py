"""The speed of each preset in one process, on a GPU if there is one, and its fraction of the matrix rate.

python -m benchmarks.engine --random [--preset paper]      random weights of the real shapes, from decoded frames
python -m benchmarks.engine --clips VIDEO_DIRECTORY        the real models, on real clips

`--random` needs only torch and transformers, and also checks the results against float32 on the CPU.
Exits 1 if a check fails or a target is missed.
"""

import argparse
import sys
from pathlib import Path

from benchmarks.engine import events, published, vlm

# Each module has `run_benchmark(preset, arguments) -> bool`.
MODULES_BY_PRESET = {"fast": events, "default": events, "vlm": vlm, "paper": published, "released": published}


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--clips", type=Path)
    source.add_argument("--random", action="store_true")
    parser.add_argument("--preset", action="append", choices=MODULES_BY_PRESET, help="default: all except released")
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--compile", action="store_true", help="the setting `compile`")
    parser.add_argument("--batch-size", type=int, help="the setting `batch_size`")
    parser.add_argument("--items", type=int, help="default: one batch on a CPU, and several on a GPU")
    parser.add_argument("--steps", type=int, help="stop after this many steps of the batch; default: finish")
    return parser.parse_args()


def main():
    arguments = parse_arguments()
    presets = arguments.preset or [preset for preset in MODULES_BY_PRESET if preset != "released"]
    passed = [MODULES_BY_PRESET[preset].run_benchmark(preset, arguments) for preset in presets]
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
