"""The entry point for `python -m drn_adapter` and `torchrun -m drn_adapter`."""

from drn_adapter.cli.app import main

main()
