"""How many degraded copies `--drop-duplicates` finds, and how many distinct clips it drops.

python -m benchmarks.duplicates VIDEO_DIRECTORY... [--copies 50] [--encoder siglip|clip]

The videos must be distinct. The first of them are copied at half or a third of their size, with H.264 at CRF 38 to 42.
`siglip` embeds frames as the default preset does, and `clip` as `paper` does, but from one frame a second.
"""

import argparse
import json
import tempfile
from collections import Counter
from itertools import cycle
from pathlib import Path

import av
import numpy as np

from testkit.stored_runs import make_row, write_run
from zsvc import Settings, export_captions
from zsvc.export.vector_search import normalize
from zsvc.media import decode
from zsvc.models.encoders import load_encoder
from zsvc.search.keyframes import pick_keyframes

DEGRADATIONS = [(2, 38), (2, 42), (3, 38)]  # the divisor of each side, and the CRF
ENCODERS = {"siglip": "timm/ViT-B-16-SigLIP2", "clip": "timm/vit_base_patch32_clip_224.openai"}


def write_copy(source: Path, target: Path, divisor: int, crf: int) -> None:
    with av.open(source) as reader, av.open(target, "w") as writer:
        source_stream = reader.streams.video[0]
        width = source_stream.codec_context.width // divisor // 2 * 2
        height = source_stream.codec_context.height // divisor // 2 * 2
        options = {"crf": str(crf), "preset": "veryfast"}
        stream = writer.add_stream("libx264", source_stream.average_rate, options=options, width=width, height=height)
        for index, frame in enumerate(reader.decode(source_stream)):
            scaled = frame.reformat(width, height, "yuv420p")
            scaled.pts = index
            scaled.time_base = 1 / source_stream.average_rate
            writer.mux(stream.encode(scaled))
        writer.mux(stream.encode())


class RowMaker:
    """Makes the row that a caption job would store for a whole video, without searching for a caption."""

    def __init__(self, encoder_name: str) -> None:
        self._is_siglip = encoder_name == "siglip"
        self._encoder = load_encoder(ENCODERS[encoder_name], precision="int8")
        self._settings = Settings(segment_by="none", fps=1, frames_per_segment=6 if self._is_siglip else None)

    def make_row(self, path: Path) -> dict:
        (segment,) = decode([str(path)], self._settings, crop=not self._is_siglip)
        embeddings = self.embed_frames(path, segment.frames)
        if not self._is_siglip:
            embeddings = embeddings[pick_keyframes(embeddings, self._settings.keyframe_threshold)]
        size = {"width": segment.signals.width, "height": segment.signals.height}
        return make_row(path.name, uri=str(path), end_s=segment.end_s, keyframe_embeddings=embeddings.tolist(), **size)

    def embed_frames(self, path: Path, frames: np.ndarray) -> np.ndarray:
        return self._encoder.embed_frames(frames).float().numpy()


def print_results(original_rows: list[dict], copy_rows: list[dict], directory: Path) -> None:
    """Each of `copy_rows` is a copy of the original at the same index."""
    run = write_run(directory / "run", original_rows + copy_rows, part_rows=1000)
    result = export_captions(run, directory / "export", drop_duplicates=True)
    records = map(json.loads, (directory / "export/duplicates.jsonl").read_text().splitlines())
    originals = {copy["id"]: original["id"] for copy, original in zip(copy_rows, original_rows, strict=False)}
    counts = Counter(
        originals.get(record["id"]) == record["duplicate_of"] for record in records if record["id"] in originals
    )
    dropped_count = sum(result.removed.values()) - counts.total()

    vectors = normalize(np.array([np.mean(row["keyframe_embeddings"], axis=0) for row in original_rows + copy_rows]))
    original_vectors, copy_vectors = np.split(vectors, [len(original_rows)])
    copy_cosines = np.sum(copy_vectors * original_vectors[: len(copy_rows)], axis=1)
    nearest_cosines = np.sort(original_vectors @ original_vectors.T, axis=1)[:, -2]
    print(f"Copies matched to their original: {counts[True]} of {len(copy_rows)}")
    print(f"Distinct clips dropped: {dropped_count} of {len(original_rows)}")
    print(f"Removed: {result.removed}")
    for name, cosines in ("its copy", copy_cosines), ("the nearest other clip", nearest_cosines):
        print(f"Cosine of a clip to {name}: {np.median(cosines):.2f} ({cosines.min():.2f} to {cosines.max():.2f})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directories", type=Path, nargs="+")
    parser.add_argument("--copies", type=int, default=50)
    parser.add_argument("--encoder", choices=ENCODERS, default="siglip")
    options = parser.parse_args()
    paths = [path.resolve() for directory in options.directories for path in sorted(directory.iterdir())]
    row_maker = RowMaker(options.encoder)
    with tempfile.TemporaryDirectory() as directory:
        copy_rows = []
        for path, (divisor, crf) in zip(paths[: options.copies], cycle(DEGRADATIONS)):
            copy_path = Path(directory, f"copy-of-{path.stem}.mp4")
            write_copy(path, copy_path, divisor, crf)
            copy_rows.append(row_maker.make_row(copy_path))
        print_results(list(map(row_maker.make_row, paths)), copy_rows, Path(directory))


if __name__ == "__main__":
    main()
