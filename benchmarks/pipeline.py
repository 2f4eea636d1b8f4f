"""The fraction of the bare decoder's and engine's rate that `zsvc caption` keeps, and the cost of its start-up.

python -m benchmarks.pipeline CLIPS [--items 37] [--preset default] [--set KEY=VALUE]...
"""

import argparse
import re
import sys
import tempfile
import time
from itertools import cycle, islice
from pathlib import Path

import pandas as pd

from benchmarks.usage import CAPTION, measure
from zsvc.api import FileCaptioner
from zsvc.cli.options import load_cli_settings
from zsvc.settings import Settings


def caption_without_ray(manifest: str, settings: Settings) -> None:
    """One decoder process feeds the engine, and nothing is written."""
    paths = pd.read_csv(manifest, dtype=str).path.tolist()
    with FileCaptioner(settings) as captioner:
        start_time = time.perf_counter()
        rows = captioner(paths)
        print(f"{len(paths) / (time.perf_counter() - start_time):.3f} items/s")
    assert not any(row.error for row in rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("clips", help="a directory; its files are repeated under new ids")
    parser.add_argument("--items", type=int, default=37)
    parser.add_argument("--preset", default="default")
    parser.add_argument("--set", action="append", default=[])
    parser.add_argument("--bare", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.bare:
        return caption_without_ray(arguments.clips, load_cli_settings(arguments.preset, None, arguments.set))

    options = [f"--preset={arguments.preset}", *(f"--set={assignment}" for assignment in arguments.set)]
    item_cpu_s = {}
    rates = {}
    print("          one item: wall s  CPU s   each further item: CPU s   items/s once the models are loaded")
    with tempfile.TemporaryDirectory() as directory:
        for mode in ("bare", "pipeline"):
            usages = []
            for item_count in (1, arguments.items):
                manifest = f"{directory}/{item_count}.csv"
                paths = islice(cycle(sorted(Path(arguments.clips).resolve().iterdir())), item_count)
                pd.DataFrame({"path": paths}).to_csv(manifest, index_label="id")
                if mode == "bare":
                    usages.append(measure(sys.executable, "-m", __spec__.name, manifest, "--bare", *options))
                else:
                    usages.append(measure(*CAPTION, manifest, f"{directory}/run-{item_count}", *options))
            single, full = usages
            item_cpu_s[mode] = (full.cpu_s - single.cpu_s) / (arguments.items - 1)
            rates[mode] = float(re.findall(r"([\d.,]+) items/s", full.output)[-1].replace(",", ""))
            figures = f"{single.wall_s:16.1f} {single.cpu_s:6.1f} {item_cpu_s[mode]:26.3f} {rates[mode]:9.2f}"
            print(f"{mode:9} {figures}", flush=True)
    wall_fraction = rates["pipeline"] / rates["bare"]
    cpu_fraction = item_cpu_s["bare"] / item_cpu_s["pipeline"]
    print(f"The pipeline keeps {wall_fraction:.0%} of the rate by wall time, and {cpu_fraction:.0%} by CPU time.")


if __name__ == "__main__":
    main()
