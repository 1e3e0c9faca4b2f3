"""Pretraining of the output block's shipped weights. docs/pretraining.md has the commands."""
