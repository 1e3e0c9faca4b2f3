"""Evaluation of an adapter: metrics, the verdict and the HTML report."""
