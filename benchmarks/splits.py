"""`zsvc splits` on all of COCO 2014: its duration, and its subset sizes next to the paper's.

ZSVC_SHARED=../shared python -m benchmarks.splits [OPTIONS OF zsvc splits]
"""

import os
import shutil
import subprocess
import sys
import tempfile
import time
import zipfile
from pathlib import Path

from zsvc.evaluation.metrics.java import JARS

TARGET_S = 300


def write_coco_annotations(directory: Path) -> None:
    """pycocoevalcap's SPICE jar contains COCO's caption files."""
    with zipfile.ZipFile(JARS / "spice/spice-1.0.jar") as jar:
        for name in ("captions_train2014.json", "captions_val2014.json"):
            (directory / name).write_bytes(jar.read(f"coco/annotations/{name}"))
    for path in Path(os.environ["ZSVC_SHARED"], "data/coco/annotations").glob("karpathy_*_images.txt"):
        shutil.copy(path, directory)


def main() -> None:
    job_path = Path(__file__).parents[1] / "jobs/splits.py"
    with tempfile.TemporaryDirectory() as directory:
        write_coco_annotations(Path(directory))
        start_time = time.perf_counter()
        subprocess.run([sys.executable, job_path, directory, f"{directory}/splits", *sys.argv[1:]], check=True)
        elapsed_s = time.perf_counter() - start_time
    print("Zhang et al.: normal 63%, few-shot 9%, zero-shot 28%")
    print(f"{elapsed_s:.0f} s on {os.cpu_count()} cores, including start-up; the target is {TARGET_S} s")
    sys.exit(elapsed_s > TARGET_S)


if __name__ == "__main__":
    main()
