"""The Flickr8k results in docs/training.md. Exits 1 if the full cycle's test CIDEr is below 40. Every step resumes.

python -m benchmarks.cycle FLICKR8K OUTPUT [--only features baseline no_switcher cycle self_critical splits table]

It trains on the training images that are present. The dev list's odd lines are the validation set, and its even lines
the test set.
"""

import argparse
import json
import shutil
import sys
from pathlib import Path
from typing import Any

import numpy as np
from rich import box
from rich.console import Console
from rich.table import Table

import zsvc
from zsvc.evaluation.bootstrap import compute_paired_difference
from zsvc.settings.load import read_config
from zsvc.splits.table import SUBSETS, find_splits

CONFIG_PATH = Path(__file__).parents[1] / "jobs/train_flickr8k.yaml"
TARGET_CIDER = 40
METRICS = ("bleu4", "rouge_l", "cider")
MODEL_OVERRIDES = {
    "baseline": {"generator": "none"},
    "no_switcher": {"switcher": "none"},
    "cycle": {},
    "self_critical": {"self_critical_epochs": 2},
}
COMPARISONS = [
    ("baseline", "no_switcher"),
    ("baseline", "cycle"),
    ("no_switcher", "cycle"),
    ("cycle", "self_critical"),
]


def write_captions(dataset_directory: Path, output_directory: Path) -> None:
    image_names = {path.name for path in (dataset_directory / "images").iterdir()}
    training_items = list(zsvc.load_references(str(dataset_directory), "train").items())
    dev_items = list(zsvc.load_references(str(dataset_directory), "dev").items())
    items_by_split = {"train": training_items, "val": dev_items[::2], "test": dev_items[1::2]}
    rows = [
        {"id": id, "split": split, "references": captions}
        for split, items in items_by_split.items()
        for id, captions in items
        if id in image_names
    ]
    (output_directory / "captions.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    (output_directory / "test.json").write_text(json.dumps(dict(items_by_split["test"])))


def train_model(name: str, directory: Path) -> None:
    if name == "self_critical" and not (directory / name).exists():
        shutil.copytree(directory / "cycle", directory / name)
    settings = {**read_config(CONFIG_PATH), **MODEL_OVERRIDES[name], "test_split": "test"}
    zsvc.train_captioner(directory / "features", directory / "captions.jsonl", directory / name, **settings)


def evaluate_model(name: str, directory: Path) -> Any:
    return zsvc.evaluate_captions(
        directory / name / "predictions.json",
        directory / "scores" / name,
        references=str(directory / "test.json"),
        splits=str(directory / "splits"),
        metrics=",".join(METRICS),
    )


def format_estimate(value: float, interval: list[float], sign: str = "") -> str:
    return f"{100 * value:{sign}.1f} ({100 * interval[0]:{sign}.1f} to {100 * interval[1]:{sign}.1f})"


def build_score_table(evaluations: dict[str, Any]) -> Table:
    summaries = [
        {(row["metric"], row["subset"]): row for row in evaluation.summary.to_pylist()}
        for evaluation in evaluations.values()
    ]
    keys = [(metric, "all") for metric in METRICS]
    keys += [("cider", subset + suffix) for suffix in ("", "_captions") for subset in SUBSETS]
    table = Table("Metric", "Subset", "Items", *evaluations, box=box.MARKDOWN)
    for key in keys:
        rows = [summary[key] for summary in summaries]
        table.add_row(*key, str(rows[0]["items"]), *(format_estimate(row["value"], row["interval"]) for row in rows))
    return table


def build_difference_table(evaluations: dict[str, Any], directory: Path) -> Table:
    splits = find_splits(str(directory / "splits"))
    ids_by_subset = {
        name: splits.rows["id"].filter(mask).to_pylist() for name, mask in splits.get_subset_masks().items()
    }
    table = Table("Change in CIDEr", "all", *SUBSETS, box=box.MARKDOWN)
    for first_name, second_name in COMPARISONS:
        ids, first_scores = evaluations[first_name].scores.compute_statistics("cider")
        _, second_scores = evaluations[second_name].scores.compute_statistics("cider")
        cells = []
        for selection in (slice(None), *(np.isin(ids, ids_by_subset[name]) for name in SUBSETS)):
            difference = compute_paired_difference(first_scores[selection, 0], second_scores[selection, 0])
            cells.append(format_estimate(difference.value, difference.interval, "+"))
        table.add_row(f"{first_name} to {second_name}", *cells)
    return table


def report_results(directory: Path) -> None:
    evaluations = {name: evaluate_model(name, directory) for name in MODEL_OVERRIDES}
    console = Console(width=200)
    console.print(build_score_table(evaluations))
    console.print(build_difference_table(evaluations, directory))
    cider = 100 * evaluations["cycle"].values["cider"]
    if cider < TARGET_CIDER:
        sys.exit(f"The test CIDEr is {cider:.1f}, below the target of {TARGET_CIDER}.")


def main() -> None:
    steps = ["features", *MODEL_OVERRIDES, "splits", "table"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("dataset_directory", type=Path, metavar="FLICKR8K")
    parser.add_argument("output_directory", type=Path, metavar="OUTPUT")
    parser.add_argument("--only", nargs="+", choices=steps, default=steps)
    arguments = parser.parse_args()
    directory = arguments.output_directory
    directory.mkdir(parents=True, exist_ok=True)
    write_captions(arguments.dataset_directory, directory)
    for step in arguments.only:
        if step == "features":
            image_directory = arguments.dataset_directory / "images"
            zsvc.extract_features(image_directory, directory / "features", grid_side=3, detector_size=224)
        elif step == "splits":
            zsvc.make_splits(directory / "captions.jsonl", directory / "splits")
        elif step == "table":
            report_results(directory)
        else:
            train_model(step, directory)


if __name__ == "__main__":
    main()
