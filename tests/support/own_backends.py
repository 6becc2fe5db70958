"""A backend of a user's own, `scale`: Y is X times the number in the model's file `factor`."""

from tests.support.repository import PREAMBLE, Repository

SCALE = f"""{PREAMBLE}import scaling

class TritonPythonModel:
    @staticmethod
    def auto_complete_config(config):
        config.add_input(dict(name="X", data_type="TYPE_INT32", dims=[1]))
        config.add_output(dict(name="Y", data_type="TYPE_INT32", dims=[1]))
        return config

    def initialize(self, args):
        self.factor = int(pathlib.Path(pb.get_model_dir(), "factor").read_text())

    def execute(self, requests):
        return [reply(Y=scaling.times(get(r), self.factor)) for r in requests]
"""


def saying(number):
    """A script whose Y is always that."""
    answer = f"[reply(Y=np.int32([{number}])) for _ in requests]"
    return f"{PREAMBLE}class TritonPythonModel:\n  def execute(self, requests): return {answer}\n"


def add_backend(directory):
    files = {"model.py": SCALE, "scaling.py": "def times(x, factor): return x * factor"}
    Repository(directory).add("scale", None, files)
    return directory


def add_model(repo, name, factor, more="", files=()):
    return repo.add(name, f'backend: "scale" {more}', {"1/factor": str(factor), **dict(files)})
