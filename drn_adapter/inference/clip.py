"""Dehaze a video file. One thread decodes, one dehazes, and one upsamples the results on a CPU and encodes them."""

from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future
from contextlib import closing, contextmanager
from itertools import islice
from pathlib import Path

import torch
from torch import Tensor
from tqdm import tqdm

from drn_adapter.adapter.adapted_model import AdaptedModel
from drn_adapter.inference.video_stream import FrameStream
from drn_adapter.media.video_reading import DecodedFrame, VideoFile
from drn_adapter.media.video_writing import BitDepth, open_video_writer
from drn_adapter.threads import create_io_executor

QUEUE_LENGTH = 4  # The maximum number of frames that wait between two threads.


def dehaze_clip(
    stream: FrameStream,
    video: VideoFile,
    output_path: Path,
    source_checksum: str,
    bit_depth: BitDepth | None = None,
) -> None:
    """Pass every frame through `stream`, and write an MP4. An exception leaves `output_path` unchanged.

    Args:
        stream: A new stream.
        video: The input.
        output_path: The output file.
        source_checksum: The checksum of the input file.
        bit_depth: As for `open_video_writer`.

    Raises:
        MediaError: The input cannot be decoded.
        WriteError: Encoding or writing fails.
    """
    with (
        _reserve_codec_threads(),
        open_video_writer(video, output_path, source_checksum, bit_depth) as writer,
        create_io_executor() as executor,
        closing(_dehaze_all_frames(stream, video)) as results,
        tqdm(desc=video.path.name, total=len(video.timestamps), unit="frame", disable=None, leave=False) as progress,
    ):

        def write_result(frame: DecodedFrame, compute_pixels: Callable[[], Tensor]) -> None:
            writer.write_frame(frame, compute_pixels())

        futures: deque[Future[None]] = deque()
        for result in results:
            futures.append(executor.submit(write_result, *result))
            if len(futures) > QUEUE_LENGTH:
                futures.popleft().result()
            progress.update()
        for future in futures:
            future.result()


def dehaze_frames(
    adapted: AdaptedModel, video: VideoFile, indices: list[int], max_pixels: int | None = None
) -> Iterator[Tensor]:
    """Compute some of the frames that `dehaze_clip` encodes. All frames before them pass through the stream too.

    Args:
        adapted: The model.
        video: The input.
        indices: Frame indices, in ascending order.
        max_pixels: As for `FrameStream`.

    Yields:
        The result for each frame of `video.read_frames(indices)`, with the same shape and dtype.
    """
    with closing(_dehaze_all_frames(FrameStream(adapted, max_pixels), video)) as results:
        for index in indices:
            yield from islice((compute_pixels() for frame, compute_pixels in results if frame.frame_index >= index), 1)


@contextmanager
def _reserve_codec_threads() -> Iterator[None]:
    """Halve torch's threads. Its idle workers spin between operators, which starves the codecs' threads."""
    thread_count = torch.get_num_threads()
    torch.set_num_threads(max(1, thread_count // 2))
    try:
        yield
    finally:
        torch.set_num_threads(thread_count)


def _dehaze_all_frames(stream: FrameStream, video: VideoFile) -> Generator[tuple[DecodedFrame, Callable[[], Tensor]]]:
    """Yield each frame with the result of `submit_frame`, which runs on this thread while another decodes ahead."""
    with closing(video.decode_all_frames()) as frames, create_io_executor() as executor:
        futures = deque(executor.submit(next, frames, None) for _ in range(QUEUE_LENGTH))
        while (frame := futures.popleft().result()) is not None:
            futures.append(executor.submit(next, frames, None))
            yield frame, stream.submit_frame(frame.pixels)
