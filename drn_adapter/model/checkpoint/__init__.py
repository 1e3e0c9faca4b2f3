"""Load the base model's weights from a published checkpoint, without running any code in it."""

from drn_adapter.model.checkpoint.loading import load_checkpoint

__all__ = ["load_checkpoint"]
