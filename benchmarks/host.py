"""The CPU time per clip that a preset spends outside torch calls.

python -m benchmarks.host paper|default [--batch-size N] [--without-table]

It runs on a CPU, with a GPU's candidate encoder and batch size. The models are random, with the real vocabulary sizes
and narrow layers, so the time excludes kernel launches. It includes admitting and finishing clips.
Exits 1 if the time outside the CUDA graphs exceeds the target.
"""

import argparse
import ctypes
import platform
import sys
import time
from contextlib import closing
from functools import partial

import torch
from torch.overrides import TorchFunctionMode
from transformers import GPT2Config, LlamaConfig

from benchmarks.engine.events import GENERATION_INTERVAL, RandomCaptioner, RandomMethod, caption_clips, load_clips
from benchmarks.engine.measure import CPU
from benchmarks.engine.published import build_published_method, embed_random_requests, run_engine
from testkit import random_siglip
from testkit.random_models import CLIP_VIT_B32, RandomModels
from zsvc.models.clip import GPU_PASS_TOKENS
from zsvc.models.clip_candidates import TableCandidateEncoder
from zsvc.models.cuda_graphs import GraphedFunction
from zsvc.models.encoder import get_frame_batch_size
from zsvc.search.clip_scorer import ClipScorer, TextCandidateEncoder
from zsvc.search.engine import Engine
from zsvc.search.events.captioner import BATCH_SIZES, CAPACITY_FACTOR
from zsvc.search.events.inventory import load_nouns, load_topics
from zsvc.search.state import Sentence
from zsvc.settings import Settings
from zsvc.settings.presets import PRESETS

MAX_MS_PER_CLIP = {"paper": 8, "default": 1.5}
SENTENCE_TOKENS = 12  # the mean of the golden sentences
TIMED_STEPS = 16
M_TRIM_THRESHOLD = -1  # from glibc's malloc.h
M_MMAP_MAX = -4
M_ARENA_MAX = -8
NARROW_GPT2 = GPT2Config(num_hidden_layers=1, hidden_size=32, num_attention_heads=2, tie_word_embeddings=False)
NARROW_SMOLLM2 = LlamaConfig(
    vocab_size=49152, num_hidden_layers=30, hidden_size=8, intermediate_size=8, num_attention_heads=1
)
NARROW_CLIP = {
    "embed_dim": 32,
    "vision_cfg": {"image_size": 32, "patch_size": 32, "layers": 1, "width": 64},
    "text_cfg": CLIP_VIT_B32["text_cfg"] | {"layers": 1, "width": 32, "heads": 2},
}


class HostTimer(TorchFunctionMode):
    """Sums the thread's CPU time between torch calls."""

    def __enter__(self):
        self.seconds = 0.0
        self.graphed_seconds = 0.0  # the part inside a `GraphedFunction`, which a CUDA graph replays without Python
        self._last_return = time.thread_time()
        return super().__enter__()

    def time_graphed_call(self, function, *arguments):
        start = self.seconds + time.thread_time() - self._last_return
        result = function(*arguments)
        self.graphed_seconds += self.seconds + time.thread_time() - self._last_return - start
        return result

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.seconds += time.thread_time() - self._last_return
        result = func(*args, **(kwargs or {}))
        self._last_return = time.thread_time()
        return result


def disable_unmapping():
    """Otherwise the time to unmap freed tensors is counted, which a GPU does not spend."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(M_MMAP_MAX, 0)
        ctypes.CDLL(None).mallopt(M_TRIM_THRESHOLD, 2**31 - 1)


def use_single_arena():
    """Call before threads start. Other arenas unmap each block above 64 MB, despite `disable_unmapping`."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(M_ARENA_MAX, 1)


def stagger_rows(rows, model, sentence_count):
    """Give the rows different numbers of finished sentences, so that clips finish at the rate of a long job."""
    for index, row in enumerate(rows):
        for _ in range(index % sentence_count):
            tokens = row.generator.integers(len(model.tokenizer), size=SENTENCE_TOKENS).tolist()
            row.sentences.insert(0, Sentence("Image of", tokens, f"Image of{model.decode(tokens)}", SENTENCE_TOKENS))


def measure_paper(batch_size, uses_table):
    """Milliseconds per clip outside the CUDA graphs."""
    settings = Settings(**PRESETS["paper"], batch_size=batch_size or 512)
    method = build_published_method(RandomModels(NARROW_GPT2, NARROW_CLIP), settings, CPU, "bfloat16")
    clip = method.scorer.clip
    clip.pass_tokens = GPU_PASS_TOKENS
    if uses_table:
        method.candidate_encoder = TableCandidateEncoder(clip, method.model.token_texts, method.candidate_count)
    else:
        method.candidate_encoder = TextCandidateEncoder(ClipScorer(clip), method.model.token_texts)
    disable_unmapping()

    engine = Engine(method, settings, CPU)
    run_engine(engine, embed_random_requests(2 * engine.capacity, clip, frame_count=4), max_steps=1)
    stagger_rows(engine.rows, method.model, settings.sentences)
    with HostTimer() as timer:
        for owner in (method, method.candidate_encoder):
            for name, value in vars(owner).items():
                if isinstance(value, GraphedFunction):
                    setattr(owner, name, partial(timer.time_graphed_call, value))
        statistics = run_engine(engine, [], TIMED_STEPS)
    clip_count = statistics.row_steps / (SENTENCE_TOKENS * settings.sentences)
    eager_ms = 1000 * timer.seconds / clip_count
    graphed_ms = 1000 * (timer.seconds - timer.graphed_seconds) / clip_count
    print(f"paper: {eager_ms:.1f} ms of host time per clip, of which {graphed_ms:.1f} ms are outside the CUDA graphs")
    return graphed_ms


class TimedCaptioner(RandomCaptioner):
    """The language model has its real number of layers, since each costs Python time. The towers return noise."""

    def build_method(self):
        encoder = random_siglip.build_siglip(CPU, self._precision, layer_count=1)
        encoder._image = encoder._text = lambda inputs: torch.randn(len(inputs), encoder.width)
        encoder.pass_frames = self.admission_frames = get_frame_batch_size(torch.device("cuda"))
        model = random_siglip.build_language_model(CPU, self._precision, NARROW_SMOLLM2)
        return RandomMethod(self._settings, encoder, load_topics(), load_nouns(), model)

    def _run(self, *arguments):
        with HostTimer() as self.timer:
            super()._run(*arguments)


def measure_default(batch_size):
    """Milliseconds per clip in the captioner's thread and in the thread that submits, with the frames' copy."""
    settings = Settings(**PRESETS["default"], precision="bfloat16", batch_size=batch_size or BATCH_SIZES["cuda"])
    clips = load_clips(argparse.Namespace(random=True), settings)
    clip_count = GENERATION_INTERVAL * settings.batch_size  # fills one batch of the language model
    use_single_arena()
    with closing(TimedCaptioner(settings, "cpu")) as captioner:
        disable_unmapping()
        captioner.capacity = CAPACITY_FACTOR * settings.batch_size
        start_s = captioner.timer.seconds + time.thread_time()
        caption_clips(captioner, clips, clip_count)
        host_ms = 1000 * (captioner.timer.seconds + time.thread_time() - start_s) / clip_count
    print(f"default: {host_ms:.2f} ms of host time per clip")
    return host_ms


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("preset", choices=MAX_MS_PER_CLIP)
    parser.add_argument("--batch-size", type=int)
    parser.add_argument("--without-table", action="store_true", help="paper: tokenize every candidate on the host")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    measure_preset = (
        partial(measure_paper, uses_table=not arguments.without_table)
        if arguments.preset == "paper"
        else measure_default
    )
    sys.exit(measure_preset(arguments.batch_size) > MAX_MS_PER_CLIP[arguments.preset])


if __name__ == "__main__":
    main()
