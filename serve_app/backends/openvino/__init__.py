"""The OpenVINO backend."""

from serve_app.backends.info import BackendInfo

OPENVINO = BackendInfo("serve_app.backends.openvino.backend:OpenVinoBackend", threaded=True)
