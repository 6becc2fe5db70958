"""Saving table models into a repository, and asking them in one batch."""

import joblib
import mlflow.pyfunc
import mlflow.sklearn

from tests.support.client import background


def version(repo, name="m", number=1):
    (folder := repo.path / name / str(number)).mkdir(parents=True, exist_ok=True)
    return folder


def save(repo, model, name="m"):
    joblib.dump(model, version(repo, name) / "model.joblib")
    return model


def save_with_mlflow(model, folder, **options):
    needs = [f"mlflow=={mlflow.__version__}", "scikit-learn"]
    mlflow.sklearn.save_model(
        model, folder, pip_requirements=needs, serialization_format="cloudpickle", **options
    )


def generate(client, body, name="m"):
    status, reply = client.call(f"/v2/models/{name}/generate", body)
    assert status == 200, reply
    return reply


def waits_for(rows):
    """A config with which nothing runs until a batch has this many rows."""
    wait = f"preferred_batch_size: {rows} max_queue_delay_microseconds: 600000000"
    return f"max_batch_size: {rows} dynamic_batching {{ {wait} }}"


def at_once(client, bodies):
    return [x.result() for x in [background(generate, client, body) for body in bodies]]
