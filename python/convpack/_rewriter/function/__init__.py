"""Writes steps in standard operators: what runs without the library, and the kernels' oracle."""
