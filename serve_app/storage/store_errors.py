"""obstore's errors, in one line. Their own text is long, and can hold a token or a signature."""

import contextlib
import re
from collections.abc import Iterator

from obstore.exceptions import BaseError, InvalidPathError

from serve_app.config.store_url import StoreUrl
from serve_app.core.errors import quote

CHANGED = "it changed after it was listed; load the model again"

_NO_CREDENTIALS = {
    "s3": "set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_SKIP_SIGNATURE=true for a "
    "public bucket",
    "gs": "check GOOGLE_APPLICATION_CREDENTIALS, or set GOOGLE_SKIP_SIGNATURE=true for a public "
    "bucket",
    "as": "set AZURE_STORAGE_KEY, or AZURE_USE_AZURE_CLI=true for the login of az",
}
_NETWORK = {
    "ConnectionRefused": "the connection was refused",
    "dns error": "its name does not resolve",
    "InvalidCertificate": "its certificate is not trusted; see SSL_CERT_FILE",
    "InvalidMessage": "it does not speak TLS",
    "TimedOut": "it timed out",
    "kind: Timeout": "it timed out",
}


@contextlib.contextmanager
def explained(url: StoreUrl) -> Iterator[None]:
    """Turns what obstore raises into an OSError that holds only the cause."""
    try:
        yield
    except (BaseError, FileNotFoundError, ValueError) as error:
        raise OSError(_cause(url, error)) from None
    except BaseException as error:
        if type(error).__name__ != "PanicException":  # Rust's, which cannot be imported.
            raise
        raise OSError("its endpoint, region or credentials cannot be put in a request") from None


def _cause(url: StoreUrl, error: Exception) -> str:
    text = str(error)
    if isinstance(error, InvalidPathError | ValueError):
        key = re.search(r'path: "(.*)",\n', text)
        which = f"the key {quote(key[1])}" if key else "a key"
        return f"{which} is not a path within a folder"
    request = re.search(r"Error performing (GET|PUT|POST) (\S+)", text)
    if "TokenRequest" in text or (
        request and (request[1] != "GET" or url.bucket not in request[2])
    ):
        return f"no credentials could be obtained; {_NO_CREDENTIALS[url.scheme]}"
    code = match[1] if (match := re.search(r"<Code>([A-Za-z]{1,64})</Code>", text)) else ""
    if "BareRedirect" in text or code in ("AuthorizationHeaderMalformed", "PermanentRedirect"):
        return "the bucket is in another region; set AWS_DEFAULT_REGION"
    if status := re.search(r"status code: (\d+)", text):
        return _refusal(url, int(status[1]), code, isinstance(error, FileNotFoundError))
    if "HttpError" in text:
        why = next((f": {why}" for sign, why in _NETWORK.items() if sign in text), "")
        return f"the server is unreachable{why}"
    return f"the server's answer is not that of an object store ({type(error).__name__})"


def _refusal(url: StoreUrl, status: int, code: str, of_object: bool) -> str:
    detail = f"({code or f'HTTP {status}'})"
    if code in ("NoSuchBucket", "ContainerNotFound") or (status == 404 and not of_object):
        return f"the {'container' if url.scheme == 'as' else 'bucket'} {url.bucket} does not exist"
    if status in (404, 412):
        return CHANGED
    if status in (401, 403):
        return f"access is denied {detail}"
    return f"the server refused the request {detail}"
