"""One protocol's TLS: its five settings, and the files that they name."""

import ssl
from pathlib import Path
from typing import NamedTuple, NoReturn

from pydantic import BaseModel

from serve_app.core.errors import LoadError


class Tls(NamedTuple):
    protocol: str
    cert: Path
    key: Path
    clients_root: Path | None
    """The authorities that sign clients' certificates. If None, clients need no certificate."""

    def context(self) -> ssl.SSLContext:
        """Load the files, or raise LoadError."""
        self._load_certificates(ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), "server-cert", self.cert)
        self._check_readable("server-key", self.key)
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.set_alpn_protocols(["h2" if self.protocol == "grpc" else "http/1.1"])
        try:
            context.load_cert_chain(self.cert, self.key, self._refuse_passphrase)
        except OSError as error:
            reason = getattr(error, "reason", None)
            if reason in ("KEY_VALUES_MISMATCH", "KEY_TYPE_MISMATCH", "NO_CERTIFICATE_ASSIGNED"):
                self._fail("server-key", self.key, f"is not the key of {self.cert}")
            if reason in (None, "PEM_LIB"):
                self._fail("server-key", self.key, "holds no private key in PEM form")
            self._fail("server-cert", self.cert, f"is refused by OpenSSL: {reason}")
        if self.clients_root is not None:
            self._load_certificates(context, "root-cert", self.clients_root)
            context.verify_mode = ssl.CERT_REQUIRED
        return context

    def _check_readable(self, flag: str, path: Path) -> None:
        try:
            path.read_bytes()
        except OSError as error:
            self._fail(flag, path, f"cannot be read: {error.strerror}")

    def _load_certificates(self, context: ssl.SSLContext, flag: str, path: Path) -> None:
        self._check_readable(flag, path)
        try:
            context.load_verify_locations(path)
        except OSError:
            self._fail(flag, path, "holds no certificate in PEM form")

    def _refuse_passphrase(self) -> NoReturn:
        """Fail on an encrypted key, for whose passphrase OpenSSL would ask the terminal."""
        self._fail("server-key", self.key, "is encrypted; give the key without a passphrase")

    def _fail(self, flag: str, path: Path, cause: str) -> NoReturn:
        raise LoadError(f"--{self.protocol}-{flag}: {path} {cause}") from None


def tls_of(settings: BaseModel, protocol: str) -> Tls | None:
    """A protocol's TLS files, or None if TLS is off. Raises ValueError if settings conflict."""
    names = ("use_ssl", "use_ssl_mutual", "server_cert", "server_key", "root_cert")
    on, mutual, cert, key, root = (getattr(settings, f"{protocol}_{name}") for name in names)
    if not (on or mutual):
        if (cert or key or root) and f"{protocol}_use_ssl" not in settings.model_fields_set:
            raise ValueError(f"files for TLS are given, so set {protocol}_use_ssl: true or false")
        return None
    if not (cert and key):
        raise ValueError(f"TLS needs {protocol}_server_cert and {protocol}_server_key")
    if mutual and not root:
        raise ValueError(f"{protocol}_use_ssl_mutual needs {protocol}_root_cert")
    return Tls(protocol, cert, key, root if mutual else None)
