"""The interface of the writers that fill an export's directory."""

from abc import ABC, abstractmethod
from typing import ClassVar

from zsvc.export.directory import ExportDirectory
from zsvc.export.selection import Selection
from zsvc.export.serialization import Feature

LOAD_DATASET = "datasets.load_dataset(DIRECTORY)"


class FormatWriter(ABC):
    usage: ClassVar[str] = LOAD_DATASET  # code that reads the export, for its card
    accepts_images: ClassVar[bool] = True
    has_columns: ClassVar[bool] = True

    def __init__(self, selection: Selection, directory: ExportDirectory) -> None:
        self.selection = selection
        self.directory = directory

    @abstractmethod
    def write_split(self, split: str | None) -> list[str]:
        """Stage the files of one split, or of all rows. Return the paths from which `datasets` loads them, if any."""

    def get_features(self) -> list[Feature] | None:
        """The columns for `datasets`, if it cannot infer them from the first rows. Called after `write_split`."""
        return None
