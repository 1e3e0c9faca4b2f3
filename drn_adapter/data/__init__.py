"""Training and evaluation data: file discovery, pairing with ground truth, sources and sampling."""
