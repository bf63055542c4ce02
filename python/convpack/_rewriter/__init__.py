"""Turns a model's nodes into regions. `convpack._rewrite` lists the passes in order.

canonical/      one form for the many ways to write a model
shifts/         finds shifts by what they do
layers/         translates a few nodes at a time into steps
partition.py    joins those layers into regions
narrowing.py    leaves out the rows that nothing reads
precision/      lowers the types
format/         steps, their text, and the node that holds them
function/       the same steps in standard operators
verify/         holds the result against the original
"""
