"""What the benchmark runs: each network's title, the shape of one input, and its two batches."""

from typing import NamedTuple


class Setting(NamedTuple):
    title: str
    shape: tuple[int, ...] = (3, 224, 224)
    batches: tuple[int, ...] = (1, 64)


CLASSIFIERS = {
    "resnet50": Setting("ResNet-50"),
    "mobilenet_v2": Setting("MobileNetV2"),
    "mobilenet_v3_large": Setting("MobileNetV3-Large"),
    "efficientnet_b0": Setting("EfficientNet-B0"),
    "densenet121": Setting("DenseNet-121"),
    "tsm_resnet50": Setting("TSM ResNet-50", batches=(8, 64)),
    "shiftnet": Setting("ShiftNet"),
}

# The kinds of model that people deploy.
FIELD = {
    "yolov8s": Setting("YOLOv8s", (3, 640, 640), (1, 16)),
    "small_unet": Setting("U-Net", (3, 512, 512), (1, 8)),
    "deeplabv3": Setting("DeepLabV3", (3, 512, 512), (1, 8)),
    "segformer_b0": Setting("SegFormer-B0", (3, 512, 512), (1, 16)),
    "esrgan": Setting("Real-ESRGAN, 6 blocks", (3, 128, 128), (1, 8)),
    "compact_upscaler": Setting("Real-ESRGAN, compact", (3, 360, 640), (1, 4)),
    "vae_decoder": Setting("VAE decoder", (4, 64, 64), (1, 2)),
    "cyclegan": Setting("CycleGAN", (3, 256, 256), (1, 16)),
    "arcface": Setting("ArcFace R50", (3, 112, 112)),
    "convnext_tiny": Setting("ConvNeXt-T"),
    "vit_base": Setting("ViT-B/16"),
    "swin_tiny": Setting("Swin-T"),
    "efficientnet_v2_s": Setting("EfficientNetV2-S", (3, 384, 384), (1, 32)),
    "r2plus1d_18": Setting("R(2+1)D-18", (3, 16, 112, 112), (1, 8)),
}

# Replace one once a kernel, a fusion or a cost has been chosen with it in view.
UNTUNED = {
    "cspdarknet53": Setting("CSPDarknet-53", (3, 256, 256), (16,)),
    "ghostnet_100": Setting("GhostNet", batches=(16,)),
    "hrnet_w18_small": Setting("HRNet-W18, small", batches=(16,)),
    "pit_s_224": Setting("PiT-S", batches=(16,)),
    "edgenext_small": Setting("EdgeNeXt-S", (3, 256, 256), (16,)),
    "tiny_vit_5m_224": Setting("TinyViT-5M", batches=(16,)),
    "ese_vovnet19b_dw": Setting("VoVNet-19, depthwise", batches=(16,)),
    "dla34": Setting("DLA-34", batches=(16,)),
    "crossvit_small_240": Setting("CrossViT-S", (3, 240, 240), (16,)),
    "efficientformer_l1": Setting("EfficientFormer-L1", batches=(16,)),
}


def setting_of(name: str) -> Setting:
    return (CLASSIFIERS | FIELD | UNTUNED).get(name, Setting(name))
