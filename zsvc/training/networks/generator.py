"""The generator G, from a caption and regions to features, and the discriminator of its GAN variant.

The names of module attributes are keys of resume.safetensors, and their order is that of the saved optimizer state.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn import functional

from zsvc.settings.training import CaptionerSettings
from zsvc.training.networks.layers import (
    Attention,
    EncoderLayer,
    FeedForward,
    PaddedBatch,
    build_projection,
    build_sinusoidal_positions,
    initialize_weights,
)


class FeatureShapes(NamedTuple):
    """The dimensions of X, the captioner's input, and R, the generator's. The field names are keys of training.json."""

    rows: int  # the maximum row count of X
    width: int
    region_width: int
    x_is_r: bool  # the features have only a grid or only regions


class QueryLayer(nn.Module):
    """Self-attention over the output rows, then cross-attention to the encoded caption and regions."""

    def __init__(self, settings: CaptionerSettings) -> None:
        super().__init__()
        self.rows = Attention(settings)
        self.source = Attention(settings)
        self.feed_forward = FeedForward(settings)

    def forward(self, hidden: Tensor, mask: Tensor, source: PaddedBatch) -> Tensor:
        hidden = self.rows(hidden, self.rows.project_kv(hidden), mask[:, None])
        hidden = self.source(hidden, self.source.project_kv(source.values), source.mask[:, None])
        return self.feed_forward(hidden)


class Generator(nn.Module):
    positions: Tensor

    def __init__(self, settings: CaptionerSettings, shapes: FeatureShapes) -> None:
        super().__init__()
        self.uses_regions = settings.generator != "gan"  # the GAN variant takes noise instead
        self.x_is_r = shapes.x_is_r
        self.regions = build_projection(shapes.region_width if self.uses_regions else settings.width, settings)
        self.encoder = nn.ModuleList(EncoderLayer(settings) for _ in range(settings.layers))
        self.queries = nn.Parameter(torch.randn(shapes.rows, settings.width))
        self.decoder = nn.ModuleList(QueryLayer(settings) for _ in range(settings.layers))
        self.output = nn.Linear(settings.width, shapes.width)
        positions = build_sinusoidal_positions(settings.max_words + 1, settings.width)
        self.register_buffer("positions", positions, persistent=False)
        initialize_weights(self)

    def forward(self, word_embeddings: PaddedBatch, regions: PaddedBatch, output_mask: Tensor) -> PaddedBatch:
        """`output_mask` [items, rows] selects the rows of X to generate."""
        queries = self.queries[: output_mask.shape[1]].expand(len(output_mask), -1, -1)
        if not self.uses_regions:
            regions = PaddedBatch(torch.randn_like(queries[:, :1]), torch.ones_like(output_mask[:, :1]))
        region_embeddings = self.regions(regions.values)
        region_mask = regions.mask
        if self.uses_regions and self.x_is_r:
            if self.training:  # with all of R as input, G would learn the identity
                region_mask = region_mask & ~sample_half_mask(region_mask)
            queries = queries + region_embeddings * region_mask[..., None]

        word_positions = self.positions[: word_embeddings.mask.shape[1]]
        source = torch.cat([word_embeddings.values + word_positions, region_embeddings], dim=1)
        source_mask = torch.cat([word_embeddings.mask, region_mask], dim=1)
        for layer in self.encoder:
            source = layer(source, source_mask)
        for layer in self.decoder:
            queries = layer(queries, output_mask, PaddedBatch(source, source_mask))
        return PaddedBatch(self.output(queries).float(), output_mask)


def sample_half_mask(mask: Tensor) -> Tensor:
    """Select a random half, rounded up, of the true entries in each row of `mask`."""
    sort_keys = torch.rand(mask.shape, device=mask.device).masked_fill(~mask, 2)
    ranks = sort_keys.argsort(dim=1).argsort(dim=1)
    return 2 * ranks < mask.sum(dim=1, keepdim=True)


class Discriminator(nn.Module):
    def __init__(self, settings: CaptionerSettings, feature_width: int) -> None:
        super().__init__()
        self.mlp = nn.Sequential(nn.Linear(feature_width, settings.width), nn.LeakyReLU(), nn.Linear(settings.width, 1))

    def forward(self, real: PaddedBatch, generated: PaddedBatch) -> tuple[Tensor, Tensor]:
        """Return each item's discriminator loss and non-saturating generator loss. Each trains only its own network."""
        real_losses = functional.softplus(-self.mlp(real.values))
        generated_losses = functional.softplus(self.mlp(generated.values.detach()))
        discriminator_losses = PaddedBatch(real_losses + generated_losses, real.mask)
        frozen_weights = {name: weight.detach() for name, weight in self.mlp.named_parameters()}
        generated_logits = functional_call(self.mlp, frozen_weights, generated.values)
        generator_losses = PaddedBatch(functional.softplus(-generated_logits), real.mask)
        return discriminator_losses.average_rows()[:, 0], generator_losses.average_rows()[:, 0]
