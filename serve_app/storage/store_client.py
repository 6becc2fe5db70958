"""This process's clients of object stores, made from its own environment."""

import functools
import os
from datetime import timedelta
from typing import Any

from obstore.exceptions import BaseError
from obstore.store import AzureStore, GCSStore, S3Store

from serve_app.config.store_url import StoreUrl
from serve_app.core.errors import quote
from serve_app.core.log import logger
from serve_app.storage.store_credentials import Credentials, credentials_for

Store = S3Store | GCSStore | AzureStore

TIMEOUTS = {
    "connect_timeout": timedelta(seconds=3),
    "read_timeout": timedelta(seconds=10),
    # That of the whole request cannot be turned off, and a large file would meet it.
    "timeout": timedelta(days=7),
}
RETRIES = {"max_retries": 3, "retry_timeout": timedelta(seconds=5)}

_PREFIXES = {"s3": "AWS_", "gs": "GOOGLE_", "as": "AZURE_"}
_MOUNTS = {
    "s3": "TRITON_AWS_MOUNT_DIRECTORY",
    "gs": "TRITON_GCS_MOUNT_DIRECTORY",
    "as": "TRITON_AZURE_MOUNT_DIRECTORY",
}
_OTHER_AZURE_CREDENTIALS = {
    "AZURE_CLIENT_SECRET",
    "AZURE_CREDENTIAL_TYPE",
    "AZURE_FEDERATED_TOKEN_FILE",
    "AZURE_STORAGE_ACCOUNT_KEY",
    "AZURE_STORAGE_SAS_KEY",
    "AZURE_STORAGE_SAS_TOKEN",
    "AZURE_USE_AZURE_CLI",
}

_Pairs = frozenset[tuple[str, str]]


def client_for(url: StoreUrl) -> Store:
    """Of the whole bucket. It is kept, with its connections and tokens, until its inputs change."""
    prefix = _PREFIXES[url.scheme]
    variables = frozenset(item for item in os.environ.items() if item[0].startswith(prefix))
    return _client(url._replace(key=""), frozenset(credentials_for(url).items()), variables)


@functools.lru_cache(maxsize=64)
def _client(url: StoreUrl, credentials: _Pairs, variables: _Pairs) -> Store:
    """obstore reads the `variables` itself."""
    if os.environ.get(_MOUNTS[url.scheme]):
        logger.warning("%s is ignored: set model_cache_directory", _MOUNTS[url.scheme])
    config = {"s3": _s3, "gs": _gs, "as": _azure}[url.scheme](url, dict(credentials))
    endpoints = [value for name, value in variables if "ENDPOINT" in name or "BASE_URL" in name]
    endpoints.append(config.get("aws_endpoint_url_s3", ""))
    plain = any(endpoint.startswith("http://") for endpoint in endpoints)
    config |= {"client_options": TIMEOUTS | {"allow_http": plain}, "retry_config": RETRIES}
    kinds: dict[str, type[Store]] = {"s3": S3Store, "gs": GCSStore, "as": AzureStore}
    try:
        return kinds[url.scheme](url.bucket, **config)
    except (BaseError, ValueError) as error:
        raise OSError(_invalid(url, config, str(error))) from None


def _s3(url: StoreUrl, found: Credentials) -> dict[str, Any]:
    config: dict[str, Any] = {}
    if url.server:
        # This one outranks every variable that names an endpoint.
        config["aws_endpoint_url_s3"] = (
            url.server if "://" in url.server else f"http://{url.server}"
        )
    if "region" in found:
        config["region"] = found["region"]
    if "key_id" in found:
        # As plain settings, these keys would be sent with the session token of the environment.
        config["credential_provider"] = lambda: {
            "access_key_id": found["key_id"],
            "secret_access_key": found["secret_key"],
            "token": found.get("session_token"),
            "expires_at": None,
        }
    return config


def _gs(url: StoreUrl, found: Credentials) -> dict[str, Any]:
    return {"application_credentials": found["path"]} if "path" in found else {}


def _azure(url: StoreUrl, found: Credentials) -> dict[str, Any]:
    # As in Triton, the credentials' account outranks the URL's.
    config: dict[str, Any] = {"account_name": found.get("account_str", url.server.split(".")[0])}
    match found.get("auth_type", "key"):
        case "managed_identity":
            federated = "AZURE_FEDERATED_TOKEN_FILE" in os.environ  # As in a pod on AKS.
            config["credential_type"] = "workload_identity" if federated else "managed_identity"
            if "client_id" in found:
                config["client_id"] = found["client_id"]
        case "default":
            pass
        case "key" if "account_key" in found:
            config |= {"credential_type": "access_key", "account_key": found["account_key"]}
        case "key":
            if not _OTHER_AZURE_CREDENTIALS & os.environ.keys():
                config["skip_signature"] = True
        case other:
            raise OSError(
                f"AZURE_STORAGE_AUTH_TYPE must be key, managed_identity or default, "
                f"not {quote(other)}"
            )
    return config


def _invalid(url: StoreUrl, config: dict[str, Any], complaint: str) -> str:
    """obstore's own complaint can quote the secret."""
    if path := config.get("application_credentials"):
        if "Unable to open" in complaint:
            return f"cannot read {path} (GOOGLE_APPLICATION_CREDENTIALS)"
        return (
            f"{path} (GOOGLE_APPLICATION_CREDENTIALS) is not the key of a service_account or an "
            "authorized_user"
        )
    if "InvalidAccessKey" in complaint:
        return "the account's key (AZURE_STORAGE_KEY) is not valid base64"
    return f"one of the {_PREFIXES[url.scheme]}* variables is not valid"
