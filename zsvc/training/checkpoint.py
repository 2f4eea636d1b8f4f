"""A trained captioner in one safetensors file: its weights, its vocabulary and a description of its input features."""

from dataclasses import asdict, dataclass
from typing import Any, Self

from zsvc.errors import ZsvcError
from zsvc.settings.training import CaptionerSettings
from zsvc.store import files
from zsvc.store.artifact import OutputDirectory, check_known_keys
from zsvc.training.data.vocabulary import Vocabulary
from zsvc.training.model_directory import CHECKPOINT_FILE, read_tensors, write_tensors
from zsvc.training.networks.meshed import MeshedCaptioner


@dataclass(frozen=True)
class Checkpoint:
    model: MeshedCaptioner
    vocabulary: Vocabulary
    settings: CaptionerSettings
    features_manifest: dict[str, Any] | None  # features.json; None for a TSV or HDF5 file

    def save(self, directory: OutputDirectory) -> None:
        metadata = {
            "settings": asdict(self.settings),
            "features": self.features_manifest,
            "words": self.vocabulary.words,
        }
        write_tensors(directory, CHECKPOINT_FILE, self.model.state_dict(), metadata)

    @classmethod
    def load(cls, url: str) -> Self:
        """`url` is a model directory or the checkpoint file in it."""
        url = find_checkpoint_file(url)
        tensors, metadata = read_tensors(url, ("settings", "features", "words"))
        check_known_keys(url, metadata["settings"], CaptionerSettings.__dataclass_fields__)
        settings = CaptionerSettings(**metadata["settings"])
        vocabulary = Vocabulary(metadata["words"])
        feature_width = tensors["input.0.weight"].shape[1]
        model = MeshedCaptioner(settings, feature_width, len(vocabulary))
        check_known_keys(url, tensors, model.state_dict())
        model.load_state_dict(tensors)
        return cls(model.eval(), vocabulary, settings, metadata["features"])


def find_checkpoint_file(url: str) -> str:
    """Return the checkpoint file's URL, given that URL or its directory's."""
    directory_url = files.make_absolute(url).removesuffix(f"/{CHECKPOINT_FILE}")
    file_url = files.join(directory_url, CHECKPOINT_FILE)
    with files.translate_errors("read", directory_url):
        if not files.exists(file_url):
            raise ZsvcError(
                f"{files.redact(directory_url)} has no {CHECKPOINT_FILE}. "
                "Set `checkpoint` to a directory that `zsvc train captioner` wrote."
            )
    return file_url
