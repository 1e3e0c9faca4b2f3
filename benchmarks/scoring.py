"""The quality benchmark's tests.

Each takes a `dehaze` function on 1 x 3 x H x W RGB in [0, 1] and a directory, and returns mean scores.
"""

from __future__ import annotations

import json
import math
from collections.abc import Callable
from pathlib import Path
from statistics import fmean

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from drn_adapter.data.discovery import find_media_files
from drn_adapter.data.pairing import match_ground_truth
from drn_adapter.evaluation.metrics import Scores, average_scores, compute_reference_scores
from drn_adapter.media.image import tensor_to_pil
from drn_adapter.media.image_reading import decode_pil_image, read_image
from drn_adapter.ops.color import to_gray
from drn_adapter.ops.dtypes import convert_from_float, convert_to_float

Dehaze = Callable[[Tensor], Tensor]
MAX_UNLABELED_PIXELS = 250_000
DETECTOR_NAME = "facebook/detr-resnet-50"
COCO_NAMES = {"motorbike": "motorcycle"}


def read_batch(path: Path) -> Tensor:
    """Decode `path` as 1 x 3 x H x W RGB in [0, 1]."""
    return read_image(path).to_batch()


def score_paired(dehaze: Dehaze, directory: Path) -> Scores:
    """Return PSNR and SSIM on the pairs in `directory/hazy` and `directory/clear`."""
    pairs = match_ground_truth([directory / "hazy"], directory / "clear")
    return average_scores(
        [compute_reference_scores(dehaze(read_batch(hazy)), read_batch(clear)) for hazy, clear in pairs.items()]
    )


def score_haze_free(dehaze: Dehaze, directory: Path) -> Scores:
    """Return PSNR and SSIM between haze-free images and their outputs."""
    return average_scores(
        [compute_reference_scores(dehaze(clear), clear) for clear in map(read_batch, find_media_files(directory))]
    )


def score_gray_copies(dehaze: Dehaze, directory: Path) -> Scores:
    """Return the mean chroma, in 8-bit levels, that `dehaze` adds to grayscale copies of the images."""
    results = (dehaze(to_gray(read_batch(path)).repeat(1, 3, 1, 1)) for path in find_media_files(directory))
    return {"tint": fmean(255 * (result.amax(1) - result.amin(1)).mean().item() for result in results)}


def score_unlabeled(dehaze: Dehaze, directory: Path, metric_files: Path | None, boxes: Path | None) -> Scores:
    """Return FADE, BRISQUE and NIQE of the 8-bit outputs and, if `boxes` is given, a detector's mAP.

    Images are first reduced bicubically to at most `MAX_UNLABELED_PIXELS`.
    """
    import pyfade
    import pyiqa

    results = {}
    sizes = {}
    for path in find_media_files(directory):
        image = tensor_to_pil(read_batch(path)[0])
        sizes[path.name] = image.height, image.width
        scale = min(1.0, math.sqrt(MAX_UNLABELED_PIXELS / (image.height * image.width)))
        image = image.resize((round(scale * image.width), round(scale * image.height)), Image.Resampling.BICUBIC)
        hazy = decode_pil_image(image).to_batch()
        results[path.name] = convert_to_float(convert_from_float(dehaze(hazy), torch.uint8))
    scores = {"fade": fmean(float(pyfade.fade(np.array(tensor_to_pil(result[0])))) for result in results.values())}
    for name in ("brisque", "niqe"):
        metric_options = {"pretrained_model_path": str(next(metric_files.glob(f"{name}*")))} if metric_files else {}
        metric = pyiqa.create_metric(name, device="cpu", **metric_options)
        scores[name] = fmean(metric(result).item() for result in results.values())
    return scores | (_score_detection(results, sizes, boxes) if boxes else {})


def _score_detection(images: dict[str, Tensor], original_sizes: dict[str, tuple[int, int]], boxes: Path) -> Scores:
    from torchmetrics.detection import MeanAveragePrecision
    from transformers import AutoImageProcessor, AutoModelForObjectDetection

    annotations = json.loads(boxes.read_text())
    processor = AutoImageProcessor.from_pretrained(DETECTOR_NAME)
    detector = AutoModelForObjectDetection.from_pretrained(DETECTOR_NAME)
    classes = torch.tensor([detector.config.label2id[COCO_NAMES.get(name, name)] for name in annotations["classes"]])
    mean_average_precision = MeanAveragePrecision()
    for name, image in images.items():
        output = detector(**processor(images=tensor_to_pil(image[0]), return_tensors="pt"))
        (detections,) = processor.post_process_object_detection(
            output, threshold=0, target_sizes=[original_sizes[name]]
        )
        class_mask = torch.isin(detections["labels"], classes)
        labeled_boxes = torch.tensor(annotations["boxes"][name]).reshape(-1, 5)
        mean_average_precision.update(
            [{key: value[class_mask] for key, value in detections.items()}],
            [{"boxes": labeled_boxes[:, :4].float(), "labels": classes[labeled_boxes[:, 4].long()]}],
        )
    means = mean_average_precision.compute()
    return {"map": 100 * means["map"].item(), "map50": 100 * means["map_50"].item()}
