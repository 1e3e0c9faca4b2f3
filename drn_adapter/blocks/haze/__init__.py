"""The pretrained output block. What these modules compute is part of the file format, so they import only torch."""
