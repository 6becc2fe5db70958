import os
import time

import numpy as np
import triton_python_backend_utils as pb


class TritonPythonModel:
    """Takes 20 ms, and answers with its process id. A file named after that id makes it sick."""

    def initialize(self, args):
        self.marker = f"{args['model_repository']}/{os.getpid()}"

    def execute(self, requests):
        if os.path.exists(f"{self.marker}.fails"):
            raise RuntimeError("this replica is broken")
        time.sleep(10_000 if os.path.exists(f"{self.marker}.blocks") else 0.02)
        return [pb.InferenceResponse([pb.Tensor("Y", np.float32([os.getpid()]))])]
