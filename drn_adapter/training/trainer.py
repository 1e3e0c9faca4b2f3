"""The trainer, which runs any `Method` and saves the result."""

import copy
import logging
import math
import random
import sys
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import asdict, replace
from types import EllipsisType
from typing import Any, cast

import torch
from torch import Tensor, nn

from drn_adapter.adapter.adapted_model import AdaptedModel, has_trainable_parameters
from drn_adapter.adapter.header import TrainingRecord
from drn_adapter.adapter.injection import inject
from drn_adapter.blocks.base import disable_autocast
from drn_adapter.data.sampling import SampleStream
from drn_adapter.data.sources import ImageSource
from drn_adapter.errors import ConfigurationError
from drn_adapter.evaluation.verdict import evaluate_samples, format_final_verdict
from drn_adapter.fileio import StrPath
from drn_adapter.methods import Method, Networks, Run
from drn_adapter.model.containers import Key
from drn_adapter.model.features import OUTPUT_LAYER
from drn_adapter.model.io import ModelIO, RGBModelWrapper, get_device_and_dtype
from drn_adapter.model.precision import Precision, select_precision
from drn_adapter.model.state import preserve_module_state
from drn_adapter.ops.resizing import resize
from drn_adapter.ops.seeding import seed_rngs
from drn_adapter.recipe import Recipe, RecipeLike, get_recipe
from drn_adapter.training.callback import Callback, TrainingState, run_callback
from drn_adapter.training.checkpoints import CheckpointManager
from drn_adapter.training.distributed import DistributedContext
from drn_adapter.training.optimization import TrainingMonitor, create_training_steps

logger = logging.getLogger("drn_adapter")


class Trainer:
    """One training run on one rank. The arguments are those of `adapt`.

    The constructor creates the blocks, joins the process group and validates `save_to`, before any image is read.
    """

    def __init__(
        self,
        model: nn.Module,
        *,
        layers: Sequence[str] | None,
        io: ModelIO | None,
        recipe: Recipe,
        method: Method,
        steps: int | None,
        seed: int,
        save_to: StrPath | EllipsisType | None,
        progress: bool,
        callback: Callback | None,
    ) -> None:
        self.model = model
        self.recipe = recipe
        self.method = method
        self.resumed_record = _get_resumed_record(model, steps, type(method).__name__)
        self.steps = self.resumed_record.steps if self.resumed_record else steps
        self.seed = seed
        self.adapted = _create_trainable_model(model, layers, io, recipe)
        self.skip_range_check = (io is not None and io.has_explicit_range) or not self.adapted.io.has_unit_input_range
        self.device, _ = get_device_and_dtype(self.adapted)
        self.context = DistributedContext.initialize(self.device)
        self.checkpoints = CheckpointManager(
            save_to if self.context.is_main_process else None,
            self.adapted,
            resumed_path=model.path if self.resumed_record and isinstance(model, AdaptedModel) else None,
        )
        # sys.stderr is None in a process without a console.
        self.progress = progress and self.context.is_main_process and sys.stderr is not None
        self.callback = callback if self.context.is_main_process else None

    def fit(
        self, loader: Any, *, input_key: Key, clear: StrPath | int | None, precision: Precision, compile: bool
    ) -> AdaptedModel:
        """Train, save and evaluate the blocks, and report the verdict and the saved path.

        Args:
            loader: The training images, in any form that `adapt` accepts as `target_loader`.
            input_key: The index or key of the hazy image in a batch.
            clear: The ground-truth directory, or the index or key of the clear image in a batch.
            precision: The training precision, or "auto" to select the fastest.
            compile: Whether to train under `torch.compile`.

        Returns:
            The adapted model, in eval mode.
        """
        adapted = self.adapted
        with _enable_training(adapted), seed_rngs(self.seed, self.device):
            self.method.reset()
            source = ImageSource(
                loader,
                adapted.io,
                self.context,
                self.method.photo_side,
                skip_range_check=self.skip_range_check,
                input_key=input_key,
                clear=clear,
            )
            # The global seed is shared, so that ranks shuffle alike and their shards are disjoint. `rng` differs.
            rng = random.Random(f"{self.seed} {self.context.rank}")
            samples = SampleStream(
                source,
                lambda photo: self.method.prepare(photo.to(self.device)),
                rng,
                hold_out=not self.recipe.epochs,  # An epoch covers every image.
            )
            record = self._create_record(samples, precision)
            networks = Networks(adapted, cast(Precision, record.precision))
            steps = range(record.steps_done, record.steps)
            run = Run(networks, steps, rng, self.progress, self.context.broadcast_object)
            losses = create_training_steps(
                self.method, iter(samples), run, self.recipe, distributed=self.context.world_size > 1, compile=compile
            )
            self._run_steps(losses, TrainingMonitor(record, self.progress), samples)

        adapted.blocks.requires_grad_(has_trainable_parameters(self.model))
        self.checkpoints.save_final(adapted)
        if self.context.is_main_process:
            self._evaluate_model(networks, samples)
        if self.checkpoints.path:
            _report_result(f"Saved the adapter to {adapted.path}")
        adapted.path, adapted.evaluation = self.context.broadcast_object((adapted.path, adapted.evaluation))
        return adapted.eval()

    def _evaluate_model(self, networks: Networks, samples: SampleStream) -> None:
        """Set `adapted.evaluation` from the validation samples, and report its verdict."""
        adapted = self.adapted
        with seed_rngs(self.seed, self.device):  # Reading the validation samples advances the loader.
            validation_samples, is_held_out = samples.get_validation_samples()
            adapted.evaluation = evaluate_samples(
                RGBModelWrapper(networks.unadapted, adapted.io),
                RGBModelWrapper(adapted, adapted.io),
                validation_samples,
            )
        if self.progress:
            _report_result(f"{adapted}\n{format_final_verdict(adapted.evaluation, is_held_out)}")

    def _create_record(self, samples: SampleStream, precision: Precision) -> TrainingRecord:
        """Create the initial record, with the precision and the step count that the main rank selects."""
        batch_size, size = self.method.model_batch_shape
        images = resize(samples.reservoir[0].hazy.float(), size, size).repeat(batch_size, 1, 1, 1)
        model = RGBModelWrapper(self.adapted, self.adapted.io)
        precision = select_precision(precision, model, images, backward=self.adapted.layers != [OUTPUT_LAYER])
        step_count = int(self.steps or _count_scheduled_steps(self.recipe, samples))
        precision, step_count = self.context.broadcast_object((precision, step_count))
        record = TrainingRecord(
            asdict(self.recipe), self.seed, precision, step_count, method=type(self.method).__name__
        )
        if self.resumed_record:
            return replace(record, steps_done=self.resumed_record.steps_done, losses=self.resumed_record.losses)
        return record

    def _run_steps(self, losses: Iterator[Tensor], monitor: TrainingMonitor, samples: SampleStream) -> None:
        """Run the steps until the last or until the callback stops them. Save a checkpoint on any exception."""
        adapted = self.adapted
        try:
            with closing(monitor.track_losses(losses)) as mean_losses:
                for loss in mean_losses:
                    record = adapted.record = replace(monitor.record, photos=samples.total_count)
                    if math.isfinite(loss):
                        self.checkpoints.save_periodically(adapted)
                    state = TrainingState(record.steps_done, record.steps, loss, adapted)
                    should_stop = self.callback is not None and run_callback(self.callback, state, self.seed)
                    # Every rank takes part, since only the main rank may have been given a callback.
                    if self.context.broadcast_object(should_stop):
                        adapted.record = replace(record, steps=record.steps_done)
                        break
        except BaseException:
            if monitor.has_finite_steps:
                adapted.record = replace(monitor.record, photos=samples.total_count)
                self.checkpoints.save_on_interrupt(adapted)
            raise


def resolve_recipe(model: nn.Module, recipe: RecipeLike) -> Recipe:
    """Return `recipe` as a `Recipe`. If it is the default and `model` has an unfinished run, return that run's."""
    recipe = get_recipe(recipe)
    record = _get_unfinished_record(model)
    return Recipe.from_record(record.recipe) if record and recipe == Recipe() else recipe


def _get_resumed_record(model: nn.Module, steps: int | None, method_name: str) -> TrainingRecord | None:
    """Find the unfinished run that a new run on `model` resumes.

    Args:
        model: The model that was passed to `adapt`.
        steps: The requested step count. A value other than the recorded one starts a new run.
        method_name: The class name of the new run's method.

    Returns:
        The record of the unfinished run, or `None` if the run starts at step 0.

    Raises:
        ConfigurationError: The unfinished run used another method.
    """
    record = _get_unfinished_record(model)
    if not record or steps not in (None, record.steps):
        return None
    if record.method not in (None, method_name):
        raise ConfigurationError(
            f"The unfinished run used method {record.method!r}, but this run would use {method_name!r}. Pass the same "
            f"clear or method to resume it, or steps other than {record.steps} to start a new run from its blocks.",
            parameters=["clear", "method", "steps"],
        )
    return record


def _create_trainable_model(
    model: nn.Module, layers: Sequence[str] | None, io: ModelIO | None, recipe: Recipe
) -> AdaptedModel:
    """Inject new blocks into a base model, or copy the blocks of an `AdaptedModel`.

    Returns:
        A new `AdaptedModel` whose blocks require gradients. `model` is not modified.

    Raises:
        ConfigurationError: `model` is an `AdaptedModel`, and `layers` or `io` differs from its own.
    """
    if not isinstance(model, AdaptedModel):
        return inject(model, layers, io=io, recipe=recipe)
    if layers is not None or io is not None:
        block_recipe = Recipe(output_block=model.output_block is not None)
        requested = inject(model.unadapted(), layers or model.layers, io=io or model.io, recipe=block_recipe)
        if (requested.layers, requested.io) != (model.layers, model.io):
            raise ConfigurationError(
                f"The layers and io of an AdaptedModel cannot change: it has {model.layers} and {model.io}, got "
                f"{requested.layers} and {requested.io}. Omit both, or pass the base model.",
                parameters=["layers", "io"],
            )
    with torch.inference_mode(False):
        blocks = copy.deepcopy(model.blocks).requires_grad_()
        adapted = AdaptedModel(model.unadapted(), model.block_configs, blocks, model.io)
    adapted.description = model.description
    return adapted


def _get_unfinished_record(model: nn.Module) -> TrainingRecord | None:
    record = model.record if isinstance(model, AdaptedModel) else None
    return record if record and not record.finished else None


def _count_scheduled_steps(recipe: Recipe, samples: SampleStream) -> int:
    if not recipe.epochs:
        return recipe.steps
    return max(recipe.min_steps, recipe.epochs * math.ceil(samples.count_epoch_samples() / recipe.batch_size))


@contextmanager
def _enable_training(adapted: AdaptedModel) -> Iterator[None]:
    """Override the caller's gradient and autocast modes, and keep the blocks in at least float32."""
    device, dtype = get_device_and_dtype(adapted.base)
    with torch.inference_mode(False), torch.enable_grad(), disable_autocast(device):
        adapted.blocks.to(torch.promote_types(dtype, torch.float32))
        # Features that the model caches in attributes would retain the last step's graph.
        with preserve_module_state(adapted.base):
            yield
        adapted.blocks.to(dtype)


def _report_result(message: str) -> None:
    """Log `message` at level INFO, or print it if logging would discard it."""
    if logger.isEnabledFor(logging.INFO) and logger.hasHandlers():
        logger.info(message)
    else:
        print(message)
