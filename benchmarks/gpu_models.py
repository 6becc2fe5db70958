"""ResNet-50 and an encoder of BERT-base's size, with random weights."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import nn


def _conv(before: int, after: int, size: int, stride: int = 1) -> nn.Module:
    conv = nn.Conv2d(before, after, size, stride, size // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(after))


class _Bottleneck(nn.Module):
    def __init__(self, before: int, width: int, stride: int) -> None:
        super().__init__()
        narrow, middle = _conv(before, width, 1), _conv(width, width, 3, stride)
        self.main = nn.Sequential(narrow, nn.ReLU(), middle, nn.ReLU(), _conv(width, 4 * width, 1))
        self.skip = nn.Identity() if before == 4 * width else _conv(before, 4 * width, 1, stride)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return (self.main(x) + self.skip(x)).relu()


def resnet50() -> nn.Module:
    layers, before = [_conv(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)], 64
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for index in range(blocks):
            layers.append(_Bottleneck(before, width, 2 if index == 0 and width > 64 else 1))
            before = 4 * width
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(before, 1000))


class _Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv, self.join = nn.Linear(768, 3 * 768), nn.Linear(768, 768)
        self.feed = nn.Sequential(nn.Linear(768, 3072), nn.GELU(), nn.Linear(3072, 768))
        self.first, self.second = nn.LayerNorm(768), nn.LayerNorm(768)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        q, k, v = self.qkv(x).reshape(-1, 128, 3, 12, 64).permute(2, 0, 3, 1, 4).unbind()
        heads = nn.functional.scaled_dot_product_attention(q, k, v)
        x = self.first(x + self.join(heads.transpose(1, 2).reshape(-1, 128, 768)))
        return self.second(x + self.feed(x))


class Encoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Embedding(30_522, 768), *(_Layer() for _ in range(12)))

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.layers(tokens).mean(1)


class Model(NamedTuple):
    make: Callable[[], nn.Module]
    row: np.ndarray
    """The input for one item."""
    datatype: str
    outputs: int


_CHANCE = np.random.default_rng(0)
MODELS = {
    "resnet50": Model(resnet50, _CHANCE.random((3, 224, 224), np.float32), "FP32", 1000),
    "encoder": Model(Encoder, _CHANCE.integers(30_522, size=128), "INT64", 768),
}
