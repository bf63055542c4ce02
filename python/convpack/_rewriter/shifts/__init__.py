"""Recognises a shift by what a subgraph does, not by how it is spelled.

`subgraph` finds nodes that only move the elements of one tensor. `probe` runs them on a tensor
that holds its own indices, which gives the map from output to input. `deduce` reads a shift off
that map, and `sampling` picks the further sizes at which the two must agree. `finder`
applies them to a model.
"""
