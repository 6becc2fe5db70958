"""Steady requests, while something is done to the server."""

import threading
import time

import numpy as np
import tritonclient.grpc as triton_grpc
import tritonclient.http as triton_http

from tests.support.client import inputs, until


class Traffic:
    """Use it in a `with`, which fails if any request did. `seen` has each distinct Y."""

    def __init__(self, client, model, clients=2, protocols=("http", "grpc", "http anew")):
        self.seen, self.errors, self._sent = set(), [], []
        self._stop = threading.Event()
        self._threads = [
            threading.Thread(target=self._send, args=(client, model, protocol), daemon=True)
            for protocol in protocols * clients
        ]

    def _send(self, client, model, protocol):
        module = triton_grpc if protocol == "grpc" else triton_http
        x = {"X": np.int32([1])}
        with client.triton(protocol.split()[0]) as kept:
            while not self._stop.is_set():
                try:
                    if protocol == "http anew":
                        y = client.infer(model, x, "http")["Y"]
                    else:
                        y = kept.infer(model, inputs(module, x)).as_numpy("Y")
                    self.seen.add(y.ravel().tolist()[0])
                except Exception as error:
                    self.errors.append(f"{protocol}: {error}")
                self._sent.append(protocol)
                time.sleep(0.003)

    @property
    def count(self):
        return len(self._sent)

    def go_on(self, requests=30):
        goal = self.count + requests
        until(lambda: self.count >= goal)

    def forgive(self):
        """Waits until every client is served again, and forgets the errors until then."""

        def clean():
            self.errors.clear()
            self.go_on(20 * len(self._threads))
            return not self.errors

        until(clean)

    def __enter__(self):
        for thread in self._threads:
            thread.start()
        self.go_on(len(self._threads))
        return self

    def __exit__(self, kind, *_):
        try:
            if kind is None:
                self.go_on(len(self._threads))
        finally:
            self._stop.set()
        for thread in self._threads:
            thread.join(60)
        assert kind or not self.errors, f"{len(self.errors)} of {self.count}: {set(self.errors)}"
