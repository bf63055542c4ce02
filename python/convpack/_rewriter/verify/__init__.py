"""Holds a rewritten model against the original, on the CPU."""
