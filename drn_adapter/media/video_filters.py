"""Deinterlace video frames, and convert them to and from RGB, with FFmpeg's filters."""

from __future__ import annotations

import itertools
import struct
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, cast

import torch

from drn_adapter.errors import MediaError

if TYPE_CHECKING:
    from av import VideoFrame
    from av.filter import Graph

UNSPECIFIED = 2  # For a matrix, primaries or a transfer function, as in ITU-T H.273.
CHROMA_LEFT = 1  # The siting that players assume for an untagged stream.
# `unstable` selects swscale's newer backend. It is several times as fast as the older one at `accurate_rnd`, and does
# not bias full-range chroma by half a level. It cannot resample chroma, so that is a separate step.
MATRIX_SCALER = "scale=flags=unstable+accurate_rnd+full_chroma_int+full_chroma_inp:sws_dither=none"
CHROMA_SCALER = "scale=flags=lanczos"
# Maps the signs of a 2 x 2 display matrix to the filters that apply it.
ORIENTATION_FILTERS: dict[tuple[int, ...], list[str]] = {
    (0, 0, 0, 0): [],
    (1, 0, 0, 1): [],
    (-1, 0, 0, 1): ["hflip"],
    (1, 0, 0, -1): ["vflip"],
    (-1, 0, 0, -1): ["hflip", "vflip"],
    (0, 1, 1, 0): ["transpose=cclock_flip"],
    (0, 1, -1, 0): ["transpose=clock"],
    (0, -1, -1, 0): ["transpose=clock_flip"],
    (0, -1, 1, 0): ["transpose=cclock"],
}


class RGBConverter:
    """Converts decoded frames to upright packed RGB, following each frame's matrix, range and chroma siting.

    Args:
        orientation_filters: The result of `get_orientation_filters`.
        is_16_bit: Whether to produce `rgb48le` rather than `rgb24`.
    """

    def __init__(self, orientation_filters: list[str], is_16_bit: bool) -> None:
        self.orientation_filters = orientation_filters
        self.is_16_bit = is_16_bit
        self.graphs: dict[tuple[object, ...], Graph] = {}

    def convert_frame(self, frame: VideoFrame) -> VideoFrame:
        """Convert `frame`. Its primaries and transfer tags are cleared, because swscale rejects some of them."""
        frame.color_primaries = frame.color_trc = UNSPECIFIED
        frame.colorspace = get_yuv_matrix(frame)
        key = (*_get_format_key(frame), frame.chroma_location)
        if key not in self.graphs:
            upsampling = [
                f"{CHROMA_SCALER}:in_chroma_loc={frame.chroma_location or CHROMA_LEFT}",
                f"format={'yuv444p16le' if self.is_16_bit else 'yuv444p'}",
            ]
            filters = [
                *(upsampling if frame.format.chroma_width(16) * frame.format.chroma_height(16) < 16 * 16 else []),
                MATRIX_SCALER,
                f"format={'rgb48le' if self.is_16_bit else 'rgb24'}",
                *self.orientation_filters,
            ]
            self.graphs[key] = build_filter_graph(frame, filters)
        self.graphs[key].push(frame)
        return cast("VideoFrame", self.graphs[key].pull())


def get_yuv_matrix(frame: VideoFrame) -> int:
    """Return the frame's matrix, or `UNSPECIFIED` for the RGB and reserved values, which some YUV files state."""
    return UNSPECIFIED if frame.colorspace in (0, 3) else frame.colorspace


def get_orientation_filters(frame: VideoFrame) -> list[str]:
    """Return the filters that apply the frame's display matrix, or raise `MediaError` if none can."""
    display_matrix = frame.side_data.get("DISPLAYMATRIX")
    if display_matrix is None:
        return []
    entries = struct.unpack_from("=2i4x2i", bytes(display_matrix))  # The top-left 2 x 2 of the 3 x 3 matrix.
    scale = max(map(abs, entries))
    signs = tuple(0 if abs(entry) * 100 <= scale else entry // abs(entry) for entry in entries)
    if signs not in ORIENTATION_FILTERS:
        raise MediaError("The display rotation is not a multiple of 90 degrees. Export it with the rotation applied.")
    return ORIENTATION_FILTERS[signs]


def deinterlace_frames(frames: Iterable[VideoFrame]) -> Iterator[VideoFrame]:
    """Yield one progressive frame for each of `frames`, with the same `pts`. Progressive frames are unchanged."""
    for _, group in itertools.groupby(frames, _get_format_key):
        graph = None
        for frame in group:
            if graph is None and frame.interlaced_frame:
                graph = build_filter_graph(frame, ["bwdif=mode=send_frame:deint=interlaced", "settb=1"])
            yield from [frame] if graph is None else _filter_frame(graph, frame)
        if graph is not None:
            yield from _filter_frame(graph, None)


def build_filter_graph(frame: VideoFrame, filters: Sequence[str]) -> Graph:
    """Build a linear filter graph.

    Args:
        frame: A frame with the size, pixel format, matrix and range of the inputs. Their time base is taken as 1.
        filters: Each is `name` or `name=options`, in FFmpeg's syntax.

    Returns:
        The graph, which runs each filter on as many threads as torch has.
    """
    from av.filter import Graph

    source = (
        f"buffer=video_size={frame.width}x{frame.height}:pix_fmt={frame.format.name}:time_base=1:"
        f"colorspace={get_yuv_matrix(frame)}:range={frame.color_range}"
    )
    graph = Graph()
    graph.threads = torch.get_num_threads()
    return graph.link_nodes(*(graph.add(*text.split("=", 1)) for text in (source, *filters, "buffersink")))


def _filter_frame(graph: Graph, frame: VideoFrame | None) -> Iterator[VideoFrame]:
    graph.push(frame)
    with suppress(BlockingIOError, EOFError):
        while True:
            yield cast("VideoFrame", graph.pull())


def _get_format_key(frame: VideoFrame) -> tuple[str, int, int]:
    return frame.format.name, frame.colorspace, frame.color_range
