import errno
import fcntl
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import pyvips
import torch
from helpers import collect_training_samples, make_pil_image
from PIL import Image, ImageCms, PngImagePlugin
from videos import write_video

from drn_adapter import ConfigurationError, DataError, WriteError, evaluate, inject
from drn_adapter.fileio import write_atomically
from drn_adapter.inference.batch import dehaze_directory
from drn_adapter.media.provenance import write_signed_output

RGB_IMAGE = make_pil_image()
GRAY_IMAGE = RGB_IMAGE.convert("L")


@pytest.fixture(scope="module")
def identity():
    return inject(torch.nn.Identity())


def list_outputs(directory="out"):
    return sorted(path.relative_to(directory).as_posix() for path in Path(directory).rglob("*.*"))


def read_png_files():
    return {path: path.read_bytes() for path in Path().rglob("*.png")}


def test_output_names_mirror_subdirectories_without_collisions(identity):
    Path("in/sub").mkdir(parents=True)
    for name in ("b.jpg", "no extension", "sub/a.JPG", "sub/a.png", "sub/a.JPG.bmp"):
        RGB_IMAGE.save(f"in/{name}", "PNG")
    dehaze_directory(identity, "in", "out")
    assert list_outputs() == ["b.png", "no extension.png", "sub/a.JPG.png", "sub/a.JPG.png.png", "sub/a.png.png"]


def test_output_preserves_alpha_and_icc_profile(adapted):
    icc_profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    Image.merge("RGBA", [*RGB_IMAGE.split(), GRAY_IMAGE]).save("a.png", icc_profile=icc_profile)
    dehaze_directory(adapted, "a.png", "out")
    with Image.open("out/a.png") as output:
        assert output.info["icc_profile"] == icc_profile
        assert output.getchannel("A").tobytes() == GRAY_IMAGE.tobytes()
        assert output.convert("RGB").tobytes() == adapted.dehaze(RGB_IMAGE).tobytes()


def test_truncated_image_is_skipped(identity, image_directory, caplog):
    (image_directory / "truncated.png").write_bytes((image_directory / "0.png").read_bytes()[:200])
    assert dehaze_directory(identity, image_directory, "out") == (3, 1)
    assert "truncated.png" in caplog.text


@pytest.mark.parametrize(
    ("input_path", "output_path"), [("photos", "photos"), ("photos", "others"), ("photos/0.png", "photos/1.png")]
)
def test_output_never_overwrites_unrelated_image(identity, image_directory, input_path, output_path):
    Path("others").mkdir()
    GRAY_IMAGE.save("others/2.png")
    original_files = read_png_files()
    with pytest.raises(WriteError, match="output_path"):
        dehaze_directory(identity, input_path, output_path)
    assert read_png_files() == original_files


def test_output_of_different_content_is_not_replaced(identity, image_directory, caplog):
    dehaze_directory(identity, image_directory, "out")
    original_content = Path("out/0.png").read_bytes()
    image_directory.rename("moved")
    make_pil_image(seed=7).save("moved/0.png")
    assert dehaze_directory(identity, "moved", "out") == (2, 1)
    assert "out/0.png" in caplog.text
    assert Path("out/0.png").read_bytes() == original_content


OUTPUT_FORMATS = {"png": "PNG", "JPG": "JPEG", "tif": "TIFF", "webp": "WEBP", "avif": "AVIF", "bmp": "BMP"}


@pytest.mark.parametrize("extension", OUTPUT_FORMATS)
def test_output_extension_selects_format(identity, extension):
    RGB_IMAGE.save("a.png")
    dehaze_directory(identity, "a.png", f"b.{extension}")
    with Image.open(f"b.{extension}") as output:
        assert output.format == OUTPUT_FORMATS[extension]
        assert np.abs(np.array(output, int) - np.array(RGB_IMAGE)).mean() < 3


@pytest.mark.parametrize("extension", OUTPUT_FORMATS)
def test_unmodified_output_is_replaced(identity, extension):
    RGB_IMAGE.save("a.png")
    assert [dehaze_directory(identity, "a.png", f"b.{extension}") for _ in range(2)] == [(1, 0), (1, 0)]


@pytest.mark.parametrize("extension", OUTPUT_FORMATS)
def test_output_with_one_modified_byte_is_not_replaced(identity, extension):
    RGB_IMAGE.save("a.png")
    output_path = Path(f"b.{extension}")
    dehaze_directory(identity, "a.png", output_path)
    content = bytearray(output_path.read_bytes())
    content[len(content) // 2] ^= 1
    output_path.write_bytes(content)
    assert dehaze_directory(identity, "a.png", output_path) == (0, 1)
    assert output_path.read_bytes() == content


def test_edited_output_is_skipped_and_others_are_written(identity, image_directory, caplog):
    dehaze_directory(identity, image_directory, "out")
    edited_content = pyvips.Image.new_from_buffer(Path("out/1.png").read_bytes(), "").invert().pngsave_buffer()
    Path("out/1.png").write_bytes(edited_content)
    assert dehaze_directory(identity, image_directory, "out") == (2, 1)
    assert Path("out/1.png").read_bytes() == edited_content
    assert "out/1.png" in caplog.text


def test_video_output_is_replaced_until_edited(identity):
    write_video("a.mkv", [np.array(RGB_IMAGE)] * 2)
    assert [dehaze_directory(identity, "a.mkv", "b.mp4") for _ in range(2)] == [(1, 0), (1, 0)]
    edited_content = Path("b.mp4").read_bytes().replace(b"VideoHandler", b"EditedByUser")
    Path("b.mp4").write_bytes(edited_content)
    assert dehaze_directory(identity, "a.mkv", "b.mp4") == (0, 1)
    assert Path("b.mp4").read_bytes() == edited_content


def test_output_modified_during_write_is_not_replaced():
    with pytest.raises(WriteError), write_signed_output(Path("a.mp4"), ""):
        Path("a.mp4").write_text("edited")
    assert Path("a.mp4").read_text() == "edited"


def test_output_edited_while_model_runs_is_not_replaced(image_directory):
    adapted = inject(torch.nn.Identity())
    input_path = image_directory / "0.png"
    dehaze_directory(adapted, input_path, "a.png")
    adapted.register_forward_hook(lambda *_: GRAY_IMAGE.save("a.png"))
    assert dehaze_directory(adapted, input_path, "a.png") == (0, 1)
    assert Image.open("a.png").tobytes() == GRAY_IMAGE.tobytes()


def test_unsigned_output_of_earlier_version_is_excluded_from_inputs(identity, image_directory):
    png_info = PngImagePlugin.PngInfo()
    png_info.add_text("Software", "drn-adapter", zip=True)
    RGB_IMAGE.save(image_directory / "old.png", pnginfo=png_info)
    assert dehaze_directory(identity, image_directory, "out") == (3, 0)


def test_jpeg_output_is_composited_over_white(identity):
    Image.new("RGBA", (16, 16), (0, 0, 0, 0)).save("a.png")
    dehaze_directory(identity, "a.png", "b.jpg")
    assert Image.open("b.jpg").getpixel((0, 0)) == (255, 255, 255)


def test_image_above_format_size_limit_is_skipped(identity, caplog):
    Image.new("RGB", (16_384, 1)).save("a.png")
    assert dehaze_directory(identity, "a.png", "b.webp") == (0, 1)
    assert "16383" in caplog.text


def test_write_error_names_cause():
    with pytest.raises(WriteError, match=rf"a\.png: {os.strerror(errno.ENOSPC)}\.$"), write_atomically(Path("a.png")):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def test_unsupported_media_is_named_and_counted(identity, image_directory, caplog):
    names = ["0.NEF", "b.jxl", "c.braw"]
    for name in (*names, "0.xmp", "notes.txt"):
        (image_directory / name).write_text("BMW on a hazy road")
    assert dehaze_directory(identity, image_directory, "out") == (3, 3)
    assert list_outputs() == ["0.png", "1.png", "2.png"]
    assert all(name in message for name, message in zip(names, caplog.messages, strict=True))


def test_directory_of_unsupported_media_is_rejected(identity):
    Path("in").mkdir()
    RGB_IMAGE.save("in/a.cr2", "TIFF")
    with pytest.raises(DataError, match=r"a\.cr2"):
        dehaze_directory(identity, "in", "out")


def test_image_with_unknown_extension_is_processed(identity, image_directory):
    RGB_IMAGE.save(image_directory / "frame.0001", "JPEG")
    assert dehaze_directory(identity, image_directory, "out") == (4, 0)


def test_replaced_output_keeps_permissions(identity, image_directory):
    dehaze_directory(identity, image_directory, "out")
    Path("out/1.png").chmod(0o640)
    assert dehaze_directory(identity, image_directory, "out") == (3, 0)
    assert Path("out/1.png").stat().st_mode & 0o777 == 0o640


def test_outputs_are_excluded_from_inputs(identity, model, adapted):
    Path("in").mkdir()
    RGB_IMAGE.save("in/a.jpg")
    for output_directory in ("in", "in/first", "in/second", "in"):
        assert dehaze_directory(identity, "in", output_directory) == (1, 0)
    assert len(collect_training_samples(model, "in")) == 1
    assert len(evaluate(adapted, "in").photos) == 1


def test_linked_directories_are_visited_once(identity, image_directory):
    shutil.copytree(image_directory, "disk")
    shutil.copytree("disk", image_directory / "real")
    for name, target in {"external": "../disk", "alias": "real", "parent": ".."}.items():
        (image_directory / name).symlink_to(target)
    Path("disk/cycle").symlink_to("../photos")
    dehaze_directory(identity, image_directory, "out")
    assert list_outputs() == sorted(
        f"{prefix}{index}.png" for prefix in ("", "external/", "real/") for index in range(3)
    )


def test_broken_links_and_pipes_are_skipped(identity, image_directory, caplog):
    links = {"broken.png": "missing", "loop.png": "loop.png", "unmounted": "missing"}
    for name, target in links.items():
        (image_directory / name).symlink_to(target)
    os.mkfifo(image_directory / "pipe.png")
    assert dehaze_directory(identity, image_directory, "out") == (3, 4)
    for name in (*links, "pipe.png"):
        assert name in caplog.text


class MinMaxNormalization(torch.nn.Module):
    def forward(self, x):
        return (x - x.amin()) / (x.amax() - x.amin())


def test_nonfinite_output_is_skipped(image_directory, caplog):
    Image.new("RGB", (64, 64)).save(image_directory / "1.png")
    assert dehaze_directory(inject(MinMaxNormalization()), image_directory, "out") == (2, 1)
    assert list_outputs() == ["0.png", "2.png"]
    assert "1.png" in caplog.text


def test_evaluate_skips_nonfinite_output(image_directory):
    Image.new("RGB", (64, 64)).save(image_directory / "1.png")
    evaluation = evaluate(inject(MinMaxNormalization()), image_directory)
    assert sorted(result.name for result in evaluation.photos) == ["0.png", "2.png"]


def test_out_of_memory_error_propagates(image_directory):
    def raise_out_of_memory(module, args):
        raise torch.OutOfMemoryError

    adapted = inject(torch.nn.Identity())
    adapted.register_forward_pre_hook(raise_out_of_memory)
    with pytest.raises(torch.OutOfMemoryError, match="max_pixels"):
        dehaze_directory(adapted, image_directory, "out")


def test_atomic_write_removes_only_abandoned_temporary_files():
    program = (
        "import os, pathlib, drn_adapter.fileio as fileio\n"
        "with fileio.write_atomically(pathlib.Path('out/b.txt')): os._exit(0)"
    )
    with write_atomically(Path("out/a.txt")) as active_path:
        active_path.write_text("complete")
        subprocess.run([sys.executable, "-c", program], check=True)
        assert len(list_outputs()) == 2
        with write_atomically(Path("out/c.txt")):
            pass
        assert list_outputs() == [active_path.name, "c.txt"]
    assert list_outputs() == ["a.txt", "c.txt"]
    assert Path("out/a.txt").read_text() == "complete"


def test_atomic_write_survives_concurrent_write_before_lock(monkeypatch):
    def write_other_file():
        with write_atomically(Path("out/b.txt")):
            pass

    def lock_after_other_write(file, operation):
        monkeypatch.setattr(fcntl, "flock", original_flock)
        write_other_file()
        original_flock(file, operation)

    original_flock = fcntl.flock
    monkeypatch.setattr(fcntl, "flock", lock_after_other_write)
    with write_atomically(Path("out/a.txt")) as temporary_path:
        temporary_path.write_text("complete")
        write_other_file()
    assert list_outputs() == ["a.txt", "b.txt"]
    assert Path("out/a.txt").read_text() == "complete"


def test_paths_expand_home_directory(adapted, model, image_directory, monkeypatch):
    monkeypatch.setenv("HOME", str(Path.cwd()))
    Path("clear").mkdir()
    for path in image_directory.iterdir():
        Image.open(path).point(lambda value: value // 2).save(f"clear/{path.name}")
    dehaze_directory(adapted, "~/photos", "~/out")
    assert len(list_outputs()) == 3
    evaluate(adapted, "~/photos", clear="~/clear", report="~/report.html")
    assert Path("report.html").exists()
    assert len(collect_training_samples(model, iter(["~/photos/0.png"]))) == 1
    assert adapted.dehaze("~/photos/0.png").size == RGB_IMAGE.size
    assert not Path("~").exists()


def test_single_input_accepts_output_file(identity, image_directory):
    dehaze_directory(identity, image_directory / "0.png", "new/clear.png")
    assert Image.open("new/clear.png").tobytes() == RGB_IMAGE.tobytes()


@pytest.mark.parametrize(
    ("input_path", "output_path"),
    [("photos/0.png", "clear.jxl"), ("photos/0.png", "clear.mp4"), ("photos", "clear.png")],
)
def test_output_file_must_match_input(identity, image_directory, input_path, output_path):
    with pytest.raises(ConfigurationError, match=f"output_path.*{output_path}"):
        dehaze_directory(identity, input_path, output_path)
    assert not Path(output_path).exists()


def test_clip_restores_thread_count(identity):
    write_video("a.mp4", [np.zeros((32, 32, 3), np.uint8)])
    thread_count = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        assert dehaze_directory(identity, "a.mp4", "b.mp4") == (1, 0)
        assert torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(thread_count)
