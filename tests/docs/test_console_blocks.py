"""Runs the commands in the `console` blocks of README.md and docs/*.md. Each must exit with status 0.

Conventions for a page:

- A command starts with `$ ` and may continue after a backslash. Other lines are sample output and are not compared.
- It is a `zsvc` command, optionally after `NAME=value` or `.venv/bin/`, with no pipe or redirection. Anything else, and
  anything that needs a cluster, a bucket or other models, belongs in a `bash` block, which test_pages.py only parses.
- The commands of one page run in order, in one new directory that holds:
    clips/, my-videos/, my-photos/   a few videos or images
    captions.json                    references for clips/ and my-videos/
    data/msvd, data/flickr8k         miniature datasets with every split; data/flickr8k/images has the images
    data/msrvtt, data/coco           the same
    jobs/                            the repository's
- A path `runs/NAME` that a command reads and no earlier one wrote is a copy of the demo's run, with references.
- Only that run has the real models. Every preset gets tiny models, and QUICK_OPTIONS shortens other commands.
- A command that starts model workers costs about 10 CPU-seconds, so a page should have few.
"""

import json
import re
import shlex
import shutil
from pathlib import Path

import pytest
import skimage.data
from PIL import Image

from testkit.servers import ROOT
from zsvc import Run
from zsvc.cli.main import main
from zsvc.settings.presets import PRESETS

pytestmark = pytest.mark.usefixtures("ray_session")

SENTENCES = ["a dog sits on a table", "a cat sleeps on a bench", "a man drinks a cup of coffee"]
QUICK_OPTIONS = {
    "features": "--set detector=null",
    "train captioner": "--set epochs=1 --set batch_size=2 --set micro_batch=2 --set min_count=1 "
    "--set switcher=none --set precision=float32",
    "train language": "--set language_model={language_model} --set steps=2 --set batch_size=2 --set micro_batch=2",
}


def read_commands(page):
    blocks = re.findall(r"```console\n(.*?)```", page.read_text(), re.S)
    return re.findall(r"^\$ (.*)", "".join(blocks).replace("\\\n", " "), re.M)


PAGES = [page for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))] if read_commands(page)]


def run_command(*arguments):
    with pytest.raises(SystemExit) as exit_info:
        main(list(map(str, arguments)))
    assert exit_info.value.code == 0, arguments


@pytest.fixture(scope="module")
def demo_directory(ray_session, tmp_path_factory):
    """The output of `zsvc demo` with the real models, and references for its clips."""
    directory = tmp_path_factory.mktemp("demo")
    run_command("demo", directory)
    references = {path.name: [f"a {path.stem} in a photograph"] for path in (directory / "clips").iterdir()}
    (directory / "captions.json").write_text(json.dumps(references))
    run_command("caption", directory / "clips", directory / "run", "--references", directory / "captions.json")
    return directory


def write_file(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())


def write_datasets(directory, video, image):
    """Each split of each dataset has two items, whose media are the bytes `video` or `image`."""
    splits = dict(enumerate(["train", "train", "val", "val", "test", "test"], start=1))
    msvd_names = {number: f"abcdefghij{number}_0_2" for number in splits}
    flickr_names = {number: f"{number}_0123456789.jpg" for number in splits}
    coco_names = {number: f"COCO_val2014_{number:012d}.jpg" for number in splits}
    for number in splits:
        write_file(directory / f"msvd/YouTubeClips/{msvd_names[number]}.mp4", video)
        write_file(directory / f"msrvtt/videos/video{number}.mp4", video)
        write_file(directory / "flickr8k/images" / flickr_names[number], image)
        write_file(directory / "coco/val2014" / coco_names[number], image)

    mapping_lines = [f"{name} vid{number}\n" for number, name in msvd_names.items()]
    write_file(directory / "msvd/annotations/youtube_mapping.txt", "".join(mapping_lines))
    token_lines = [
        f"{name}#{index}\t{text}\n" for name in flickr_names.values() for index, text in enumerate(SENTENCES)
    ]
    write_file(directory / "flickr8k/Flickr8k.token.txt", "".join(token_lines))
    for split, flickr_split in {"train": "train", "val": "dev", "test": "test"}.items():
        numbers = [number for number in splits if splits[number] == split]
        caption_lines = [f"vid{number}\t{text}\n" for number in numbers for text in SENTENCES]
        write_file(directory / f"msvd/annotations/sents_{split}_lc_nopunc.txt", "".join(caption_lines))
        name_lines = [f"{flickr_names[number]}\n" for number in numbers]
        write_file(directory / f"flickr8k/Flickr_8k.{flickr_split}Images.txt", "".join(name_lines))

    msrvtt_annotations = {
        "videos": [{"video_id": f"video{number}", "split": split} for number, split in splits.items()],
        "sentences": [{"video_id": f"video{number}", "caption": text} for number in splits for text in SENTENCES],
    }
    write_file(directory / "msrvtt/test_videodatainfo.json", json.dumps(msrvtt_annotations))
    sentences = [{"raw": text} for text in SENTENCES]
    coco_images = [
        {
            "filepath": "val2014",
            "filename": coco_names[number],
            "cocoid": number,
            "split": split,
            "sentences": sentences,
        }
        for number, split in splits.items()
    ]
    write_file(directory / "coco/dataset_coco.json", json.dumps({"dataset": "coco", "images": coco_images}))


@pytest.fixture
def page_directory(demo_directory, tiny, tmp_path, monkeypatch):
    for name in ("clips", "my-videos"):
        shutil.copytree(demo_directory / "clips", tmp_path / name)
    shutil.copy(demo_directory / "captions.json", tmp_path)
    shutil.copytree(ROOT / "jobs", tmp_path / "jobs")
    image_path = tmp_path / "my-photos/cat.jpg"
    image_path.parent.mkdir()
    Image.fromarray(skimage.data.cat()).save(image_path)
    write_datasets(tmp_path / "data", (tmp_path / "clips/cat.mp4").read_bytes(), image_path.read_bytes())
    for name, values in PRESETS.items():
        monkeypatch.setitem(PRESETS, name, {**values, **tiny})
    monkeypatch.chdir(tmp_path)


def test_the_demo_names_what_is_in_its_clips(demo_directory):
    rows = Run.open(demo_directory / "run").captions().to_table().to_pylist()
    captions = {Path(row["id"]).stem: row["caption"] for row in rows}
    expected = {"astronaut": "astronaut|space", "cat": "cat|kitten", "coffee": "coffee|cup", "rocket": "rocket|launch"}
    assert all(re.search(pattern, captions[name]) for name, pattern in expected.items()), captions
    assert captions["cat"] in (demo_directory / "run/report.html").read_text()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_console_commands_succeed(page, page_directory, demo_directory, tiny, monkeypatch):
    for line in read_commands(page):
        command = re.fullmatch(r"((?:\w+=\S* )*)(?:uv run |.venv/bin/)?zsvc (.*)", line)
        assert command, f"{line!r} is not a zsvc command: put it in a `bash` block"
        for assignment in command[1].split():
            monkeypatch.setenv(*assignment.split("=", maxsplit=1))
        # The module's Ray was started in another directory than the page's, unlike a command's own Ray.
        arguments = shlex.split(command[2].replace("=models/", f"={Path.cwd()}/models/"), comments=True)
        input_paths = arguments[1:2] if arguments[0] in ("caption", "sets") else arguments[1:]
        for path in input_paths:
            if re.fullmatch(r"runs/[\w-]+/?", path) and not Path(path).exists():
                shutil.copytree(demo_directory / "run", path)
        for name, options in QUICK_OPTIONS.items():
            if command[2].startswith(name):
                arguments += options.format_map(tiny).split()
        run_command(*arguments)
