"""The n-gram metrics: zsvc beside pycocoevalcap on 4,982 COCO items, and zsvc's growth up to 50,000.

ZSVC_SHARED=../shared python -m benchmarks.metrics [compare|scale]
"""

import gzip
import json
import os
import random
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

SIZES = (5000, 20000, 50000)
MAX_TIME_RATIO = 1.2  # relative to pycocoevalcap
MAX_GROWTH = 1.2  # the cost of a further item in the last step of SIZES, over that in the first


class Timing(NamedTuple):
    wall_s: float
    cpu_s: float


def score_with_pycocoevalcap(path: str) -> None:
    from pycocoevalcap.bleu.bleu import Bleu
    from pycocoevalcap.cider.cider import Cider
    from pycocoevalcap.meteor.meteor import Meteor
    from pycocoevalcap.rouge.rouge import Rouge
    from pycocoevalcap.tokenizer.ptbtokenizer import PTBTokenizer

    items = dict(enumerate(json.loads(Path(path).read_bytes())))
    references = PTBTokenizer().tokenize({n: [{"caption": c} for c in item["captions"]] for n, item in items.items()})
    captions = PTBTokenizer().tokenize({n: [{"caption": item["prediction"]}] for n, item in items.items()})
    for scorer in (Bleu, Meteor, Rouge, Cider):
        scorer().compute_score(references, captions)


def get_child_cpu_s() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def time_program(*arguments: object) -> Timing:
    """The time of a Python program, with its start-up and its Java."""
    start_wall_s = time.perf_counter()
    start_cpu_s = get_child_cpu_s()
    subprocess.run([sys.executable, *map(str, arguments)], check=True, capture_output=True)
    return Timing(time.perf_counter() - start_wall_s, get_child_cpu_s() - start_cpu_s)


def time_zsvc(path: Path) -> Timing:
    job = Path(__file__).parents[1] / "jobs/evaluate.py"
    return time_program(job, path, "--metrics", "ngram", "--output", path.with_suffix(""))


def generate_items(items: list[dict], size: int) -> list[dict]:
    """`size` items. Each text ends on two random words, since zsvc tokenises a repeated text only once."""
    generator = random.Random(0)
    words = sorted({word for item in items for word in item["prediction"].split() if word.isalpha()})
    rows = []
    for number in range(size):
        item = items[number % len(items)]
        texts = [" ".join([text, *generator.choices(words, k=2)]) for text in (item["prediction"], *item["captions"])]
        rows.append({"image_name": f"{number}.jpg", "prediction": texts[0], "captions": texts[1:]})
    return rows


def compare_with_pycocoevalcap(items: list[dict], directory: Path) -> bool:
    path = directory / "coco.json"
    path.write_text(json.dumps(items))
    reference_timing = time_program(__file__, "pycocoevalcap", path)
    timing = time_zsvc(path)
    for name, (wall_s, cpu_s) in {"pycocoevalcap": reference_timing, "zsvc": timing}.items():
        print(f"{name:14}{len(items):7,} items {wall_s:6.1f} s wall {cpu_s:6.1f} s CPU")
    wall_ratio = timing.wall_s / reference_timing.wall_s
    cpu_ratio = timing.cpu_s / reference_timing.cpu_s
    print(f"zsvc takes {wall_ratio:.2f} times as long ({cpu_ratio:.2f} in CPU); target {MAX_TIME_RATIO}")
    return wall_ratio <= MAX_TIME_RATIO


def measure_scaling(items: list[dict], directory: Path) -> bool:
    seconds = []
    for size in SIZES:
        path = directory / f"{size}.json"
        path.write_text(json.dumps(generate_items(items, size)))
        wall_s, cpu_s = time_zsvc(path)
        seconds.append(cpu_s)
        print(f"{'zsvc':14}{size:7,} items {wall_s:6.1f} s wall {cpu_s:6.1f} s CPU", flush=True)
    first, last = (1000 * (seconds[n + 1] - seconds[n]) / (SIZES[n + 1] - SIZES[n]) for n in (0, 1))
    print(f"A further item costs {first:.2f} ms of CPU, then {last:.2f} ms; target at most {MAX_GROWTH} times more")
    return last <= MAX_GROWTH * first


def main(parts: list[str]) -> None:
    compressed = Path(os.environ["ZSVC_SHARED"], "data/metrics/magic_coco_outputs.json.gz").read_bytes()
    items = json.loads(gzip.decompress(compressed))
    with tempfile.TemporaryDirectory() as directory:
        targets_met = [
            {"compare": compare_with_pycocoevalcap, "scale": measure_scaling}[part](items, Path(directory))
            for part in parts
        ]
    sys.exit(not all(targets_met))


if __name__ == "__main__":
    if sys.argv[1:2] == ["pycocoevalcap"]:
        score_with_pycocoevalcap(sys.argv[2])
    else:
        main(sys.argv[1:] or ["compare", "scale"])
