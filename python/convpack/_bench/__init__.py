"""Measurements on the GPU, for `convpack bench`."""
