"""The presets `default` and `fast`, through the same caption service that a job's model worker uses."""

import time
from collections import deque
from dataclasses import replace

import numpy as np
import torch

from benchmarks.engine import measure
from testkit import random_siglip
from zsvc.models.language import KVCache
from zsvc.models.linear import choose_precision
from zsvc.models.transfer import choose_device
from zsvc.search.events.captioner import EventCaptioner
from zsvc.search.events.inventory import load_nouns, load_topics
from zsvc.search.events.method import EventMethod
from zsvc.settings import Settings
from zsvc.settings.presets import PRESETS

H100_CLIPS_PER_SECOND = {"default": 400, "fast": 2000}
FRAME_OPERATIONS = 35e9  # SigLIP 2 B/16; the language model's and the text tower's are not counted
GENERATION_INTERVAL = 8  # one random clip in this many gets generation; real MSR-VTT clips get it less often


class RandomMethod(EventMethod):
    """Random embeddings lack no noun, so a fixed fraction of the items is made to."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        find_missing_nouns = self.prior.find_missing_nouns

        def offer_best_noun(neighbours, evidence):
            nouns, is_offered = find_missing_nouns(neighbours, evidence)
            is_offered[:, 0] = True
            return nouns, is_offered

        self._offer_best_noun = offer_best_noun

    def start_retrieval(self, items):
        wait_for_choices = super().start_retrieval(items)
        if self.writer is None:
            return wait_for_choices
        return lambda: [
            choice if int(item.id) % GENERATION_INTERVAL else None
            for item, choice in zip(items, wait_for_choices(), strict=True)
        ]

    def caption_by_generation(self, items):
        self.prior.find_missing_nouns = self._offer_best_noun
        try:
            return super().caption_by_generation(items)
        finally:
            del self.prior.find_missing_nouns


class RandomCaptioner(EventCaptioner):
    def build_method(self):
        encoder = random_siglip.build_siglip(self._device, self._precision)
        self.model = None
        if self._settings.uses_language_model:
            self.model = random_siglip.build_language_model(self._device, self._precision)
        self.encoder = encoder
        return RandomMethod(self._settings, encoder, load_topics(), load_nouns(), self.model)


def caption_clips(captioner, clips, count):
    """Keeps twice the captioner's capacity submitted, as a model worker does."""
    futures = deque()
    for index in range(count):
        frames = clips[index % len(clips)]
        futures.append(captioner.submit(str(index), frames, [0.0] * len(frames), True))
        if len(futures) > 2 * captioner.capacity:
            futures.popleft().result()
    return [future.result() for future in futures]


def check_against_float32(captioner, frames):
    def compute_outputs(encoder, model):
        outputs = {"frames": encoder.embed_frames(frames), "texts": encoder.embed_texts(["a dog is running", "a lamp"])}
        if model:
            states = model.forward_sequence([model.start_token] * 5).stack_states().requires_grad_()
            tokens = torch.arange(300, 310, device=model.device)[None]
            logits = model.build_head()(model.forward(tokens, tokens - 295, [KVCache(states)]).hidden[:, -1])
            (gradient,) = torch.autograd.grad(logits.log_softmax(dim=1)[0, 400], states)
            outputs |= {"logits": (logits - logits.mean()).detach(), "gradient": gradient.flatten()[None]}
        return outputs

    reference_model = captioner.model and random_siglip.build_language_model(measure.CPU, "float32")
    expected = compute_outputs(random_siglip.build_siglip(measure.CPU, "float32"), reference_model)
    actual = compute_outputs(captioner.encoder, captioner.model)
    min_cosine = 0.95 if captioner.description["precision"] == "int8" else 0.98
    return measure.check_cosines({name: (actual[name], expected[name]) for name in expected}, min_cosine)


def load_clips(arguments, settings):
    if arguments.random:
        shape = (64, settings.frames_per_segment, 224, 224, 3)
        return list(np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8))
    from zsvc.media import decode

    paths = sorted(arguments.clips.iterdir())[: arguments.items]
    return [next(decode([str(path)], settings, crop=False)).frames for path in paths]


def run_benchmark(preset, arguments):
    device = choose_device("auto")
    precision = choose_precision(arguments.precision, device)
    settings = Settings(**PRESETS[preset], precision=precision, batch_size=arguments.batch_size)
    settings = replace(settings, compile=arguments.compile)
    clips = load_clips(arguments, settings)
    captioner = (RandomCaptioner if arguments.random else EventCaptioner)(settings)
    try:
        is_cuda = device.type == "cuda"
        count = arguments.items or (8 * captioner.capacity if is_cuda else captioner.capacity)
        caption_clips(captioner, clips, 2 * captioner.capacity if is_cuda else 1)  # so that warm-up is not timed
        start_cpu_s = time.process_time()
        seconds = measure.time_call(lambda: caption_clips(captioner, clips, count), device)
        cpu_ms = 1000 * (time.process_time() - start_cpu_s) / count
        hardware = measure.describe_hardware(device)
        print(f"{preset}: {count} clips, {precision}, {hardware}")
        print(
            f"{count / seconds:,.2f} clips/s from decoded frames; {cpu_ms:,.2f} ms of CPU time a clip, waits included"
        )
        print(f"Peak memory: {measure.get_peak_bytes(device) / 1e9:.1f} GB")
        measure.print_matrix_fraction(count * len(clips[0]) * FRAME_OPERATIONS, seconds, device, precision)
        passed = "H100" not in hardware or count / seconds >= H100_CLIPS_PER_SECOND[preset]
        return (not arguments.random or check_against_float32(captioner, clips[0][:2])) and passed
    finally:
        captioner.close()
