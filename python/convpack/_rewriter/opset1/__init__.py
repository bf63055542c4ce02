"""Reads the 30 operators of the first release, which docs/operators.md describes. It is frozen.

Each node becomes the standard nodes that it stands for, from which the rewriter makes regions.
"""

from convpack._rewriter.opset1.replace import to_standard_nodes

__all__ = ["to_standard_nodes"]
