"""`AdaptedModel`: a frozen copy of the base model and the blocks attached to it."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import math
from collections.abc import Callable, Iterable
from numbers import Real
from pathlib import Path
from types import FunctionType
from typing import TYPE_CHECKING, Any, NoReturn, Self, cast

import torch
from torch import nn

from drn_adapter.adapter.fingerprinting import compute_fingerprint, compute_output_signature
from drn_adapter.adapter.header import FORMAT_VERSION, Description, Header, TrainingRecord
from drn_adapter.adapter.hooks import attach_hooks
from drn_adapter.adapter.serialization import check_replaceable, compute_tensor_checksum, write_adapter
from drn_adapter.block_config import BlockConfig
from drn_adapter.blocks import Block
from drn_adapter.errors import ConfigurationError, DataError, ModelError
from drn_adapter.fileio import StrPath
from drn_adapter.model.containers import get_item, get_tensors, replace_item
from drn_adapter.model.features import OUTPUT_LAYER, ensure_requires_grad
from drn_adapter.model.frozen import create_frozen_copy, list_training_layers
from drn_adapter.model.io import ModelIO, RGBModelWrapper, call_model, get_device_and_dtype
from drn_adapter.model.state import add_state_lock
from drn_adapter.version import __version__

if TYPE_CHECKING:
    from drn_adapter.evaluation.verdict import Evaluation
    from drn_adapter.inference.video_stream import FrameStream


class AdaptedModel(nn.Module):
    """A drop-in replacement for the base model, with the same arguments and return structure.

    Create one with `adapt`, `load_adapter` or `inject`.

    Args:
        base: A frozen copy of the model, from `create_frozen_base`. It receives the hooks, and `train` does not
            change its mode.
        block_configs: The injection point of each block.
        blocks: The trainable blocks, in the order of `block_configs`. Their strength is reset to 1.
        io: The model's I/O specification, as completed by probing.
    """

    declared_class: type[AdaptedModel]  # The importable class that the generated subclass derives from.
    image_argument: str  # The name of the first parameter of the base model's `forward`.

    def __init__(
        self, base: nn.Module, block_configs: list[BlockConfig], blocks: Iterable[nn.Module], io: ModelIO
    ) -> None:
        super().__init__()
        self.__class__ = _create_subclass(vars(type(self)).get("declared_class", type(self)), type(base).forward)
        if io.keeps_state:
            add_state_lock(base)
        self.base = base
        self.blocks = nn.ModuleList(blocks).to(*get_device_and_dtype(base))
        self.block_configs = block_configs
        self.io = io
        self.strength = 1.0
        self.path: Path | None = None
        self.record: TrainingRecord | None = None
        self.evaluation: Evaluation | None = None  # Set by `adapt`. It is never saved.
        self.description = Description(model=type(base).__name__)
        self.hook_handles = attach_hooks(base, block_configs, self.blocks)

    @property
    def strength(self) -> float:
        """The factor on each block's residual, finite and at least 0. 0 is the base model. It is never saved."""
        return cast(Block, self.blocks[0]).strength

    @strength.setter
    def strength(self, strength: float) -> None:
        if not (isinstance(strength, Real) and 0 <= strength < math.inf):
            raise ConfigurationError(
                f"strength must be a finite number of at least 0, got {strength!r}.", parameters=["strength"]
            )
        for block in self.blocks:
            cast(Block, block).strength = float(strength)

    @property
    def layers(self) -> list[str]:
        """The names of the layers that have a block."""
        return list(dict.fromkeys(config.layer for config in self.block_configs))

    @property
    def output_block(self) -> Block | None:
        """The block applied to the output of `base`, or None."""
        pairs = zip(self.block_configs, self.blocks, strict=True)
        return next((cast(Block, block) for config, block in pairs if config.layer == OUTPUT_LAYER), None)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if not args and self.image_argument in kwargs:
            args = (kwargs.pop(self.image_argument),)
        if args and any(config.checkpointed for config in self.block_configs) and has_trainable_parameters(self.blocks):
            args = (ensure_requires_grad(args[0]), *args[1:])
        block = self.output_block
        if block is None:
            return call_model(self.base, self.io, *args, **kwargs)
        batches = [tensor for tensor in get_tensors(args[:1] or kwargs).values() if tensor.ndim == 4]
        if len(batches) != 1:
            raise DataError(
                f"Expected one N x 3 x H x W tensor in the first argument, got {len(batches)}. "
                "A single image needs a batch axis."
            )
        hazy = self.io.from_input(batches[0])
        output = call_model(self.base, self.io, *args, **kwargs)
        rgb = self.io.from_output(output)
        residual = block(rgb, self.io.from_input(batches[0]) if block.reads_input_after_model else hazy) - rgb
        # Adding the residual avoids a round trip through [0, 1], so an untrained block is exact in any output range.
        low, high = self.io.output_bounds
        image = get_item(output, self.io.output_key)
        image = torch.add(image, self.io.reorder_channels(residual), alpha=high - low).to(image.dtype)
        return replace_item(output, self.io.output_key, image)

    def dehaze(self, image: Any, max_pixels: int | None = None) -> Any:
        """Dehaze an image of any size.

        Args:
            image: A path, a PIL image, an array (H x W, H x W x 3 or H x W x 4) or an RGB tensor (3 x H x W or
                N x 3 x H x W). Arrays and tensors are uint8, uint16, or float in [0, 1].
            max_pixels: The maximum area that the model runs on. A larger image is downsampled, and the model's
                residual is upsampled to full resolution. By default, images of up to 2.1 megapixels run at full
                resolution, and larger ones at 0.26 megapixels, or less if the model is not trusted.

        Returns:
            The dehazed image, with the type and size of `image`. A path gives a PIL image.
        """
        from drn_adapter.inference.dehaze import dehaze_image  # Deferred: it imports the codecs.

        return dehaze_image(RGBModelWrapper(self, self.io), image, max_pixels)

    def stream(self, max_pixels: int | None = None, realtime: bool = False) -> FrameStream:
        """Create a temporally stable dehazer for the frames of one video or camera.

        The base model runs on keyframes only, and the output block on every frame. The stream is causal, and resets at
        a scene cut or a change of frame size. It holds the state of its video, so several streams can share this model.

        Args:
            max_pixels: The maximum area that the base model runs on. With None, that is 1 megapixel, and on a CPU
                the stream also runs a costly model smaller and less often.
            realtime: Run the base model in the background, so that no call after the first frame waits for it.

        Returns:
            A callable for consecutive frames, with the input and output types of `dehaze`.
        """
        from drn_adapter.inference.video_stream import FrameStream

        return FrameStream(self, max_pixels, realtime=realtime)

    def save(self, path: StrPath) -> Path:
        """Write the blocks atomically. The file holds neither the base model's weights nor `strength`.

        Args:
            path: The output file. An existing adapter for the same base model and weights is replaced.

        Returns:
            `path`, with `~` expanded.

        Raises:
            WriteError: `path` is not writable or holds any other file, or a weight is not finite.
        """
        path = Path(path).expanduser()
        header = self.build_header()
        check_replaceable(path, header)
        write_adapter(path, header, self.blocks.state_dict())
        self.path = path
        return path

    def build_header(self) -> Header:
        """Build the header of the adapter file. This runs the base model once, for its fingerprint."""
        base = self.unadapted()
        return Header(
            format_version=FORMAT_VERSION,
            sites=self.block_configs,
            io=self.io,
            base=compute_fingerprint(base, compute_output_signature(base, self.io)),
            training=self.record,
            description=dataclasses.replace(self.description, library=__version__),
            checksum=compute_tensor_checksum(self.blocks.state_dict()),
            training_layers=list_training_layers(base),
        )

    def unadapted(self) -> nn.Module:
        """Return a frozen copy of the base model that has no blocks and shares its weight storage."""
        return create_frozen_copy(self.base, excluded_hooks=self.hook_handles)

    def train(self, mode: bool = True) -> Self:
        self.training = mode
        for child in self.children():
            if child is not self.base:
                child.train(mode)
        return self

    def _replicate_for_data_parallel(self) -> NoReturn:
        """Override this private method of torch, since the replicas' hooks would use the first GPU's blocks."""
        raise ModelError("DataParallel does not copy hooks to other GPUs. Use DistributedDataParallel.")

    def __reduce__(self) -> tuple[Any, ...]:
        return _create_uninitialized, (self.declared_class, type(self.base)), cast(object, self).__getstate__()

    def __repr__(self) -> str:
        adapter_count = sum(weight.numel() for weight in self.blocks.parameters())
        base_count = sum(weight.numel() for weight in self.base.parameters())
        return (
            f"{type(self).__name__}({type(self.base).__name__}, layers={self.layers}, {adapter_count:,} adapter "
            f"parameters: {adapter_count / max(base_count, 1):.2%} of the model's {base_count:,})"
        )


@functools.cache
def _create_subclass(parent: type[AdaptedModel], model_forward: Callable[..., Any]) -> type[AdaptedModel]:
    """Subclass `parent` with the signature of `model_forward`, which torch.export matches `dynamic_shapes` against."""

    def forward(self: AdaptedModel, *args: Any, **kwargs: Any) -> Any:
        return AdaptedModel.forward(self, *args, **kwargs)

    signature = _get_signature(model_forward)
    vars(forward)["__signature__"] = signature
    members = {
        "forward": forward if parent.forward is AdaptedModel.forward else parent.forward,
        "image_argument": [*signature.parameters, "", ""][1],
        "declared_class": parent,
        "__module__": parent.__module__,
    }
    return type(parent.__name__, (parent,), members)


def _get_signature(function: Callable[..., Any]) -> inspect.Signature:
    """Return the signature of `function`, without annotations if they cannot be evaluated."""
    try:
        return inspect.signature(function)
    except Exception:  # Since Python 3.14 this evaluates the annotations, which may raise any type.
        inner = inspect.unwrap(function)
        unannotated = FunctionType(inner.__code__, {}, None, inner.__defaults__, inner.__closure__)
        unannotated.__kwdefaults__ = inner.__kwdefaults__
        return inspect.signature(unannotated)


def _create_uninitialized(parent: type, model_class: type[nn.Module]) -> AdaptedModel:
    """Allocate an instance for pickle and deepcopy, which cannot import the generated subclass by name."""
    return object.__new__(_create_subclass(parent, model_class.forward))


def has_trainable_parameters(model: nn.Module) -> bool:
    """Return whether any parameter of `model` requires gradients."""
    return any(weight.requires_grad for weight in model.parameters())


def create_frozen_base(model: nn.Module) -> nn.Module:
    """Return `create_frozen_copy(model)`, or raise `ModelError` if `model` already contains an adapter."""
    base = create_frozen_copy(model)
    if any(isinstance(module, AdaptedModel) for module in base.modules()):
        raise ModelError("model already has an adapter. Pass the original model, or adapted.unadapted().")
    return base
