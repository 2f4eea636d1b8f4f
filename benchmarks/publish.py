"""`zsvc report` and `zsvc export` on a synthetic run, each in its own process, beside loading the whole run.

python -m benchmarks.publish [--rows 1000000] [--only report,csv] [--directory DIR]

A row has 16 sentences, 5 references, 4 scores, 3 metadata columns, 4 keyframes to show and one 512-wide embedding. A
million rows need 4 GB of disk. `--directory` keeps the run for the next time.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

PART_ROWS = 5000
SENTENCE_COUNT = 16
EMBEDDING_WIDTH = 512
COPY_INTERVAL = 20  # one row in 20 is a copy of the row before it
COPY_COSINE = 0.99
WORDS = "a the man woman dog cat child group is are riding cutting playing running on in with street kitchen ball"
REFERENCE_SCRIPT = """
import sys, pyarrow.parquet as pq, pyarrow.compute as pc
rows = pq.read_table(sys.argv[1] + "/captions").drop_columns("sentences").filter(pc.field("confidence") >= 0.1)
pq.write_table(rows, sys.argv[2], compression="zstd")
"""


def write_synthetic_run(directory: Path, row_count: int) -> None:
    # Imported here, in a child, because each measured process inherits the peak memory of the parent.
    import numpy as np
    import pyarrow as pa
    from skimage import data

    from testkit.stored_runs import make_row, make_run_info, write_scores, write_video
    from zsvc import schema
    from zsvc.export.vector_search import normalize
    from zsvc.store.run import encode_schema
    from zsvc.store.writer import open_writer

    rng = np.random.default_rng(0)
    photograph = data.coffee()
    frames = [photograph[index : index + 240, 2 * index : 2 * index + 320].copy() for index in range(100)]
    template = make_row("clip", uri=write_video(directory / "clip.mp4", frames), keyframe_times_s=[0.0, 3.0, 6.0, 9.0])
    texts = pa.array([" ".join(rng.choice(WORDS.split(), 12)) for _ in range(100_000)])
    common_component = normalize(rng.normal(size=EMBEDDING_WIDTH))
    topics = normalize(rng.normal(size=(500, EMBEDDING_WIDTH)))

    def group_into_lists(values, length):
        return pa.ListArray.from_arrays(np.arange(0, len(values) + 1, length), values)

    def sample_texts(count):
        return texts.take(rng.integers(len(texts), size=count))

    def sample_directions(count):
        return normalize(rng.standard_normal((count, EMBEDDING_WIDTH), np.float32))

    def make_captions(item_ids):
        count = len(item_ids)
        sentence_count = count * SENTENCE_COUNT
        fields = [sample_texts(sentence_count), np.full(sentence_count, 12, np.int32)]
        fields += list(rng.normal(0.7, 0.08, (2, sentence_count)).astype(np.float32))
        sentences = pa.StructArray.from_arrays(fields, fields=list(schema.SENTENCE))
        metadata = [{"title": item_id, "licence": "CC0", "views": index} for index, item_id in enumerate(item_ids)]
        constant_columns = pa.Table.from_pylist([template], schema.CAPTIONS).take([0] * count)
        columns = dict(zip(schema.CAPTIONS.names, constant_columns.columns, strict=True)) | {
            "id": item_ids,
            "end_s": rng.uniform(2, 10, count).round(2),
            "caption": sample_texts(count),
            "clip_score": rng.normal(0.75, 0.1, count).astype(np.float32),
            "confidence": rng.random(count, np.float32),
            "sentences": group_into_lists(sentences, SENTENCE_COUNT),
            "metadata": list(map(json.dumps, metadata)),
        }
        return pa.table(columns, schema=schema.CAPTIONS)

    def make_embeddings(item_ids):
        """Unrelated rows have a cosine of 0.3, and rows on one topic 0.5, so no frames are compared."""
        count = len(item_ids)
        topic_vectors = topics[rng.integers(len(topics), size=count)]
        vectors = normalize(0.55 * common_component + 0.4 * topic_vectors + 0.75 * sample_directions(count))
        copies = np.arange(1, count, COPY_INTERVAL)
        offsets = np.tan(np.arccos(COPY_COSINE)) * sample_directions(len(copies))
        vectors[copies] = normalize(vectors[copies - 1] + offsets)
        embeddings = group_into_lists(group_into_lists(vectors.astype(np.float32).ravel(), EMBEDDING_WIDTH), 1)
        return pa.table([item_ids, [0] * count, embeddings], schema=schema.EMBEDDINGS)

    all_ids = [f"videos/{index // 1000:04d}/clip-{index:07d}.mp4" for index in range(row_count)]
    metadata_schema = pa.schema({"title": pa.string(), "licence": pa.string(), "views": pa.int64()})
    with (
        open_writer(str(directory / "run")) as writer,
        writer.write_table("references.parquet", schema.REFERENCES) as references_file,
    ):
        info = make_run_info(row_count, row_count, row_count // 100)
        writer.write_info(**info, metadata_schema=encode_schema(metadata_schema))
        for start in range(0, row_count, PART_ROWS):
            item_ids = all_ids[start : start + PART_ROWS]
            name = f"part-{start:08d}.parquet"
            writer.write_part("embeddings", name, make_embeddings(item_ids))
            writer.write_part("captions", name, make_captions(item_ids))
            references = group_into_lists(sample_texts(5 * len(item_ids)), 5)
            references_file.write_table(pa.table([item_ids, references], schema=schema.REFERENCES))
            errors = [
                {"id": f"lost-{index}.mp4", "uri": "/data/x", "stage": "decode", "message": f"it ends at {index} s"}
                for index in range(start, start + len(item_ids) // 100)
            ]
            writer.write_part("errors", name, pa.Table.from_pylist(errors, schema.ERRORS))
    scores = {name: rng.random(row_count) for name in ("cider", "rouge_l", "siglip_score", "ref_clip_score")}
    write_scores(directory / "run", all_ids, **scores)


def measure_command(name: str, arguments: list[str], output_path: Path) -> None:
    start_time = time.perf_counter()
    with subprocess.Popen([sys.executable, *arguments], stdout=subprocess.PIPE, text=True) as process:
        stdout = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    wall_s = time.perf_counter() - start_time
    if status:
        sys.exit(f"{name} failed")
    cpu_s = usage.ru_utime + usage.ru_stime
    peak_bytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    output_bytes = sum(path.stat().st_size for path in [output_path, *output_path.rglob("*")] if path.is_file())
    print(f"{name:<12}{wall_s:>8.1f}{cpu_s:>8.1f}{peak_bytes / 1e6:>10,.0f}{output_bytes / 1e6:>12,.1f}", flush=True)
    if name == "duplicates":
        print(stdout, end="")
    if output_path.is_dir():
        shutil.rmtree(output_path)
    else:
        output_path.unlink()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--only", default="reference,report,parquet,jsonl,csv,coco,duplicates", help="or any format")
    parser.add_argument("--directory", type=Path)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = (options.directory or Path(temporary_directory)).resolve() / str(options.rows)
        if not (directory / "run/scores/summary.parquet").exists():
            directory.mkdir(parents=True, exist_ok=True)
            with ProcessPoolExecutor(1) as pool:
                pool.submit(write_synthetic_run, directory, options.rows).result()
        print(f"{options.rows:,} rows, of which {options.rows // COPY_INTERVAL:,} are copies at cosine {COPY_COSINE}")
        print(f"{'':<12}{'wall s':>8}{'CPU s':>8}{'peak MB':>10}{'output MB':>12}")
        run = str(directory / "run")
        output_path = Path(temporary_directory, "out")
        export = ["jobs/export.py", run, str(output_path)]
        commands = {
            "reference": ["-c", REFERENCE_SCRIPT, run, str(output_path)],
            "report": ["jobs/report.py", run, "--output", str(output_path)],
            "duplicates": [*export, "--drop-duplicates"],
        }
        for name in options.only.split(","):
            arguments = commands.get(name, [*export, "--format", name, "--where", "confidence >= 0.1"])
            measure_command(name, arguments, output_path)


if __name__ == "__main__":
    main()
