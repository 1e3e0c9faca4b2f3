"""The frames and video files that the video benchmarks run on."""

import itertools
import math
from pathlib import Path

import av
import numpy as np
from PIL import Image

CAMERA_FRAME_RATE = 30
ENCODER_OPTIONS = {"preset": "superfast", "crf": "20"}  # Those of `apply`.
PAN_FRAME_COUNT = 240
PAN_WINDOW_FRACTION = 0.6  # Of the largest window that fits in the photo.


def read_frames(path: Path, height: int | None, frame_count: int) -> list[np.ndarray]:
    """Return up to `frame_count` RGB frames of a video, or of a pan over a JPEG or PNG photo.

    Args:
        path: The video or photo.
        height: The frames' shorter side, at an aspect ratio of 16:9. `None` keeps a video's size, and is 720 for a pan.
        frame_count: The maximum number of frames.
    """
    size = ((height or 720) * 16 // 9, height or 720)
    if path.suffix.lower() in (".jpg", ".jpeg", ".png"):
        photo = Image.open(path).convert("RGB")
        return [_render_pan_frame(photo, size, index / PAN_FRAME_COUNT) for index in range(frame_count)]
    with av.open(path) as container:
        frames = list(itertools.islice(container.decode(video=0), frame_count))
    if height is None:
        size = frames[0].width, frames[0].height
    elif frames[0].width < frames[0].height:
        size = size[1], size[0]
    return [np.array(frame.to_ndarray(width=size[0], height=size[1], format="rgb24")) for frame in frames]


def write_video(path: Path, frames: list[np.ndarray], frame_count: int) -> None:
    """Write `frame_count` frames, looping `frames` forward and backward."""
    height, width, _ = frames[0].shape
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", CAMERA_FRAME_RATE, options=ENCODER_OPTIONS, width=width, height=height)
        stream.codec_context.thread_type = "AUTO"
        for frame in itertools.islice(itertools.cycle(frames + frames[::-1]), frame_count):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))
        container.mux(stream.encode(None))


def _render_pan_frame(photo: Image.Image, size: tuple[int, int], phase: float) -> np.ndarray:
    """Return the window at `phase`, in [0, 1), of an elliptical path that touches all four edges of `photo`."""
    scale = PAN_WINDOW_FRACTION * min(photo.width / size[0], photo.height / size[1])
    width, height = scale * size[0], scale * size[1]
    left = (photo.width - width) * (1 - math.cos(math.tau * phase)) / 2
    top = (photo.height - height) * (1 - math.sin(math.tau * phase)) / 2
    return np.array(photo.resize(size, box=(left, top, left + width, top + height)))
