"""The oracle sums in fp64 for speed. That must lose nothing against NumPy's integers."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

from support.quantized_cases import exact_sums, quantized_conv


@pytest.mark.parametrize(
    ("inputs", "weights"),
    [
        ((-255, 255), (-128, 127)),
        ((-65535, 65535), (-32768, 32767)),
        ((65535, 65535), (-32768, -32768)),
    ],
)
def test_its_sums_equal_numpys(inputs, weights):
    generator = np.random.default_rng(0)
    x = generator.integers(*inputs, (2, 2**14, 3, 4), endpoint=True)
    filters = generator.integers(*weights, (3, 2**14, 2, 2), endpoint=True)
    operator = quantized_conv(x.shape, 3, 2, pads=1).operator
    windows = sliding_window_view(np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)]), (2, 2), (2, 3))
    want = np.einsum("nchwrs,kcrs->nkhw", windows, filters)
    np.testing.assert_array_equal(exact_sums(operator, x, filters), want, strict=True)
