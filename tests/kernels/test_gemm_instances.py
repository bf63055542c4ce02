"""Every instance that the generator emits, whole and split along its depth."""

import pytest

from support.cases import FULL_EPILOGUE, conv, conv_transpose, shift_conv
from support.instances import (
    generator,
    is_run_by_nodes,
    is_run_by_regions_alone,
    skip_unless_usable,
)
from support.merged_cases import concat_conv, gated_conv, norm_conv
from support.quantized_cases import (
    EPILOGUE,
    INTEGER_TYPES,
    check_integers,
    integer_shift_conv,
    quantized_conv,
)

# tests/ops has the weight gradient's instances, and those that only convpack.ops can reach.
# tests/regions has those that only regions can.
INSTANCES = [
    each
    for each in generator.instances()
    if is_run_by_nodes(each) and not is_run_by_regions_alone(each)
]


def directions_in_runs(run):
    return lambda c: (c // run % 3 - 1, c // run % 5 - 2, c // run % 2)


def warp_cases(loader, split):
    """Part tiles on every side, with depths that end inside a slice and on its edge."""
    if loader in ("shift", "anyshift"):
        directions = directions_in_runs(24 if loader == "shift" else 37)
        return [
            shift_conv((4, 584, 9, 7), 136, directions, frames=2, **FULL_EPILOGUE),
            shift_conv((3, 512, 5, 7), 19, directions, frames=3, border="keep", strides=(2, 1)),
        ]
    if loader in ("volume", "anyvolume"):
        layout = "NDHWC" if loader == "volume" else "NCDHW"
        return [
            conv((2, 24, 4, 5, 7), 136, 3, x_layout=layout, **FULL_EPILOGUE),
            conv(
                (1, 64, 5, 6, 3),
                38,
                (2, 4, 2),
                stride=(2, 1, 1),
                group=2,
                x_layout=layout,
                y_layout="NCDHW",
            ),
        ]
    if loader == "join":
        return [
            norm_conv((3, 9, 7), (72, 8, 200, *[16] * 19), 136, **FULL_EPILOGUE),
            norm_conv((1, 5, 7), (512,), 19, y_layout="NCHW"),
            concat_conv((3, 9, 7), (8, 280, 232), 40, last_strides=(2, 3)),
        ]
    if loader == "gated":
        return [gated_conv((3, 584, 9, 7), 136, **FULL_EPILOGUE), gated_conv((37, 512, 1, 2), 19)]
    if loader == "pointwise":
        return [
            conv((3, 584, 9, 11), 136, **FULL_EPILOGUE),
            conv((1, 512, 13, 7), 19, stride=2, y_layout="NCHW"),
            conv((2, 1040, 5, 3), 48, group=2),
            *(conv((2, channels, 9, 11), 40) for channels in (8, 24, 64, 136) if not split),
        ]
    channels = {"window": 72, "words": 58, "gather": 111}[loader]
    layout = {"x_layout": "NCHW" if loader == "gather" else "NHWC"}
    return [
        conv((3, channels, 9, 11), 136, 3, **layout, **FULL_EPILOGUE),
        conv((1, channels, 13, 7), 19, (4, 4), stride=2, y_layout="NCHW", **layout),
        conv((2, 2 * channels, 5, 3), 48, 3, group=2, dilation=2, **layout),
    ]


def warpgroup_cases(instance, split):
    """The same, and enough tiles that each team of a block takes several."""
    loader, tile = instance.path, instance.shape
    width = tile["filters"]
    filters = 24 if width < 64 else width + 40
    images = 600 * tile["pixels"] // (31 * 33 * -(-filters // width))
    after = {"activation": "silu", "alpha": 1.0, "residual": "after"}
    if loader == "tmashift":
        directions = directions_in_runs(24)
        tsm = shift_conv(
            (4, 456, 5, 7), filters, lambda c: ((1, -1, 0)[min(c // 40, 2)], 0, 0), frames=2
        )
        # Most of its slices have one direction, and so come from the copy engine.
        wide = shift_conv(
            (6, 584, 9, 7), filters, directions_in_runs(104), frames=3, strides=(1, 2), **after
        )
        # All of their slices do.
        whole = shift_conv(
            (6, 768, 9, 7), filters, directions_in_runs(64), frames=3, strides=(2, 1), **after
        )
        many_whole = shift_conv((images, 128, 31, 33), filters, directions_in_runs(64))
        many = shift_conv((images, 72, 31, 33), filters, directions, **after)
        # More tiles of one slice than all blocks have stages, so that the loaders fence.
        thin = shift_conv(
            (tile["pixels"] * 5 // 4 * tile["resident_blocks"], 16, 31, 33),
            8,
            directions_in_runs(8),
            frames=2,
        )
        return [
            shift_conv((4, 456, 9, 7), filters, directions, frames=2, **FULL_EPILOGUE),
            shift_conv((3, 512, 5, 7), 8, directions, frames=3, border="keep", strides=(2, 1)),
            tsm,
            wide,
            whole,
            *([] if split else [many, many_whole, thin]),
        ]
    if loader == "tmaadjusted":  # tests/regions has the layer norms.
        many = [
            norm_conv((images, 31, 33), (72,), filters, **after),
            gated_conv((images * 31, 72, 1, 33), filters),
        ]
        return [
            norm_conv((3, 9, 7), (456,), filters, **FULL_EPILOGUE),
            norm_conv((1, 1, 1), (232,), 8),
            gated_conv((7, 488, 5, 3), filters, **FULL_EPILOGUE),
            gated_conv((37, 256, 7, 7), 16),
            *([] if split else many),
        ]
    joined = concat_conv((3, 9, 7), (128, 72), filters, last_strides=(2, 3))
    cases = [
        conv((3, 456, 9, 11), filters, **FULL_EPILOGUE),
        conv((3, 72, 9, 11), filters, 3, **after),
        conv((2, 24, 13, 7), 8, (4, 2), stride=(2, 3), dilation=(1, 2), pads=(0, 1, 3, 0)),
        conv((1, 256, 1, 1), 16),
        # So deep that the largest tiles give up patches for another stage.
        conv((3, 232, 9, 11), filters, 3, **after),
        conv((3, 232, 9, 11), filters, 3),
        conv((2, 24, 5, 6, 7), filters, (3, 2, 4), stride=(2, 1, 2), dilation=(1, 2, 1), **after),
        conv_transpose((3, 256, 5, 7), filters, 2, stride=2),
        *([] if instance.type == "tf32" else [joined]),
        *([conv((2, 128, 5, 3), 2 * width, (2, 4), group=2)] if width >= 64 else []),
    ]
    many = [
        conv((images, 72, 31, 33), filters, **after),
        conv((images // 2, 8, 31, 33), filters, 3),
    ]
    if tile["resident_blocks"] > 1:  # 100 long blocks, which get a multiprocessor each.
        many.append(conv((100, 136, 8, tile["pixels"] // 8), 24, 3, **after))
    return cases + ([] if split else many)


def halo_cases(tile):
    """Filters that stay in shared memory and others that go round, with each count of steps."""
    filters = 24 if tile["filters"] < 64 else tile["filters"] + 40
    images = 600 * tile["rows"] * tile["columns"] // (32 * 48 * -(-filters // tile["filters"]))
    after = {"activation": "silu", "alpha": 1.0, "residual": "after"}
    return [
        conv((2, 64, 19, 21), filters, 3, **FULL_EPILOGUE),
        conv((3, 24, 13, 7), 8, (4, 2), dilation=(1, 2), pads=(0, 1, 3, 0)),
        conv((1, 104, 5, 40), 16, (1, 7)),
        conv((1, 16, 1, 1), 16, 3),
        conv((images, 8, 31, 33), filters, 3, **after),
        conv((images, 328, 31, 33), filters, (3, 2), **after),
    ]


def byte_cases(instance, split):
    """Of every family. In these operators, only warps can pad with a zero point."""
    loader, width = instance.path, instance.shape["filters"]
    if "int16" in instance.type or loader == "unpack":
        bits, channels = (4, 144) if loader == "unpack" else (16, 111 if loader == "gather" else 72)
        if loader == "window":  # It gets only what is too deep for "shorts".
            return [quantized_conv((2, 1832, 5, 7), 37, 3, weight_bits=16, **EPILOGUE)]
        return [
            *(
                quantized_conv((3, depth, 9, 11), 72, weight_bits=16, x_zero_point=99, **EPILOGUE)
                for depth in ((8, 24, 40, 128, 16384) if loader == "shorts" else ())
            ),
            quantized_conv(
                (3, channels, 9, 11), 137, 3, weight_bits=bits, x_zero_point=99, **EPILOGUE
            ),
            quantized_conv(
                (2, 2 * channels, 5, 3), 48, 3, group=2, weight_bits=bits, y_layout="NCHW"
            ),
        ]
    if loader in ("shift", "anyshift"):
        directions = directions_in_runs(48 if loader == "shift" else 37)
        return [
            integer_shift_conv(
                (4, 1056, 9, 7), 136, directions, frames=2, x_zero_point=99, **EPILOGUE
            )
        ]
    if loader == "pointwise":
        return [
            quantized_conv((3, 1040, 9, 11), 136, **EPILOGUE),
            quantized_conv((1, 1024, 13, 7), 19, stride=2),
        ]
    if loader == "halo":
        filters = width + 80 if width == 128 else width - 16
        images = 600 * instance.shape["rows"] * instance.shape["columns"] // (32 * 48)
        return [
            quantized_conv((2, 144, 19, 21), filters, 3, **EPILOGUE),
            quantized_conv((2, 48, 13, 7), 16, (4, 2), pads=0, x_zero_point=99),
            quantized_conv((1, 656, 9, 17), filters, 3),
            quantized_conv((images, 16, 31, 33), filters, (3, 2), **EPILOGUE),
        ]
    if loader != "tma":
        channels = {"window": 144, "words": 116, "gather": 111}[loader]
        return [
            quantized_conv((3, channels, 9, 11), 136, 3, x_zero_point=99, **EPILOGUE),
            quantized_conv((2, 2 * channels, 5, 3), 48, 3, group=2, dilation=2, y_layout="NCHW"),
        ]
    filters = 48 if width < 128 else width + 80
    images = 600 * instance.shape["pixels"] // (31 * 33 * -(-filters // width))
    return [
        quantized_conv((3, 912, 9, 11), filters, x_zero_point=99, **EPILOGUE),
        quantized_conv((3, 144, 9, 11), 16, 3, stride=2),
        *([] if split else [quantized_conv((images, 16, 31, 33), filters, **EPILOGUE)]),
    ]


def run(check_kernel, instance, splits):
    skip_unless_usable(instance, splits)
    name = instance.kernel + f"_split{splits}" * (splits > 1)
    if instance.type in INTEGER_TYPES:
        check_kernel(name, byte_cases(instance, splits > 1), instance.type, check_integers)
    elif instance.family == "warp":
        check_kernel(name, warp_cases(instance.path, splits > 1), instance.type)
    elif instance.path == "halo":
        check_kernel(name, halo_cases(instance.shape), instance.type)
    else:
        check_kernel(name, warpgroup_cases(instance, splits > 1), instance.type)


def name_of(value):
    return f"{value.type}-{value.kernel}" if isinstance(value, generator.Instance) else None


def split_counts(instance):
    """A warpgroup's block needs room to receive the others' sums."""
    shape = instance.shape
    if instance.family == "warp":
        return () if "int16" in instance.type or instance.path == "unpack" else (2, 4, 8)
    if instance.path == "halo" or shape["pixels"] < 64:
        return ()
    area = shape["pixels"] * shape["filters"] * shape["resident_blocks"]
    area *= 2 if instance.type == "tf32" else 1  # Its results take more of that room.
    return () if shape["teams"] == 2 or area > 128 * 128 else (2,) if area == 128 * 128 else (2, 4)


@pytest.mark.gpu
@pytest.mark.parametrize("instance", INSTANCES, ids=name_of)
def test_whole(check_kernel, instance):
    run(check_kernel, instance, 1)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("instance", "splits"),
    [
        (instance, counts[i % len(counts)])
        for i, instance in enumerate(INSTANCES)
        if (counts := split_counts(instance))
    ],
    ids=name_of,
)
def test_split(check_kernel, instance, splits):
    run(check_kernel, instance, splits)
