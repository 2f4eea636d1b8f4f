"""The real, cycle and switch passes, and the self-critical loss. Every loss is a sum over the batch.

In the paper's notation, `features` is X, `regions` is R and `captions` is Y.
"""

from torch import Tensor, nn

from zsvc.settings.training import CaptionerSettings
from zsvc.training.data.vocabulary import PAD
from zsvc.training.networks.generator import Discriminator, FeatureShapes, Generator
from zsvc.training.networks.layers import PaddedBatch
from zsvc.training.networks.meshed import MeshedCaptioner, compute_log_probs


class CycleModel(nn.Module):
    """Losses named `*_words` are summed over tokens, and the others over captions."""

    def __init__(self, settings: CaptionerSettings, shapes: FeatureShapes, vocabulary_size: int) -> None:
        super().__init__()
        self.captioner = MeshedCaptioner(settings, shapes.width, vocabulary_size)
        self.has_generator = settings.generator != "none"
        if self.has_generator:
            self.generator = Generator(settings, shapes)
        self.discriminator = Discriminator(settings, shapes.width) if settings.generator == "gan" else None

    def forward(self, features: PaddedBatch, regions: PaddedBatch, captions: Tensor) -> dict[str, Tensor]:
        """Return the losses of the real and cycle passes."""
        logits = self.captioner(features, captions)
        losses = {"real_words": compute_cross_entropy(logits, captions)}
        if not self.has_generator:
            return losses
        generated = self.generator(self._embed_captions(captions), regions, features.mask)
        expected_embeddings = PaddedBatch(logits.softmax(dim=2) @ self.captioner.embedding.weight, captions != PAD)
        losses["real_features"] = compute_squared_error(generated, features)
        losses["cycle_words"] = compute_cross_entropy(self.captioner(generated, captions), captions)
        reconstructed = self.generator(expected_embeddings, regions, features.mask)
        losses["cycle_features"] = compute_squared_error(reconstructed, features)
        if self.discriminator is not None:
            discriminator_losses, generator_losses = self.discriminator(features, generated)
            losses["discriminator"] = discriminator_losses.sum()
            losses["adversarial"] = generator_losses.sum()
        return losses

    def compute_switch_losses(self, regions: PaddedBatch, captions: Tensor, output_mask: Tensor) -> dict[str, Tensor]:
        """`regions` and `captions` are the switcher's R′ and Y′, for which no real features exist."""
        generated = self.generator(self._embed_captions(captions), regions, output_mask)
        losses = {"switch_words": compute_cross_entropy(self.captioner(generated, captions), captions)}
        if generated.values.shape[2] == regions.values.shape[2]:
            difference = generated.average_rows() - regions.average_rows()
            losses["switch_features"] = difference.square().mean(dim=1).sum()
        return losses

    def _embed_captions(self, captions: Tensor) -> PaddedBatch:
        return PaddedBatch(self.captioner.embedding(captions), captions != PAD)


def compute_cross_entropy(logits: Tensor, captions: Tensor) -> Tensor:
    return -compute_log_probs(captions, logits).sum()


def compute_squared_error(generated: PaddedBatch, target: PaddedBatch) -> Tensor:
    row_errors = (generated.values - target.values).square().mean(dim=2, keepdim=True)
    return PaddedBatch(row_errors, target.mask).average_rows().sum()


def compute_self_critical_loss(
    model: MeshedCaptioner, features: PaddedBatch, beams: Tensor, rewards: Tensor, max_tokens: int
) -> Tensor:
    """REINFORCE, with an item's mean reward as its baseline."""
    # beams [items, beams, tokens]; rewards [items, beams]
    captions = beams.flatten(0, 1)
    log_probs = compute_log_probs(captions, model(features, captions)).view(rewards.shape)
    advantages = rewards - rewards.mean(dim=1, keepdim=True)
    return -(advantages * log_probs / max_tokens).mean(dim=1).sum()
