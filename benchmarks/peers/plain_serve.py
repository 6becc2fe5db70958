"""Ray Serve as its guides use it: the proxy, an ingress, and one handle call for each request."""

import signal
import sys

import numpy as np
import ray
from ray import serve
from starlette.responses import PlainTextResponse

_TUNED = {
    "max_ongoing_requests": 1000,
    "ray_actor_options": {"num_cpus": 0},
    "logging_config": {"enable_access_log": False},
}


@serve.deployment(**_TUNED)
class AddSub:
    async def __call__(self, a, b):
        return {"SUM": a + b, "DIFF": a - b}


@serve.deployment(**_TUNED)
class Ingress:
    def __init__(self, model):
        self.model = model

    async def __call__(self, request):
        if request.method == "GET":
            return PlainTextResponse()
        given = (await request.json())["inputs"]
        outputs = await self.model.remote(*(np.float32(x["data"]) for x in given))
        fields = {"datatype": "FP32", "shape": given[0]["shape"]}
        return {"outputs": [{"name": k, "data": v.tolist(), **fields} for k, v in outputs.items()]}


if __name__ == "__main__":
    ray.init("local", include_dashboard=False)
    serve.start(http_options={"port": int(sys.argv[1])}, logging_config=_TUNED["logging_config"])
    serve.run(Ingress.bind(AddSub.bind()))
    signal.pause()
