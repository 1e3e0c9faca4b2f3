"""Image and video codecs: decoding, reading and writing."""
