"""The built-in dehazer, and a demonstration of adapting it."""
