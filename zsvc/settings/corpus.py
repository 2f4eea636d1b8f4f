"""Settings that select the items of an input."""

from dataclasses import dataclass

from zsvc.settings.field import setting


@dataclass(frozen=True, kw_only=True)
class CorpusSettings:
    split: str | None = setting(None, "The split of a published dataset, or of a manifest's `split` column.")
    annotations: str | None = setting(None, "A dataset's annotation file or directory, when INPUT is its media.")
    media_folder: str | None = setting(None, "The directory of the files that a manifest or annotation file names.")
    id_column: str | None = setting(None, "The manifest's column of ids; by default found by its name.")
    uri_column: str | None = setting(None, "The manifest's column of paths or URLs; by default found by its name.")
    caption_column: str | None = setting(None, "The manifest's column of references; by default found by its name.")
    start_column: str | None = setting(
        None, "The manifest's column of start times or of spans; by default found by its name."
    )
    end_column: str | None = setting(None, "The manifest's column of end times; by default found by its name.")
    use_times: bool | None = setting(
        None, "Whether a manifest's times select a span of each file; by default they do, unless the files are cut."
    )
