"""What the tests of regions in 8 and in 16 bits share."""

# The image, the channels, and the window's size, strides, dilations and pads.
WINDOWS = [
    ((19, 21), 32, (3, 3), (1, 1), (1, 1), (1, 1, 1, 1)),
    ((1, 2), 144, (3, 3), (1, 1), (1, 1), (1, 1, 1, 1)),
    ((9, 7), 48, (5, 5), (1, 1), (1, 1), (2, 2, 2, 2)),
    ((13, 5), 16, (4, 2), (1, 1), (2, 3), (3, 0, 1, 4)),
    ((61, 90), 16, (1, 3), (1, 1), (1, 1), (1, 1, 0, 1)),
    ((12, 11), 64, (3, 3), (2, 2), (1, 1), (1, 1, 1, 1)),
]


def channels_last_input(region, channels, image, grid, images=3):
    return region.transpose(region.input(images, *image, channels, dtype=grid), 0, 3, 1, 2)
