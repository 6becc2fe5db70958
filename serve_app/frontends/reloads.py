"""What a front end does about a model that may have been reloaded while a request was decoded."""

from serve_app.core.messages import Request
from serve_app.routing.data_plane import DataPlane
from serve_app.routing.served_model import ServedModel


def find_again(plane: DataPlane, name: str, version: str, request: Request) -> ServedModel:
    """The model that has this name now, if it still takes the request's inputs."""
    model = plane.route(name, version)
    for input_name, tensor in request.inputs.items():
        model.signature.check_tensor(input_name, tensor)
    return model
