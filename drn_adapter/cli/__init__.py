"""The `drn-adapter` command: thin commands over the library."""
