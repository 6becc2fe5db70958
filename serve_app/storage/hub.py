"""The Hugging Face Hub: the commit that a source names, and what its failures mean."""

import contextlib
import os
import re
from collections.abc import Iterator, Mapping
from functools import partial

from serve_app.config.hub_source import HubSource
from serve_app.core.errors import TRANSIENT, LoadError, TransientLoadError, describe


def resolve(source: HubSource, variables: Mapping[str, str]) -> str:
    """The commit that a source names now or, if the Hub does not tell, when it last did.

    `variables` are those that the model's replicas have beside this process's own.
    """
    if source.revision and re.fullmatch(r"[0-9a-f]{40}", source.revision):
        return source.revision
    try:
        from huggingface_hub import HfApi, errors  # Only its users need it.
    except ImportError:
        cause = f"to find the commit of {source}, the server needs the package 'huggingface-hub'"
        raise LoadError(f"{cause}: pip install huggingface-hub, or name a commit") from None
    api = HfApi(variables.get("HF_ENDPOINT"), variables.get("HF_TOKEN"))
    home = variables.get("HF_HOME")
    cache = variables.get("HF_HUB_CACHE") or (home and os.path.join(home, "hub"))
    ask = partial(api.resolve_revision, source.id, revision=source.revision, cache_dir=cache)
    is_offline = variables.get("HF_HUB_OFFLINE", "").upper() in ("1", "ON", "YES", "TRUE")
    with reaching(source):
        try:
            return str(ask(local_files_only=is_offline).resolved)
        except errors.RevisionNotFoundError:
            raise
        except errors.HfHubHTTPError:  # As for a download, the cache needs no token or quota.
            with contextlib.suppress(errors.RevisionResolutionError):
                return str(ask(local_files_only=True).resolved)
            raise


@contextlib.contextmanager
def reaching(source: HubSource) -> Iterator[None]:
    """Turn what the Hub's library raises into a LoadError."""
    from huggingface_hub import errors, is_offline_mode

    try:
        yield
    except errors.RevisionNotFoundError:
        raise LoadError(f"{source} has no such revision") from None
    except errors.RepositoryNotFoundError:
        cause = f"{source} does not exist, or is private or gated"
        raise LoadError(f"{cause}; for access, set the variable HF_TOKEN") from None
    except Exception as error:  # Those of HTTP, of the disk and of the cache share no base.
        cause = f"{source} cannot be downloaded: {describe(error)}"
        if isinstance(error, errors.RevisionResolutionError):
            cause += " The head node finds the commit, unless the source names one after an @"
        status = getattr(getattr(error, "response", None), "status_code", 500)
        if status < 429 or is_offline_mode():
            raise LoadError(cause) from None
        raise TransientLoadError(f"{cause} ({TRANSIENT})") from None
