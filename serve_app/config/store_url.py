"""Triton's URLs for object stores."""

import re
from pathlib import Path
from typing import NamedTuple

from serve_app.core.errors import LoadError, quote

_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+.-]*)://")
_HOST = r"(?:[A-Za-z0-9_.-]+|\[[0-9A-Fa-f:]+\])"
_BUCKET = r"(?P<bucket>[A-Za-z0-9$][A-Za-z0-9_.-]*)(?:/(?P<key>.*))?"
_PATTERNS = {
    "s3": rf"(?:(?P<server>https?://{_HOST}(?::\d+)?|{_HOST}:\d+)/+)?{_BUCKET}",
    "gs": _BUCKET,
    "as": rf"(?P<server>[A-Za-z0-9]+(?:\.blob\.core\.windows\.net)?)/+{_BUCKET}",
}
_FORMS = {
    "s3": "s3://BUCKET/PATH or s3://[https://]HOST:PORT/BUCKET/PATH",
    "gs": "gs://BUCKET/PATH",
    "as": "as://ACCOUNT/CONTAINER/PATH",
}


class StoreUrl(NamedTuple):
    scheme: str
    server: str
    """S3's endpoint, if the URL has one, or Azure's account, as the user wrote it."""
    bucket: str
    key: str
    """The path within the bucket, with no / at either end."""

    @property
    def location(self) -> str:
        return f"{self.scheme}://" + "/".join(filter(None, (self.server, self.bucket, self.key)))


def is_url(location: str) -> bool:
    return bool(_SCHEME.match(location))


def parse_url(location: str) -> StoreUrl:
    """Parse an s3://, gs:// or as:// URL. As in Triton, its path is literal: % escapes nothing."""
    scheme, _, rest = location.partition("://")
    if scheme not in _PATTERNS:
        raise _malformed(location, "a URL must start with s3://, gs:// or as://")
    if scheme == "as" and "?" in rest:
        # Triton drops a query unread. It may be a token, which a location must not carry around.
        rest = rest.partition("?")[0]
    if not (match := re.fullmatch(_PATTERNS[scheme], rest.lstrip("/"), re.ASCII)):
        raise _malformed(location, f"write it as {_FORMS[scheme]}")
    server = match.groupdict().get("server") or ""
    port = re.search(r":(\d+)$", server)
    if port and not 0 < int(port[1][:9]) < 65536:
        raise _malformed(location, "its port must be from 1 to 65535")
    parts = [part for part in (match["key"] or "").split("/") if part]
    if {".", ".."} & set(parts) or re.search(r"[\0-\x1f\x7f\ud800-\udfff]", rest):
        raise _malformed(location, "its path cannot hold ., .. or a control character")
    return StoreUrl(scheme, server, match["bucket"], "/".join(parts))


def normalize_location(location: str) -> str:
    """A repository's URL in its canonical form, or its path made absolute."""
    if is_url(location):
        return parse_url(location).location
    return location if "://" in location else str(Path(location).expanduser().absolute())


def _malformed(location: str, advice: str) -> LoadError:
    shown = re.sub(r"://.*@", "://...@", location, flags=re.DOTALL).partition("?")[0]
    if "...@" in shown:
        advice += ", with the credentials in the environment"
    return LoadError(f"{quote(shown)} is not a model repository: {advice}")
