import itertools
import sys
import threading
from fractions import Fraction
from functools import partial
from pathlib import Path

import av
import numpy as np
import pytest
import torch
from helpers import BROWSER_PATH, collect_training_samples, make_pil_image
from PIL import ImageFilter
from playwright.sync_api import sync_playwright
from tqdm import TMonitor
from videos import decode_frames, frames_to_rgb, make_sine_wave, read_audio_packets, write_video

from drn_adapter import ConfigurationError, evaluate, inject
from drn_adapter.errors import WriteError
from drn_adapter.inference.batch import dehaze_directory
from drn_adapter.inference.clip import QUEUE_LENGTH, dehaze_clip, dehaze_frames
from drn_adapter.inference.video_stream import FrameStream
from drn_adapter.media.video_reading import VideoFile

IDENTITY = inject(torch.nn.Identity())
PANORAMA = np.array(make_pil_image(48, 160).filter(ImageFilter.GaussianBlur(3)))
FRAMES = [PANORAMA[:, offset : offset + 64] for offset in range(0, 60, 2)]
VIDEO_SETTINGS = {
    "variable rate.mov": {"timestamps": [0, 33, 70, 90, 200, 233, *range(400, 1120, 30)], "audio_codec": "aac"},
    "bt709.mp4": {"colorspace": 1, "color_range": 1, "color_primaries": 1, "color_trc": 1},
    "full range.mp4": {"colorspace": 1, "color_range": 2},
    "10-bit.mkv": {"pix_fmt": "yuv420p10le", "audio_codec": "libopus"},
    "vp9.webm": {"codec": "libvpx-vp9", "codec_options": {"lossless": "1"}},
    "mjpeg.avi": {"codec": "mjpeg", "pix_fmt": "yuvj422p", "color_range": 2, "codec_options": {"qmax": "2"}},
    "b-frames.avi": {},
    "rgb.mov": {"codec": "png", "pix_fmt": "rgb24", "codec_options": {"pred": "none"}},
    "transport stream.ts": {"audio_codec": "aac"},
    "elementary stream.h264": {},
    "elementary stream.m2v": {"codec": "mpeg2video", "codec_options": {"qmax": "2", "bf": "2"}},
    "camcorder.mxf": {"codec": "mpeg2video", "codec_options": {"qmax": "2"}, "audio_codec": "pcm_s16le"},
    "log transfer.mp4": {"color_trc": 9},
}


@pytest.fixture(scope="module", params=VIDEO_SETTINGS)
def transcoded_video(request, tmp_path_factory):
    """The encoder settings, the input frames and the output frames."""
    input_path = tmp_path_factory.mktemp("video") / request.param
    output_path = input_path.with_name("output.mp4")
    write_video(input_path, FRAMES, **VIDEO_SETTINGS[request.param])
    assert dehaze_directory(IDENTITY, input_path, output_path) == (1, 0)
    return VIDEO_SETTINGS[request.param], decode_frames(input_path), decode_frames(output_path)


def test_output_preserves_timestamps(transcoded_video):
    settings, _, output_frames = transcoded_video
    milliseconds = [1000 * (frame.time - output_frames[0].time) for frame in output_frames]
    assert milliseconds == pytest.approx(settings.get("timestamps", range(0, 1200, 40)), abs=0.6)


def test_output_preserves_colors(transcoded_video):
    settings, input_frames, output_frames = transcoded_video
    difference = frames_to_rgb(output_frames).astype(int) - frames_to_rgb(input_frames)
    assert np.abs(difference).mean() < 2
    assert np.abs(difference.mean((0, 1, 2))).max() < 0.6
    for tag in {"colorspace", "color_range", "color_primaries", "color_trc"} & settings.keys():
        assert getattr(output_frames[0], tag) == settings[tag]


def test_aac_audio_is_copied():
    write_video("a.mp4", FRAMES, audio_codec="aac")
    dehaze_directory(IDENTITY, "a.mp4", "out")
    assert read_audio_packets("out/a.mp4") == read_audio_packets("a.mp4")


def test_pcm_audio_is_transcoded_to_aac():
    write_video("a.mov", FRAMES, audio_codec="pcm_s16le")
    dehaze_directory(IDENTITY, "a.mov", "out")
    with av.open("out/a.mp4") as container:
        samples = np.concatenate([frame.to_ndarray()[0] for frame in container.decode(audio=0)])
        assert container.streams.audio[0].codec_context.name == "aac"
    assert np.abs(samples[2000:50_000] - make_sine_wave(50_000)[2000:]).mean() < 0.02


@pytest.mark.parametrize(
    ("codec", "sample_rate"), [("libmp3lame", 8000), ("libmp3lame", 11_025), ("pcm_u8", 7812), ("flac", 192_000)]
)
def test_audio_of_any_sample_rate_keeps_its_duration(codec, sample_rate):
    write_video("a.mkv", FRAMES, audio_codec=codec, sample_rate=sample_rate)
    assert dehaze_directory(IDENTITY, "a.mkv", "out") == (1, 0)
    assert get_audio_seconds("out/a.mp4") == pytest.approx(get_audio_seconds("a.mkv"), abs=0.05)


def test_audio_sample_rate_may_change():
    for name, sample_rate in {"a.ts": 48_000, "b.ts": 32_000}.items():
        write_video(name, FRAMES, audio_codec="mp2", sample_rate=sample_rate)
    Path("c.ts").write_bytes(Path("a.ts").read_bytes() + Path("b.ts").read_bytes())
    assert dehaze_directory(IDENTITY, "c.ts", "out") == (1, 0)
    assert get_audio_seconds("out/c.mp4") == pytest.approx(2.4, abs=0.1)


def get_audio_seconds(path):
    with av.open(path) as container:
        return sum(frame.samples / frame.sample_rate for frame in container.decode(audio=0))


@pytest.mark.parametrize("start_seconds", [0, 100])
def test_chapters_are_kept(start_seconds):
    expected = [(0, 0.4, "départ"), (0.4, 1.2, "summit")]
    chapters = [
        {
            "id": 2**40 + index,
            "start": round(10 * (start + start_seconds)),
            "end": round(10 * (end + start_seconds)),
            "time_base": Fraction(1, 10),
            "metadata": {"title": title},
        }
        for index, (start, end, title) in enumerate(expected)
    ]
    write_video("a.mkv", FRAMES, chapters=chapters, start_seconds=start_seconds)
    dehaze_directory(IDENTITY, "a.mkv", "out")
    with av.open("out/a.mp4") as container:
        actual = [
            (*(float(chapter[key] * chapter["time_base"]) for key in ("start", "end")), chapter["metadata"]["title"])
            for chapter in container.chapters()
        ]
    assert actual == expected


@pytest.mark.parametrize("is_mirrored", [False, True])
@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
def test_display_rotation_is_applied(degrees, is_mirrored):
    write_video("a.mp4", FRAMES[:2], rotation=(degrees, is_mirrored))
    dehaze_directory(IDENTITY, "a.mp4", "out")
    frame = decode_frames("out/a.mp4")[0]
    expected = np.rot90(FRAMES[0], degrees // 90)[:, :: -1 if is_mirrored else 1]
    assert frame.rotation == 0
    assert np.abs(frames_to_rgb([frame])[0].astype(int) - expected).mean() < 2


@pytest.mark.skipif(not BROWSER_PATH, reason="needs chromium or google-chrome on PATH")
def test_output_plays_in_browser_with_even_and_odd_dimensions():
    write_video("even.mov", FRAMES, audio_codec="pcm_s16le")
    write_video("odd.mp4", [frame[:47, :63] for frame in FRAMES], pix_fmt="yuv444p")
    dehaze_directory(IDENTITY, ".", "out")
    play_script = """async video => {
        video.muted = true;
        video.playbackRate = 4;
        await video.play();
        await new Promise(resolve => video.onended = resolve);
        return [video.videoWidth, video.videoHeight, video.duration];
    }"""
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=BROWSER_PATH) as browser:
        page = browser.new_page()
        for name, size in {"even": [64, 48], "odd": [63, 47]}.items():
            Path("page.html").write_text(f"<video src='out/{name}.mp4'></video>")
            page.goto(Path("page.html").absolute().as_uri())
            assert page.locator("video").evaluate(play_script) == pytest.approx([*size, 1.2], abs=0.05)


def write_truncated_video(path, **settings):
    write_video(path, FRAMES, codec_options={"crf": "0", "g": "1"}, **settings)
    content = Path(path).read_bytes()
    Path(path).write_bytes(content[: len(content) * 2 // 3])


def write_video_with_unknown_codec(path):
    write_video(path, FRAMES[:3], codec="ffv1", codec_options={})
    Path(path).write_bytes(Path(path).read_bytes().replace(b"FFV1", b"ZZZ9"))


def write_video_with_packet_loss(path):
    write_video(path, FRAMES, codec_options={"crf": "0"})
    content = Path(path).read_bytes()
    offset = len(content) // 188 // 2 * 188
    Path(path).write_bytes(content[:offset] + content[offset + 5 * 188 :])


UNSUPPORTED_VIDEOS = {
    "unknown codec.avi": (write_video_with_unknown_codec, "codec is not supported"),
    "packet loss.ts": (write_video_with_packet_loss, "corrupt"),
    "no index.mp4": (write_truncated_video, "truncated"),
    "faststart.mp4": (partial(write_truncated_video, container_options={"movflags": "faststart"}), "truncated"),
    "partial.mkv": (write_truncated_video, "truncated"),
    "partial.avi": (write_truncated_video, "truncated"),
    "playlist.mp4": (lambda path: Path(path).write_text("ffconcat version 1.0\nfile valid.mp4\n"), "not supported"),
}


@pytest.mark.parametrize("name", UNSUPPORTED_VIDEOS)
def test_unsupported_video_is_skipped(caplog, name):
    write_file, expected_reason = UNSUPPORTED_VIDEOS[name]
    write_file(name)
    write_video("valid.mp4", FRAMES[:3])
    assert dehaze_directory(IDENTITY, ".", "out") == (1, 1)
    assert name in caplog.text
    assert expected_reason in caplog.text
    assert [path.name for path in Path("out").iterdir()] == ["valid.mp4"]


def test_video_requires_video_extra(monkeypatch):
    write_video("a.mp4", FRAMES[:3])
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(ConfigurationError, match=r'pip install "\.\[video\]"'):
        VideoFile.scan(Path("a.mp4"))


def test_missing_video_extra_skips_only_videos(monkeypatch, image_directory):
    write_video(image_directory / "a.mp4", FRAMES[:3])
    monkeypatch.setitem(sys.modules, "av", None)
    assert dehaze_directory(IDENTITY, image_directory, "out") == (3, 1)


def test_interrupt_leaves_no_partial_output_or_thread(monkeypatch):
    write_video("a.mp4", FRAMES)
    frame_indices = itertools.count()

    def interrupt_at_frame_20(self, pixels):
        if next(frame_indices) == 20:
            raise KeyboardInterrupt
        return lambda: pixels

    monkeypatch.setattr(FrameStream, "submit_frame", interrupt_at_frame_20)
    threads = set(threading.enumerate())
    with pytest.raises(KeyboardInterrupt):
        dehaze_directory(IDENTITY, ".", "out")
    assert not list(Path("out").iterdir())
    assert all(isinstance(thread, TMonitor) for thread in set(threading.enumerate()) - threads)


@pytest.mark.parametrize("max_bytes", [10, 3000])
def test_failed_write_raises_write_error(max_bytes):
    resource = pytest.importorskip("resource")
    write_video("a.mp4", FRAMES, audio_codec="aac")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, limits[1]))
    try:
        with pytest.raises(WriteError, match=r"b\.mp4"):
            dehaze_clip(IDENTITY.stream(), VideoFile.scan(Path("a.mp4")), Path("out/b.mp4"), "")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not list(Path("out").iterdir())


def test_decoder_stays_within_queue_length_of_model(monkeypatch):
    write_video("a.mp4", FRAMES)
    video = VideoFile.scan(Path("a.mp4"))
    frames = video.decode_all_frames()
    monkeypatch.setattr(VideoFile, "decode_all_frames", lambda _: (frame for frame in frames))
    assert len(list(dehaze_frames(IDENTITY, video, [2]))) == 1
    assert next(frames).frame_index <= 3 + QUEUE_LENGTH


def test_selected_frames_equal_those_of_one_stream(adapted):
    write_video("a.mp4", FRAMES[:8])
    video = VideoFile.scan(Path("a.mp4"))
    stream = adapted.stream()
    expected = [stream.dehaze_pixels(frame.pixels) for frame in video.read_frames([*range(8)])]
    assert torch.equal(torch.stack([*dehaze_frames(adapted, video, [2, 7])]), torch.stack([expected[2], expected[7]]))


def test_output_videos_are_excluded_from_inputs():
    write_video("a.mp4", FRAMES[:3])
    dehaze_directory(IDENTITY, ".", "out")
    assert dehaze_directory(IDENTITY, ".", "out") == (1, 0)


def test_adapt_samples_frames_uniformly(model):
    ramp_frames = [np.full((16, 16, 3), index * 255 // 640, np.uint8) for index in range(640)]
    write_video("a.mp4", ramp_frames, codec_options={"g": "25", "crf": "5", "sc_threshold": "0"})
    intensities = sorted(sample.hazy.mean().item() for sample in collect_training_samples(model, "a.mp4"))
    assert intensities == pytest.approx((np.arange(64) + 0.5) / 64, abs=0.025)


def test_evaluate_scores_frames_against_ground_truth_video(adapted):
    Path("hazy").mkdir()
    write_video("hazy/a.mp4", FRAMES)
    Path("clear").mkdir()
    write_video("clear/a.mp4", [frame - 20 for frame in FRAMES])
    evaluation = evaluate(adapted, "hazy", clear="clear")
    assert len(evaluation.photos) == 12
    assert evaluation.means["input"]["psnr"] == pytest.approx(20 * np.log10(255 / 20), abs=0.5)
    assert "a.mp4 at 1.12 s" in [result.name for result in evaluation.photos]
