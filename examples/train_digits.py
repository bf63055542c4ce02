"""Train a small shift network on scikit-learn's digits, export it, rewrite it, and run it.

    python examples/train_digits.py [--epochs 30] [FOLDER]

Needs convpack[torch] and scikit-learn. Without a GPU it trains on convpack's plain CPU kernels,
which takes minutes. The digits are UCI's, by E. Alpaydin and C. Kaynak.
"""

import argparse
from pathlib import Path

import onnx
import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import Tensor, nn

import convpack
from convpack.torch import ConvNormAct2d, ShiftConv2d

BATCH = 64


def network() -> nn.Module:
    layers = [ConvNormAct2d(1, 32, 3, padding=1)]
    for channels, filters, stride in [(32, 32, 1), (32, 72, 2), (72, 72, 1)]:
        layers += [
            ShiftConv2d(channels, filters, stride=stride, bias=False),
            nn.BatchNorm2d(filters),
            nn.ReLU(),
        ]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(72, 10))


def train(model: nn.Module, images: Tensor, labels: Tensor, epochs: int) -> None:
    optimizer = torch.optim.AdamW(model.parameters())
    steps = len(images) // BATCH
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.02, epochs * steps)
    for _ in range(epochs):
        for batch in torch.randperm(len(images))[: steps * BATCH].view(steps, BATCH):
            with torch.autocast("cuda", torch.bfloat16, enabled=images.is_cuda):
                loss = nn.functional.cross_entropy(model(images[batch]), labels[batch])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()


def main(folder: Path, epochs: int) -> None:
    torch.manual_seed(0)
    device, digits = "cuda" if torch.cuda.is_available() else "cpu", load_digits()
    parts = train_test_split(
        (digits.images[:, None] / 8 - 1).astype("f4"), digits.target, random_state=0
    )
    images, held_out, labels, truth = (torch.from_numpy(part).to(device) for part in parts)
    model = network().to(device)
    train(model, images, labels, epochs)
    with torch.no_grad():
        predictions = model.eval()(held_out).argmax(1)
    print(f"accuracy on {len(truth)} held-out images: {(predictions == truth).float().mean():.1%}")

    folder.mkdir(parents=True, exist_ok=True)
    exported, rewritten = folder / "digits.onnx", folder / "digits.convpack.onnx"
    torch.onnx.export(
        model.cpu(),
        (held_out.cpu(),),
        exported,
        input_names=["x"],
        dynamic_shapes=({0: "batch"},),
        verbose=False,
    )
    result, report = convpack.rewrite(exported)
    onnx.save(result, rewritten)
    print("operators:", *(node.operator for node in report.fused))

    (scores,) = convpack.session(rewritten).run(None, {"x": held_out.cpu().numpy()})
    same = (scores.argmax(1) == predictions.cpu().numpy()).sum()
    print(f"ONNX Runtime gives the same prediction for {same} of {len(truth)}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("folder", nargs="?", type=Path, default=Path("build/digits"))
    parser.add_argument("--epochs", type=int, default=30)
    main(**vars(parser.parse_args()))
