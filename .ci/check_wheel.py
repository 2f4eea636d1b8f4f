"""Run from a temporary directory whose subdirectory `site` holds the installed wheel."""

from importlib import resources
from pathlib import Path

import zsvc
from zsvc.demo import write_clips

assert Path(zsvc.__file__).is_relative_to(Path.cwd()), zsvc.__file__
assert (resources.files("zsvc.report") / "templates/page.html").is_file()
write_clips(Path("clips"))
(row,) = zsvc.caption_files("clips/cat.mp4")
assert row.caption and ("cat" in row.caption or "kitten" in row.caption), row
print(f"The wheel works: {row.caption}")
