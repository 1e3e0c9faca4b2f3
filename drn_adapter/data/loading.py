"""Decode images and video frames with their ground truth, one file ahead of their use."""

import logging
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from drn_adapter.data.discovery import is_video
from drn_adapter.errors import ConfigurationError, DataError
from drn_adapter.media.image import DecodedImage
from drn_adapter.media.image_reading import read_image
from drn_adapter.media.video_reading import VideoFile
from drn_adapter.threads import create_io_executor

SOTS_BORDER = 10  # The indoor ground truth of SOTS has a white border that its hazy images lack.
FILE_ERRORS = (DataError, ConfigurationError)  # ConfigurationError: the extra for the file's format is not installed.

logger = logging.getLogger("drn_adapter")


class MediaSample(NamedTuple):
    """An image, or the video frame at `seconds`."""

    path: Path
    hazy: DecodedImage
    ground_truth: DecodedImage | None = None
    seconds: float | None = None


def read_samples(
    paths: Iterable[Path],
    ground_truth_paths: Mapping[Path, Path],
    frames_per_video: int,
    min_decode_size: int | None = None,
    on_skip: Callable[[Path, Exception], None] = lambda path, error: None,
) -> Iterator[MediaSample]:
    """Decode files in order. An unreadable file is skipped with a warning.

    Args:
        paths: Image and video files.
        ground_truth_paths: The ground truth by hazy path, which may be empty.
        frames_per_video: The number of evenly spaced frames to take from each video.
        min_decode_size: As for `read_image`. Pairs and videos are always decoded at full resolution.
        on_skip: Receives each skipped file and its error.

    Yields:
        One sample per image or frame.

    Raises:
        DataError: If no file can be decoded.
    """

    def read_file(path: Path) -> Iterable[MediaSample]:
        return read_file_samples(path, ground_truth_paths.get(path), frames_per_video, min_decode_size)

    first_error = None
    has_samples = False
    for path, future in prefetch_map(read_file, paths):
        try:
            for sample in future.result():
                has_samples = True
                yield sample
        except FILE_ERRORS as error:
            logger.warning("Skipped: %s", error)
            on_skip(path, error)
            first_error = first_error or error
    if first_error and not has_samples:
        raise DataError(f"None of the input files can be read. {first_error}") from first_error


def read_file_samples(
    path: Path, ground_truth_path: Path | None, frames_per_video: int, min_decode_size: int | None = None
) -> Iterable[MediaSample]:
    """Decode one image immediately, or the frames of one video lazily.

    Args:
        path: An image or video file.
        ground_truth_path: Its ground truth, or `None`.
        frames_per_video: As for `read_samples`.
        min_decode_size: As for `read_samples`.

    Returns:
        One sample per image or frame.

    Raises:
        DataError: If a file cannot be decoded, or the ground truth differs in size or frame count.
    """
    if is_video(path):
        return _read_frames(path, ground_truth_path, frames_per_video)
    if ground_truth_path is None:
        return [MediaSample(path, read_image(path, min_decode_size))]
    hazy = read_image(path)
    return [MediaSample(path, hazy, _crop_to_input_size(read_image(ground_truth_path), ground_truth_path, hazy))]


def prefetch_map[Item, Result](
    transform: Callable[[Item], Result], items: Iterable[Item]
) -> Iterator[tuple[Item, Future[Result]]]:
    """Apply `transform` on a worker thread, one item ahead of the consumer.

    Args:
        transform: The function to apply. It must not use a GPU.
        items: Its inputs.

    Yields:
        Each item with its future, so that the caller can handle an exception and continue.
    """
    with create_io_executor() as executor:
        pending: deque[tuple[Item, Future[Result]]] = deque()
        for item in items:
            pending.append((item, executor.submit(transform, item)))
            if len(pending) > 1:
                yield pending.popleft()
        yield from pending


def _read_frames(path: Path, ground_truth_path: Path | None, frame_count: int) -> Iterator[MediaSample]:
    video = VideoFile.scan(path)
    indices = video.select_frame_indices(frame_count)
    frames = video.read_frames(indices)
    samples = (MediaSample(path, DecodedImage(frame.pixels), None, frame.seconds) for frame in frames)
    if ground_truth_path is None:
        yield from samples
        return
    ground_truth_video = VideoFile.scan(ground_truth_path)
    if len(ground_truth_video.timestamps) != len(video.timestamps):
        raise DataError(
            f"{ground_truth_path} has {len(ground_truth_video.timestamps)} frames, but {path} has "
            f"{len(video.timestamps)}. Ground truth must have the same frame count."
        )
    for sample, frame in zip(samples, ground_truth_video.read_frames(indices), strict=False):
        ground_truth = _crop_to_input_size(DecodedImage(frame.pixels), ground_truth_path, sample.hazy)
        yield sample._replace(ground_truth=ground_truth)


def _crop_to_input_size(ground_truth: DecodedImage, path: Path, hazy: DecodedImage) -> DecodedImage:
    shape = hazy.pixels.shape
    if ground_truth.pixels.shape == shape:
        return ground_truth
    cropped = ground_truth.pixels[:, SOTS_BORDER:-SOTS_BORDER, SOTS_BORDER:-SOTS_BORDER]
    if cropped.shape == shape:
        return replace(ground_truth, pixels=cropped, alpha=None)
    raise DataError(
        f"{path} is {ground_truth.pixels.shape[2]} x {ground_truth.pixels.shape[1]}, but its hazy image is "
        f"{shape[2]} x {shape[1]}. Ground truth must have the same size."
    )
