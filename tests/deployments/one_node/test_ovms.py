"""A repository of OpenVINO Model Server, under `manta serve`."""

import json

import numpy as np

from tests.support.client import PROTOCOLS, until
from tests.support.cluster import Deployed
from tests.support.openvino import Ovms, encoded, needs_openvino, save


def add_version(ovms, version, **model):
    """It appears whole, as after a move."""
    staged = ovms.folder / "staged"
    save(staged / f"net-{version}.xml", [1, 3, 2, 2], **model)
    mapping = {"inputs": {"X": "image"}, "outputs": {"Y": "scores"}}
    (staged / "mapping_config.json").write_text(json.dumps(mapping))
    (ovms.folder / "net").mkdir(exist_ok=True)
    staged.rename(ovms.folder / f"net/{version}")


@needs_openvino
def test_it_serves_tensors_and_images_and_notices_a_new_version(tmp_path):
    ovms = Ovms(tmp_path / "ovms")
    add_version(ovms, 1)
    keys = {"layout": "NHWC:NCHW", "batch_size": "auto", "plugin_config": {"NUM_STREAMS": 1}}
    config = ovms.write(encoding="utf-8-sig", net=keys)
    bgr = np.broadcast_to(np.float32([30, 20, 10]), (2, 2, 2, 3))
    red_first = np.full((5, 7, 3), [10, 20, 30])
    images = np.array([encoded(red_first), encoded(red_first, "JPEG")], object)
    with Deployed(None, "--ovms-config", config) as server:

        def scores(sent, protocol="grpc"):
            answer = server.client.infer("net", {"image": sent}, protocol)
            return answer["scores"].transpose(0, 2, 3, 1)

        for protocol in PROTOCOLS:
            assert np.array_equal(scores(bgr, protocol), -bgr)
            assert np.allclose(scores(images, protocol), -bgr, atol=2)
        add_version(ovms, 2, build=lambda ops, x: ops.abs(x))
        until(lambda: np.array_equal(scores(bgr), bgr))
        with server.client.triton("http") as triton:
            until(lambda: triton.get_model_metadata("net")["versions"] == ["2"])
