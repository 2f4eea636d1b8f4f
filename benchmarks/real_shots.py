"""Real single shots, from which the benchmarks of flags and cuts construct clips whose truth is known."""

import os
from itertools import islice
from pathlib import Path

import av
import numpy as np

WIDTH = 320
HEIGHT = 180
SHOT_FRAMES = 100
RATE = 25
X264_DEFAULTS = {"preset": "veryfast", "crf": "23"}
SPLIT_DIRECTORIES = {"tune": "videos", "report": "videos_extra"}  # thresholds were chosen on `tune`

# MSVD clips with a transition, or a possible one, in their first 100 frames: model-labelled from contact sheets.
EXCLUDED_CLIPS = {
    *("0lh_UWF9ZP4_62_69", "4xVGpDmA4lE_23_33", "6JnGBs88sL0_4_10", "778mkceE0UQ_40_46", "77iDIp40m9E_126_131"),
    *("BtQtRGI0F2Q_15_20", "Dgf0VHMEtNs_57_66", "EpMuCrbxE8A_107_115", "HAjwXjwN9-A_16_24", "IhwPQL9dFYc_124_129"),
    *("JntMAcTlOF0_50_70", "Kqb-mmkEWqU_1_5", "PeUHy0A1GF0_114_121", "RjpbFlOHFps_8_25", "UbmZAe5u5FI_132_141"),
    *("UdcObAQ5OOM_15_30", "0lh_UWF9ZP4_27_31", "5HAf_INrFy0_3_25", "88DOMJ11q2M_84_87", "CGllPWAwmUo_1_15"),
    *("Fe4tO5vW9_E_64_70", "HV12kTtdTT4_5_14", "J---aiyznGQ_0_6", "N3A7944_UJw_63_70", "cnsjm3fNEec_4_10"),
}


def load_shots(split: str) -> list[np.ndarray]:
    """Each shot is [SHOT_FRAMES, HEIGHT, WIDTH, 3]."""
    directory = Path(os.environ["ZSVC_SHARED"], "data/msvd", SPLIT_DIRECTORIES[split])
    shots = []
    for path in sorted(directory.iterdir()):
        if path.stem not in EXCLUDED_CLIPS:
            with av.open(path) as file:
                frames = islice(file.decode(video=0), SHOT_FRAMES)
                shots.append(
                    np.stack([frame.to_ndarray(width=WIDTH, height=HEIGHT, format="rgb24") for frame in frames])
                )
    return shots


def blend_frames(first: np.ndarray, second: np.ndarray | int, count: int) -> np.ndarray:
    """`count` frames that go linearly from `first` to `second`. Each is a mixture of both."""
    weights = np.linspace(0, 1, count + 2, dtype=np.float32)[1:-1, None, None, None]
    return ((1 - weights) * first + weights * second).round().astype(np.uint8)
