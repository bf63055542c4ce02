"""Rules that find standard nodes which one convpack operator can replace. They change nothing."""

from convpack._rules.batch_norm import match_batch_norm
from convpack._rules.conv import match_conv
from convpack._rules.match import Rule
from convpack._rules.pools import match_global_pool, match_reduction, match_window_pool

# Convolutions go first: they absorb most norms, and the rest is only worth it beside them.
ROUNDS: tuple[dict[str, Rule], ...] = (
    {"Conv": match_conv},
    {
        "BatchNormalization": match_batch_norm,
        "MaxPool": match_window_pool,
        "AveragePool": match_window_pool,
        "GlobalMaxPool": match_global_pool,
        "GlobalAveragePool": match_global_pool,
        "ReduceMean": match_reduction,
        "ReduceMax": match_reduction,
    },
)
