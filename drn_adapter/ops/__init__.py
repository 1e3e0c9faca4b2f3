"""Tensor operations that depend on no other package: color, filters, resizing, dtypes, seeding, synthetic scenes."""
