"""The adapted model: block injection, hooks, serialization and loading."""
