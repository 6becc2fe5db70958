"""Time calls to one Serve replica: through a handle, to its actor, and with a stored tensor."""

import asyncio
import statistics
import time

import numpy as np
import ray
from ray import serve

from deployments.ray_compat import call_in, this_actor

CALLS = 300


@serve.deployment(ray_actor_options={"num_cpus": 0}, logging_config={"enable_access_log": False})
class Replica:
    async def actor(self):
        return this_actor()

    async def nothing(self):
        pass


def read(_, tensor):
    return tensor.size


async def compare(handle) -> None:
    actor = await handle.actor.remote()
    ways = {"Serve handle": handle.nothing.remote, "Actor call": lambda: call_in(actor, id)}
    for megabytes in (1, 16):
        x = np.ones(megabytes * 10**6, np.uint8)
        ways[f"Actor call with {megabytes} MB"] = lambda x=x: call_in(actor, read, ray.put(x))
    times = {name: [] for name in ways}
    for _ in range(CALLS):
        for name, call in ways.items():
            started = time.perf_counter()
            await call()
            times[name].append(time.perf_counter() - started)
    for name, seconds in times.items():
        print(f"{name}: median {statistics.median(seconds) * 1000:.2f} ms")


if __name__ == "__main__":
    ray.init("local", include_dashboard=False, log_to_driver=False)
    serve.start(proxy_location="Disabled")
    asyncio.run(compare(serve.run(Replica.bind(), route_prefix=None)))
