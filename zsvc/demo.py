"""A small built-in corpus: short clips that zoom into photographs which scikit-image ships."""

from pathlib import Path

import av
import skimage.data
from PIL import Image

from zsvc.report.page import write_report
from zsvc.settings import Settings
from zsvc.store.files import open_write, translate_errors
from zsvc.store.run import Run
from zsvc.workflows.caption import caption_corpus

# astronaut (NASA) and rocket (SpaceX) are in the public domain; cat (Stefan van der Walt), coffee (Rachel Michetti)
# and camera (Lav Varshney) are CC0.
PHOTOGRAPH_NAMES = ("astronaut", "camera", "cat", "coffee", "rocket")
_FPS = 12
_FRAME_COUNT = 24
_FRAME_HEIGHT = 240
_ZOOM_FRACTION = 0.15  # of each side, cropped by the end of a clip


def write_clips(directory: Path) -> None:
    for name in PHOTOGRAPH_NAMES:
        path = directory / f"{name}.mp4"
        if not path.exists():
            photograph = Image.fromarray(getattr(skimage.data, name)()).convert("RGB")
            with translate_errors("write", str(path)):
                _write_clip(photograph, path)


def _write_clip(photograph: Image.Image, path: Path) -> None:
    frame_width = 2 * round(_FRAME_HEIGHT * photograph.width / photograph.height / 2)  # H.264 needs an even width
    with open_write(str(path)) as file, av.open(file, "w", format="mp4") as container:
        stream = container.add_stream("libx264", rate=_FPS, width=frame_width, height=_FRAME_HEIGHT)
        for frame_index in range(_FRAME_COUNT):
            margin_fraction = _ZOOM_FRACTION / 2 * frame_index / _FRAME_COUNT
            left = photograph.width * margin_fraction
            top = photograph.height * margin_fraction
            box = (left, top, photograph.width - left, photograph.height - top)
            frame = photograph.resize((frame_width, _FRAME_HEIGHT), box=box)
            container.mux(stream.encode(av.VideoFrame.from_image(frame)))
        container.mux(stream.encode())


def run_demo(directory: Path, settings: Settings) -> tuple[Run, str]:
    """Caption `directory`/clips into `directory`/run, and return the run and the path of its report."""
    write_clips(directory / "clips")
    run = caption_corpus(directory / "clips", directory / "run", settings)
    return run, write_report(run)
