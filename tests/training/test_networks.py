"""The captioner, beam search, the generator and their losses."""

import itertools
import math

import numpy as np
import pytest
import torch

from tests.training.synthetic_data import FEATURE_WIDTH, make_settings
from zsvc.settings.training import CaptionerSettings
from zsvc.training.beam import beam_search
from zsvc.training.data.vocabulary import END, FIRST_WORD, PAD, START
from zsvc.training.language_task import compute_contrastive_loss
from zsvc.training.networks.generator import FeatureShapes, sample_half_mask
from zsvc.training.networks.layers import Dropout, PaddedBatch
from zsvc.training.networks.meshed import MeshedCaptioner, compute_log_probs
from zsvc.training.passes import CycleModel, compute_self_critical_loss

VOCABULARY_SIZE = 9
CAPTIONS = torch.tensor([[4, 5, 6, 7, END], [8, 4, END, PAD, PAD]])


def make_batch(*row_counts, width=FEATURE_WIDTH, seed=0):
    rng = np.random.default_rng(seed)
    return PaddedBatch.from_arrays([rng.normal(size=(count, width)) for count in row_counts], torch.device("cpu"))


def select_item(batch, index):
    """A batch of one item, without padding."""
    mask = batch.mask[index]
    return PaddedBatch(batch.values[index, mask][None], mask[mask][None])


def make_captioner(seed=0, vocabulary_size=VOCABULARY_SIZE):
    torch.manual_seed(seed)
    return MeshedCaptioner(make_settings(), FEATURE_WIDTH, vocabulary_size).eval()


def make_cycle_model(row_count, x_is_r=False, **overrides):
    torch.manual_seed(0)
    shapes = FeatureShapes(row_count, FEATURE_WIDTH, FEATURE_WIDTH, x_is_r)
    return CycleModel(make_settings(**overrides), shapes, VOCABULARY_SIZE)


def compute_all_losses(model, features, regions, captions):
    return model(features, regions, captions) | model.compute_switch_losses(regions, captions, features.mask)


def test_decoder_is_causal():
    model = make_captioner()
    features = make_batch(3)
    for position in range(4):
        modified = CAPTIONS[:1].clone()
        modified[0, position] = 8
        is_unchanged = (model(features, CAPTIONS[:1]) == model(features, modified)).all(dim=2)[0]
        assert is_unchanged.tolist() == [index <= position for index in range(5)]


def test_cached_decoding_equals_uncached():
    model = make_captioner()
    features = make_batch(3, 5)
    tokens = torch.randint(FIRST_WORD, VOCABULARY_SIZE, (2 * 3, 6))  # three beams per item
    beam_features = PaddedBatch(*(tensor.repeat_interleave(3, dim=0) for tensor in features))
    expected_logits, _ = model.decode(tokens, model.encode(beam_features))
    kv_cache = None
    for step in range(6):
        logits, kv_cache = model.decode(tokens[:, step : step + 1], model.encode(features), kv_cache)
        torch.testing.assert_close(logits[:, 0], expected_logits[:, step])


def test_captioner_matches_the_papers_equations():
    model = make_captioner()
    features = make_batch(3)

    def apply_attention(layer, queries, source, memory=None, is_causal=False):
        keys, values = layer.key_value(source).chunk(2, dim=1)
        if memory is not None:
            keys = torch.cat([keys, memory[:, 0].flatten(1)])
            values = torch.cat([values, memory[:, 1].flatten(1)])
        heads = [tensor.view(len(tensor), 2, 8).transpose(0, 1) for tensor in (layer.query(queries), keys, values)]
        context = torch.nn.functional.scaled_dot_product_attention(*heads, is_causal=is_causal)
        return layer.norm(queries + layer.out(context.transpose(0, 1).flatten(1)))

    hidden = model.input(features.values[0])
    encoder_outputs = []
    for layer in model.encoder:
        hidden = layer.feed_forward(apply_attention(layer.attention, hidden, hidden, layer.memory))
        encoder_outputs.append(hidden)
    hidden = model.embedding(torch.tensor([START, 4, 5, 6, 7])) + model.positions[:5]
    for layer in model.decoder:
        queries = apply_attention(layer.words, hidden, hidden, is_causal=True)
        contexts = [apply_attention(layer.features, queries, output) for output in encoder_outputs]
        gated_sum = sum(
            torch.sigmoid(gate(torch.cat([queries, context], dim=1))) * context
            for gate, context in zip(layer.gates, contexts, strict=True)
        )
        hidden = layer.feed_forward(gated_sum / math.sqrt(2))
    torch.testing.assert_close(model(features, CAPTIONS[:1])[0], model.output(hidden))


def test_default_dimensions_and_memory_initialization_match_the_paper():
    model = MeshedCaptioner(CaptionerSettings(), 2048, VOCABULARY_SIZE)
    assert model.encoder[0].attention.query.weight.shape == (384, 512)
    assert [gate.weight.shape for gate in model.decoder[2].gates] == [(512, 1024)] * 3
    keys, values = model.encoder[2].memory.detach().unbind(1)
    assert keys.shape == (10, 6, 64)
    assert (float(keys.std()), float(values.std())) == pytest.approx((1 / 8, 10**-0.5), rel=0.1)


@pytest.mark.parametrize("seed", range(4))
def test_unbounded_beam_search_equals_exhaustive_search(seed):
    model = make_captioner(seed, vocabulary_size=FIRST_WORD + 2)
    features = make_batch(2, 4, seed=seed)
    finished = [(*words, END) for length in (1, 2) for words in itertools.product((4, 5), repeat=length)]
    unfinished = list(itertools.product((4, 5), repeat=3))
    all_captions = torch.tensor([(*caption, PAD)[:3] for caption in finished + unfinished])
    beams, log_probs = beam_search(model, features, len(all_captions), max_tokens=3)
    for index in range(2):
        expected = compute_log_probs(all_captions, model(select_item(features, index), all_captions))
        assert beams[index].tolist() == all_captions[expected.argsort(descending=True)].tolist()
        torch.testing.assert_close(log_probs[index], expected.sort(descending=True).values)


@pytest.mark.parametrize("x_is_r", [False, True])
def test_padding_does_not_change_any_loss(x_is_r):
    model = make_cycle_model(6, x_is_r).eval()
    regions = make_batch(2, 5)
    features = regions if x_is_r else make_batch(6, 6, seed=1)
    first, second = (
        compute_all_losses(
            model, select_item(features, index), select_item(regions, index), tokens[tokens != PAD][None]
        )
        for index, tokens in enumerate(CAPTIONS)
    )
    expected = {name: first[name] + second[name] for name in first}
    torch.testing.assert_close(compute_all_losses(model, features, regions, CAPTIONS), expected)


@pytest.mark.parametrize(
    ("generator", "loss_name", "expected_networks"),
    [
        ("transformer", "real_words", {"captioner"}),
        ("transformer", "real_features", {"generator"}),
        ("transformer", "cycle_words", {"captioner", "generator"}),
        ("transformer", "cycle_features", {"captioner", "generator"}),
        ("transformer", "switch_words", {"captioner", "generator"}),
        ("transformer", "switch_features", {"generator"}),
        ("gan", "cycle_features", {"captioner", "generator"}),
        ("gan", "adversarial", {"generator"}),
        ("gan", "discriminator", {"discriminator"}),
    ],
)
def test_each_loss_backpropagates_through_the_expected_networks(generator, loss_name, expected_networks):
    model = make_cycle_model(4, generator=generator)
    compute_all_losses(model, make_batch(4, 4), make_batch(2, 3, seed=1), CAPTIONS)[loss_name].backward()
    # A gradient reaches a network's first layer only by passing through the whole network.
    first_layers = ("captioner.input.0.weight", "generator.regions.0.weight", "discriminator.mlp.0.weight")
    updated = [name for name, weight in model.named_parameters() if weight.grad is not None and weight.grad.any()]
    assert {name.partition(".")[0] for name in updated if name in first_layers} == expected_networks


def test_baseline_has_only_the_captioner():
    model = make_cycle_model(4, generator="none")
    assert list(model(make_batch(4, 4), make_batch(2, 3), CAPTIONS)) == ["real_words"]
    assert [name for name, _ in model.named_children()] == ["captioner"]


def test_gan_generator_depends_on_noise_and_not_on_regions():
    model = make_cycle_model(4, generator="gan").eval()

    def compute_loss(noise_seed, region_seed):
        torch.manual_seed(noise_seed)
        return model(make_batch(4, 4), make_batch(2, 3, seed=region_seed), CAPTIONS)["real_features"]

    assert compute_loss(0, 0) == compute_loss(0, 1) != compute_loss(1, 0)


def test_generator_output_is_independent_of_the_masked_regions():
    model = make_cycle_model(6, x_is_r=True, dropout=0)
    regions = make_batch(6, 3)
    regions.values.requires_grad_()
    word_embeddings = PaddedBatch(model.captioner.embedding(CAPTIONS), CAPTIONS != PAD)
    model.generator(word_embeddings, regions, regions.mask).average_rows().sum().backward()
    assert regions.values.grad.any(dim=2).sum(dim=1).tolist() == [3, 1]
    assert len({tuple(sample_half_mask(regions.mask)[0].tolist()) for _ in range(20)}) > 1


def test_self_critical_step_favors_the_beam_with_the_higher_reward():
    model = make_captioner()
    features = make_batch(3)
    rewards = torch.tensor([[1.0, 3.0]])
    initial_log_probs = compute_log_probs(CAPTIONS, model(features, CAPTIONS))
    loss = compute_self_critical_loss(model, features, CAPTIONS[None], rewards, max_tokens=20)
    torch.testing.assert_close(loss, (initial_log_probs[0] - initial_log_probs[1]) / 2 / 20)
    loss.backward()
    torch.optim.SGD(model.parameters(), 0.01).step()
    assert compute_log_probs(CAPTIONS, model(features, CAPTIONS)).diff() > initial_log_probs.diff()


def test_dropout_zeroes_the_requested_fraction_and_preserves_the_mean():
    torch.manual_seed(0)
    output = Dropout(0.1)(torch.ones(301, 333))
    assert float((output == 0).float().mean()) == pytest.approx(0.1, abs=0.005)
    assert float(output.mean()) == pytest.approx(1, abs=0.005)


def test_contrastive_loss_covers_each_ordered_pair_of_unpadded_tokens():
    hidden = make_batch(4, 2, width=3)
    hidden.values[1, 2:] = hidden.values[1, 0]  # padding that would be penalized if it were not masked
    cosines = [
        float(torch.cosine_similarity(first, second, dim=0))
        for values, mask in zip(*hidden, strict=True)
        for first, second in itertools.permutations(values[mask], 2)
    ]
    expected = sum(max(0, 0.5 - 1 + cosine) for cosine in cosines)
    assert expected > 0
    assert float(compute_contrastive_loss(*hidden, margin=0.5)) == pytest.approx(expected)
