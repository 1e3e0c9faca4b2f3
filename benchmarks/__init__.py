"""Quality and speed benchmarks. docs/benchmarks.md has the commands and the figures."""
