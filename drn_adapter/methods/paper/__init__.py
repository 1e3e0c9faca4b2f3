"""The method of Yu et al."""
