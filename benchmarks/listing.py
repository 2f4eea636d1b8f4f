"""CPU time and peak memory to check and list a large manifest, beside pandas reading the same file whole.

python -m benchmarks.listing [ROWS]
"""

import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pandas as pd
from rich.console import Console
from rich.table import Table

from zsvc import load_settings
from zsvc.corpus import open_corpus


def write_manifests(directory: str, row_count: int) -> None:
    """`plain` has an id, a path and a caption; `metadata` has two more columns."""
    numbers = pd.Series(range(row_count))
    ids = numbers.astype(str).str.zfill(9)
    plain = pd.DataFrame({"id": ids, "path": "clips/" + ids + ".mp4", "caption": "a dog runs on the beach"})
    for name, table in (("plain", plain), ("metadata", plain.assign(licence="CC-BY-4.0", views=numbers))):
        table.to_csv(f"{directory}/{name}.csv", index=False)
        table.to_json(f"{directory}/{name}.jsonl", orient="records", lines=True)
        table.to_parquet(f"{directory}/{name}.parquet")


def measure_reader(reader: str, path: str) -> dict[str, float]:
    settings = load_settings()
    start_cpu_s = time.process_time()
    if reader == "zsvc":
        row_count = sum(len(batch) for batch in open_corpus(path, settings).batches())
    elif path.endswith("jsonl"):
        row_count = len(pd.read_json(path, lines=True, dtype=False))
    else:
        row_count = len(pd.read_csv(path, dtype=str) if path.endswith("csv") else pd.read_parquet(path))
    cpu_s = time.process_time() - start_cpu_s
    peak_mb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)
    return {"rows": row_count, "cpu_s": cpu_s, "peak_mb": peak_mb}


def run_in_subprocess(*arguments: object) -> str:
    """One process for each step, so that peak memory is that step's own."""
    return subprocess.check_output([sys.executable, "-m", "benchmarks.listing", *map(str, arguments)], text=True)


def main(row_count: int) -> None:
    table = Table("Manifest", "Reader", "Rows", "CPU-seconds", "Peak MB")
    with tempfile.TemporaryDirectory() as directory:
        run_in_subprocess("write", directory, row_count)
        for path in sorted(Path(directory).iterdir()):
            for reader in ("zsvc", "pandas"):
                result = json.loads(run_in_subprocess("measure", reader, path))
                figures = (f"{result['rows']:,}", f"{result['cpu_s']:.1f}", f"{result['peak_mb']:.0f}")
                table.add_row(path.name, reader, *figures)
    Console().print(table)


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["write", directory, rows]:
            write_manifests(directory, int(rows))
        case ["measure", reader, path]:
            print(json.dumps(measure_reader(reader, path)))
        case arguments:
            main(int(arguments[0]) if arguments else 1_000_000)
