"""Decodes JPEGs with libjpeg 9, which the golden values of the CLIPScore authors' example depend on.

Their Pillow decoded with IJG's libjpeg 9; later ones use libjpeg-turbo, which upsamples chroma differently.
Their example scores 0.8585 with the first and 0.8615 with the second.
"""

import io
import tempfile
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from PIL import Image

from zsvc.media.images import convert_image
from zsvc.store import files


def decode_with_libjpeg9(source: str | bytes, frame: np.ndarray) -> np.ndarray:
    """Decode `source` again if it is a colour JPEG. `frame`, its first decode, shows that it is valid."""
    data = source if isinstance(source, bytes) else files.read_bytes(source)
    if not data.startswith(b"\xff\xd8") or not find_spec("jpeglib"):
        return frame
    import jpeglib

    with Image.open(io.BytesIO(data)) as header, tempfile.TemporaryDirectory(prefix="zsvc-") as directory:
        if header.mode != "RGB":
            return frame
        path = Path(directory, "image.jpg")
        path.write_bytes(data)
        jpeglib.version.set("9d")
        try:
            image = Image.fromarray(jpeglib.read_spatial(str(path)).spatial)
        except OSError:  # it refuses some files that libjpeg-turbo reads
            return frame
        image.info = header.info  # the orientation
    return convert_image(image, len(frame), crop=True)
