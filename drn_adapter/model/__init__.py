"""The user's model: I/O specification, frozen copy, probing, layer selection, fingerprint and precision."""
