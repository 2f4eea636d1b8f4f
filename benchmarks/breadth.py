"""Wall seconds and CPU-seconds of each command, start-up included, through each interface and on each store.

python -m benchmarks.breadth DATA [INTERFACE,STORE,CORPUS,MODELS]... [--commands caption evaluate]

DATA holds msvd/, msrvtt/ and flickr8k/ as ZSVC_SHARED/data does. An interface is cli, python or job (`ray job submit`
to a head and a node on loopback); a store is local or s3 (MinIO on loopback); the models are real or tiny. With tiny
random models, a time is everything except the networks. A command may need the output of an earlier one.
"""

import argparse
import json
import os
import shutil
import sys
import tempfile
from contextlib import ExitStack
from functools import cache
from pathlib import Path

import fsspec

from benchmarks.decoding import repeat_clip, write_clip
from benchmarks.pans import write_pans
from benchmarks.stores import serve_minio_bucket
from benchmarks.usage import measure
from testkit.servers import BIN, ROOT, Cluster
from testkit.tiny_models import write_tiny_models
from zsvc import load_references

CASES = [
    "cli,local,short,real",
    "cli,local,short,tiny",
    "python,s3,short,tiny",
    "job,s3,short,tiny",
    "cli,local,many,tiny",
    "python,s3,many,tiny",
    "job,s3,many,tiny",
]
CORPUS_DESCRIPTIONS = {
    "short": "10 MSVD clips",
    "many": "2,000 generated clips of 4 s at 240p",
    "spans": "2,100 spans of 1.4 s in 300 MSR-VTT clips",
    "1080p": "10 clips of 5 s at 1080p",
    "long": "10 videos of 5 minutes at 240p",
}
SMALL_ITEM_COUNT = 10
LARGE_ITEM_COUNT = 2000
SPANS_PER_CLIP = 7
SPAN_S = 1.4
REFERENCES_PER_ITEM = 5

# Each command's arguments, and the same call from Python. URL is the case's directory, and CONFIG a file of settings.
COMMANDS = {
    "dry-run": (
        "caption URL/media.jsonl URL/run --config CONFIG --dry-run",
        "estimate_job('URL/media.jsonl', 'URL/run', zsvc.load_settings(config='CONFIG'))",
    ),
    "caption": (
        "caption URL/media.jsonl URL/run --config CONFIG --references URL/references.json",
        "caption_corpus('URL/media.jsonl', 'URL/run', zsvc.load_settings(config='CONFIG'), 'URL/references.json')",
    ),
    "resume": (
        "caption URL/media.jsonl URL/run --config CONFIG",
        "caption_corpus('URL/media.jsonl', 'URL/run', zsvc.load_settings(config='CONFIG'))",
    ),
    "status": ("status URL/run", "get_status('URL/run')"),
    "pack": ("pack URL/media.jsonl URL/shards", "pack_shards('URL/media.jsonl', 'URL/shards')"),
    "bank": (
        "bank URL/references.json URL/bank --config CONFIG",
        "build_bank('URL/references.json', 'URL/bank', zsvc.load_settings(config='CONFIG'))",
    ),
    "evaluate": ("evaluate URL/run --judge clip=JUDGE", "evaluate_captions('URL/run', judges={'clip': 'JUDGE'})"),
    "compare": (
        "compare URL/run URL/run --metrics cider,supported",
        "compare_runs('URL/run', 'URL/run', metrics='cider,supported')",
    ),
    "report": ("report URL/run", "write_report('URL/run')"),
    "export": (
        "export URL/run URL/table --drop-duplicates",
        "export_captions('URL/run', 'URL/table', drop_duplicates=True)",
    ),
    "videofolder": (
        "export URL/run URL/clips --format videofolder",
        "export_captions('URL/run', 'URL/clips', 'videofolder')",
    ),
    "splits": ("splits URL/references.json URL/splits", "make_splits('URL/references.json', 'URL/splits')"),
    "features": (
        "features URL/media.jsonl URL/features --config CONFIG",
        "extract_features('URL/media.jsonl', 'URL/features', **VALUES)",
    ),
    "train-captioner": (
        "train captioner URL/features URL/references.json URL/captioner --config CONFIG",
        "train_captioner('URL/features', 'URL/references.json', 'URL/captioner', **VALUES)",
    ),
    "train-language": (
        "train language URL/references.json URL/language --config CONFIG",
        "train_language('URL/references.json', 'URL/language', **VALUES)",
    ),
    "sets": (
        "sets URL/images URL/sets --references URL/images.json --method default --sets 2 --config CONFIG "
        "--judge clip=JUDGE",
        "study_image_sets('URL/images', 'URL/sets', 'URL/images.json', ['default'], VALUES, sets=2, "
        "judges={'clip': 'JUDGE'})",
    ),
    "nightly": ("nightly CONFIG --output URL/nightly", "run_nightly('CONFIG', 'URL/nightly')"),
}


def list_items(corpus, data_directory, directory):
    """Each item's file, its span, and its references. Generated files are written to `directory`."""
    if corpus == "short":
        references = load_references(str(data_directory / "msvd/references.json"))
        paths = sorted(data_directory.glob("msvd/videos/*"))[:SMALL_ITEM_COUNT]
        return [(path, {}, references.get(path.name)) for path in paths]
    if corpus == "many":
        return [(path, {}, captions) for path, captions in write_pans(data_directory, directory, LARGE_ITEM_COUNT)]
    if corpus == "spans":
        spans = [{"start_s": index * SPAN_S, "end_s": (index + 1) * SPAN_S} for index in range(SPANS_PER_CLIP)]
        items = []
        for split in ("tune", "report"):
            references = load_references(str(data_directory / f"msrvtt/references_{split}.json"))
            for path in sorted(data_directory.glob(f"msrvtt/videos_{split}/*")):
                items += [(path, span, references.get(path.name)) for span in spans]
        return items
    path = directory / "generated.mp4"
    if corpus == "long":
        repeat_clip(write_clip(directory / "part.mp4", 426, 240, 10), path, 30)
    else:
        write_clip(path, 1920, 1080, 5)
    return [(path, {}, ["a cup of coffee on a saucer"])] * SMALL_ITEM_COUNT


def write_corpus(items, data_directory, directory):
    for name in ("media", "images"):
        (directory / name).mkdir(parents=True)
    references = {}
    with (directory / "media.jsonl").open("w") as manifest:
        for index, (path, span, captions) in enumerate(items):
            shutil.copy(path, directory / "media")
            print(json.dumps({"id": f"item{index}", "path": f"media/{path.name}", **span}), file=manifest)
            references[f"item{index}"] = captions[:REFERENCES_PER_ITEM]
    (directory / "references.json").write_text(json.dumps(references))

    annotations = load_references(str(data_directory / "flickr8k/Flickr8k.token.txt"))
    image_paths = sorted(data_directory.glob("flickr8k/images/*"))[:SMALL_ITEM_COUNT]
    for path in image_paths:
        shutil.copy(path, directory / "images")
    (directory / "images.json").write_text(json.dumps({path.name: annotations.get(path.name) for path in image_paths}))


def get_settings(command, url, tiny_models):
    """`tiny_models` is empty for the real ones. Training is cut to a few steps of a small network."""
    training = {"batch_size": 8, "micro_batch": 8, "validation_share": 0.2}
    match command:
        case "features":
            return {"clip_model": tiny_models["clip_model"], "detector": None} if tiny_models else {}
        case "train-captioner":
            sizes = {"width": 32, "heads": 1, "layers": 1, "feed_forward": 32}
            return {**training, **sizes, "epochs": 1, "min_count": 1}
        case "train-language":
            model = {"language_model": tiny_models["language_model"]} if tiny_models else {}
            return {**training, **model, "steps": 4}
        case "nightly":
            dataset = {"input": f"{url}/media.jsonl", "references": f"{url}/references.json"}
            scoring = {"metrics": ["cider"], "floors": {"cider": 0}}
            return {"datasets": {"corpus": dataset}, "presets": ["default"], "settings": tiny_models, **scoring}
    return tiny_models


def build_command_line(interface, command, url, tiny_models, config_path):
    settings = get_settings(command, url, tiny_models)
    config_path.write_text(json.dumps(settings))
    judge = tiny_models.get("clip_model", "timm/vit_base_patch32_clip_224.openai")

    def fill_template(template):
        for name, value in {"URL": url, "CONFIG": config_path, "JUDGE": judge, "VALUES": settings}.items():
            template = template.replace(name, str(value))
        return template

    argument_template, python_template = COMMANDS[command]
    name, *arguments = map(fill_template, argument_template.split())
    return {
        "cli": [BIN / "zsvc", name, *arguments],
        "python": [sys.executable, "-c", f"import zsvc; zsvc.{fill_template(python_template)}"],
        "job": ["ray", "job", "submit", "--working-dir", ROOT, "--", "python", f"jobs/{name}.py", *arguments],
    }[interface]


def main():
    parser = argparse.ArgumentParser(description=f"{__doc__}\nThe corpora: {CORPUS_DESCRIPTIONS}")
    parser.add_argument("data", type=Path)
    parser.add_argument("cases", nargs="*", default=CASES)
    parser.add_argument("--commands", nargs="+", choices=COMMANDS, default=list(COMMANDS))
    parser.add_argument("--generated", type=Path, help="an existing directory that keeps generated clips for reuse")
    arguments = parser.parse_args()
    with ExitStack() as stack:
        temporary_directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        stack.enter_context(serve_minio_bucket(temporary_directory, "breadth"))
        get_tiny_models = cache(lambda: write_tiny_models(temporary_directory))

        @cache
        def start_cluster():
            cluster = Cluster(stack)
            cluster.add_node(num_cpus=os.cpu_count())
            return cluster

        # An idle cluster uses the CPU too, so its cases come last.
        for index, case in enumerate(sorted(arguments.cases, key=lambda case: case.startswith("job"))):
            interface, store, corpus, models = case.split(",")
            print(f"{interface}, {store}, {CORPUS_DESCRIPTIONS[corpus]}, {models} models: wall s, CPU s", flush=True)
            case_directory = temporary_directory / str(index)
            items = list_items(corpus, arguments.data, arguments.generated or temporary_directory)
            write_corpus(items, arguments.data, case_directory)
            url = f"s3://breadth/{index}" if store == "s3" else case_directory
            if store == "s3":
                fsspec.filesystem("s3").put(str(case_directory), url, recursive=True)
            environment = start_cluster().environment if interface == "job" else None
            tiny_models = get_tiny_models() if models == "tiny" else {}
            for command in arguments.commands:
                command_line = build_command_line(interface, command, url, tiny_models, case_directory / "config.json")
                usage = measure(*command_line, environment=environment)
                print(f"  {command:16}{usage.wall_s:7.1f}{usage.cpu_s:7.1f}", flush=True)


if __name__ == "__main__":
    main()
