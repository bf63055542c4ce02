"""Whatever the planner makes of a region, it computes what the function does."""

import pytest

from support.random_regions import random_region
from support.regions import TOLERANCES

SEEDS_PER_TEST = 25


@pytest.mark.parametrize("first", range(0, 200, SEEDS_PER_TEST))
@pytest.mark.parametrize("dtype", TOLERANCES)
def test_a_random_region_matches_its_function(device, dtype, first):
    for seed in range(first, first + SEEDS_PER_TEST):
        # Roundings add up over a dozen steps.
        random_region(seed, dtype).check(device, 3 * TOLERANCES[dtype])


@pytest.mark.parametrize("first", range(1000, 1050, SEEDS_PER_TEST))
@pytest.mark.parametrize("dtype", TOLERANCES)
def test_a_random_region_of_whole_blocks_matches_its_function(device, dtype, first):
    for seed in range(first, first + SEEDS_PER_TEST):
        random_region(seed, dtype, has_blocks=True).check(device, 3 * TOLERANCES[dtype])
