import itertools

from support.cases import FULL_EPILOGUE, LAYOUTS, check, norm, training_norm


def test_awkward_sizes_in_every_layout(device, arithmetic):
    shapes = [(2, c, 9, 11) for c in (1, 3, 19, 111, 8, 136)] + [(0, 8, 3, 3), (3, 19, 1, 1)]
    cases = [
        norm(x, x_layout=source, y_layout=target, activation="relu", residual="before")
        for x in shapes
        for source, target in itertools.product(("NCHW", "NHWC"), repeat=2)
    ]
    check(cases, device, arithmetic)


def test_fewer_axes(device, arithmetic):
    cases = [norm((5, 19)), norm((5, 32)), norm((2, 24, 77)), norm((2, 24, 77), x_layout="NCW")]
    check(cases, device, arithmetic)


def test_training(device, arithmetic):
    shapes = [(3, 19, 5, 7), (4, 32, 6, 4)]
    cases = [training_norm(x, **layout, **FULL_EPILOGUE) for x in shapes for layout in LAYOUTS]
    check(
        [
            *cases,
            training_norm((37, 8)),
            training_norm((3, 5, 11)),
            training_norm((2, 8, 3, 3), residual="after", residual_shape=(1, 8, 1, 1)),
        ],
        device,
        arithmetic,
    )
