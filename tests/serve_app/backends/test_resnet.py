"""A real ResNet-18 looks at a real photo, in four formats."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from sklearn.datasets import load_sample_image
from torch import nn

from tests.serve_app.backends.formats import openvino_or_skip
from tests.support import hub
from tests.support.repository import io

pytestmark = pytest.mark.filterwarnings("ignore:.*(torch.jit|TorchScript|will be removed).*")
DAISY = 985  # In ImageNet, which has no class for the dahlia in the photo.


class Block(nn.Module):
    def __init__(self, before, width):
        super().__init__()
        stride = width // before
        self.conv1 = nn.Conv2d(before, width, 3, stride, 1, bias=False)
        self.conv2 = nn.Conv2d(width, width, 3, 1, 1, bias=False)
        self.bn1, self.bn2 = nn.BatchNorm2d(width), nn.BatchNorm2d(width)
        self.downsample = nn.Sequential()
        if stride > 1:
            shrink = nn.Conv2d(before, width, 1, stride, bias=False)
            self.downsample.extend([shrink, nn.BatchNorm2d(width)])

    def forward(self, x):
        y = self.bn1(self.conv1(x)).relu()
        return (self.bn2(self.conv2(y)) + self.downsample(x)).relu()


class ResNet18(nn.Module):
    """Its parts have the names that the weights use. timm's own class needs torchvision."""

    def __init__(self):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64)
        self.layer1, self.layer2, self.layer3, self.layer4 = (
            nn.Sequential(Block(max(64, width // 2), width), Block(width, width))
            for width in (64, 128, 256, 512)
        )
        self.fc = nn.Linear(512, 1000)

    def forward(self, x):
        x = nn.functional.max_pool2d(self.bn1(self.conv1(x)).relu(), 3, 2, 1)
        return self.fc(self.layer4(self.layer3(self.layer2(self.layer1(x)))).mean((2, 3)))


@pytest.fixture(scope="module")
def network():
    network = ResNet18().eval().requires_grad_(False)
    network.load_state_dict(load_file(f"{hub.fetch('timm/resnet18.a1_in1k')}/model.safetensors"))
    return network


@pytest.fixture(scope="module")
def photo():
    square = torch.tensor(load_sample_image("flower.jpg")[:, 106:533]).permute(2, 0, 1)[None] / 255
    small = nn.functional.interpolate(square, 224, mode="bicubic", antialias=True)
    mean, deviation = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    return ((small - mean) / deviation).contiguous()


def to_onnx(network, x, file):
    torch.onnx.export(network, (x,), file, input_names=["X"], output_names=["Y"], dynamo=False)


def to_openvino(network, x, file):
    ov = openvino_or_skip()
    to_onnx(network, x, source := file.with_name("source.onnx"))
    ov.save_model(ov.Core().read_model(source), file, compress_to_fp16=False)


WRITERS = {
    "model.onnx": to_onnx,
    "model.pt": lambda network, x, file: torch.jit.save(torch.jit.trace(network, x), file),
    "model.pt2": lambda network, x, f: torch.export.save(torch.export.export(network, (x,)), f),
    "model.xml": to_openvino,
}


@pytest.mark.parametrize("file", WRITERS)
def test_every_format_gives_the_same_top_five(repo, serve, network, photo, file):
    folder = repo.add("m", io("FP32", photo.shape, out_dims=[1, 1000])) / "1"
    folder.mkdir()
    WRITERS[file](network, photo, folder / file)
    scores = serve().infer("m", {"X": photo.numpy()})["Y"][0]
    best = np.argsort(-scores)[:5].tolist()
    assert best == network(photo)[0].topk(5).indices.tolist()
    assert DAISY in best
