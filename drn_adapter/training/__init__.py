"""The trainer, its optimization loop, checkpoints and distributed training."""
