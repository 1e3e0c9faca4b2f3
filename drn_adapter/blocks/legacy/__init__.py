"""The block types of released files. What they compute is part of the file format, and must never change.

They import only torch and the `Block` base class, so that no change elsewhere in the package can alter their output.
"""
