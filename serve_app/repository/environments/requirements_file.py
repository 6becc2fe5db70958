"""Reading a requirements file, with those that it includes, into lines that pip takes anywhere."""

import codecs
import os
import posixpath
import re
import shlex
from collections.abc import Iterator
from urllib.parse import quote, unquote

from packaging.markers import Marker
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import parse_wheel_filename

from serve_app.core.errors import LoadError
from serve_app.repository.environments import needs
from serve_app.repository.environments.installing import MODEL_URL, Requirements
from serve_app.repository.environments.pip_output import without_credentials
from serve_app.repository.environments.spec import name_for
from serve_app.storage.folder import Folder, LocalFolder, stays_inside

_SHORT = {"-r": "--requirement", "-c": "--constraint", "-f": "--find-links", "-i": "--index-url"}
_SWITCHES = {"--no-index", "--pre", "--prefer-binary", "--require-hashes"}
_WITH_VALUE = {"--extra-index-url", "--trusted-host", "--no-binary", "--only-binary"}
_WITH_VALUE |= {"--use-feature", *_SHORT.values()}
_URL = re.compile(r"[a-z][a-z0-9+.-]*://|\$\{", re.IGNORECASE)
_ARCHIVE = re.compile(r"(.+\.(?:whl|zip|tgz|tar(?:\.\w+)?))(\[.*\])?")
_BUILD_IT = "would write into the repository; build a wheel, and name that"


def read_requirements(
    folder: Folder, relative: str, warnings: list[str] | None = None
) -> Requirements:
    """With `warnings`, a pin that clashes with the server is loosened, and is no error.

    That is for a file that a tool wrote, with a pin for whatever happened to be imported.
    """
    reader = _Reader(folder, warnings)
    try:
        reader.read(_inside(relative, ""), reader.wanted)
    except ValueError as error:
        raise LoadError(f"{folder.path('serve.yaml')}: requirements: {error}") from None
    name = name_for(folder.location, (reader.wanted, reader.constraints, reader.stamps))
    return Requirements(folder.path(relative), name, reader.wanted, reader.constraints)


class _Reader:
    """Collects the lines for pip. Errors are ValueError until `read` adds the file and line."""

    def __init__(self, folder: Folder, warnings: list[str] | None) -> None:
        self.wanted: list[str] = []
        self.constraints: list[str] = []
        self.stamps: list[object] = []
        """The stamps of the local files that pip will read."""
        self._folder = folder
        self._warnings = warnings
        self._listing = folder.stamps()
        self._reading: list[str] = []

    def read(self, file: str, into: list[str]) -> None:
        path = self._folder.path(file)
        if file in self._reading:
            raise ValueError(f"{path} includes itself")
        try:
            text = _decode(self._folder.read(file))
        except OSError as error:
            raise ValueError(f"{path} cannot be read: {error.strerror or error}") from None
        except UnicodeError:
            raise ValueError(f"{path} is not UTF-8 text") from None
        self._reading.append(file)
        for number, line in _lines(text):
            try:
                if line.startswith("-"):
                    self._options(line, into)
                else:
                    into.append(self._requirement(line))
            except (ValueError, RecursionError) as error:
                cause = f"{line.partition(' --hash')[0][:300]}: {str(error).splitlines()[0]}"
                raise LoadError(without_credentials(f"{path}:{number}: {cause}")) from None
        self._reading.pop()

    def _options(self, line: str, into: list[str]) -> None:
        words = shlex.split(line)
        while words:
            word = words.pop(0)
            if word.startswith("--"):
                name, _, value = word.partition("=")
            else:
                name, value = word[:2], word[2:]
            name = _SHORT.get(name, name)
            if name in _SWITCHES:
                self.wanted.append(name)
                continue
            if name in ("-e", "--editable"):
                raise ValueError(f"an editable install {_BUILD_IT}")
            if name not in _WITH_VALUE:
                raise ValueError(f"{name} is not an option for a requirements file")
            if words and not value:
                value = words.pop(0)
            if not value:
                raise ValueError(f"{name} needs a value")
            if name in ("--requirement", "--constraint"):
                lines = into if name == "--requirement" else self.constraints
                self.read(_inside(value, self._reading[-1]), lines)
            else:
                value = self._url(value) if name == "--find-links" else value
                self.wanted.append(f"{name} {shlex.quote(value)}")

    def _requirement(self, line: str) -> str:
        text, *options = re.split(r"\s+(?=--)", line, maxsplit=1)
        has_url = "://" in text  # A semicolon within a URL starts no marker.
        separator = r";\s|\s;" if has_url else ";"
        target, *marker = map(str.strip, re.split(separator, text, maxsplit=1))
        named = re.fullmatch(r"([\w.-]+\s*(?:\[.*?\])?)\s*@\s*(.+)", target)
        place = named[2] if named else target
        archive = _ARCHIVE.fullmatch(place)
        applies = not marker or _applies(marker[0])
        if archive or _URL.match(place):
            if not applies:
                return ""  # Its file need not be there.
            extras = ""
            if archive:
                place, extras = archive.groups(default="")
            url = self._url(place)
            package = named[1].strip() if named else ""
            if place.endswith(".whl"):
                name, version, *_ = parse_wheel_filename(unquote(posixpath.basename(place)))
                _check(name, SpecifierSet(f"=={version}"))
                package = package or f"{name}{extras}"
            target = f"{package} @ {url}" if package else url
        elif named or place.startswith(".") or "/" in place:
            raise ValueError(f"installing a folder {_BUILD_IT}")
        elif "${" not in target:
            requirement = Requirement(target)
            if applies:
                if loosened := self._loosened(requirement):
                    return loosened
                _check(requirement.name, requirement.specifier)
        return " ".join([" ; ".join([target, *marker]), *options])

    def _loosened(self, requirement: Requirement) -> str:
        """What stands in for a pin that clashes: its major version if that fits, or else any."""
        name, versions = requirement.name, requirement.specifier
        if self._warnings is None or not (need := needs.clash(name, versions)):
            return ""
        pin = re.fullmatch(r"==(\d+)\..*", str(versions))
        fits = pin and not needs.clash(name, SpecifierSet(f"=={pin[1]}.*"))
        loosened = f"{name}=={pin[1]}.*" if pin and fits else name
        path = self._folder.path(self._reading[-1])
        self._warnings.append(f"{path}: {name}{versions} is taken as {loosened}, since {need}")
        return loosened

    def _url(self, place: str) -> str:
        """The URL of a file or folder, as pip would look for a path in its working directory."""
        if _URL.match(place):
            return place
        place = place.removeprefix("file:")
        if os.path.isabs(place):  # Only the nodes that run the model need it.
            if os.path.isdir(place):
                self.stamps.append(sorted(LocalFolder(place).stamps().items()))
            elif os.path.exists(place):
                self.stamps.append(os.stat(place).st_ctime_ns)
            return f"file://{quote(place)}"
        path = _inside(place, self._reading[-1])
        prefix = "" if path == "." else f"{path}/"
        found = [x for x in self._listing.items() if x[0] == path or x[0].startswith(prefix)]
        if not found:
            raise ValueError(f"{self._folder.path(path)} does not exist")
        self.stamps.append(sorted(x for x in found if x[0] == path or _ARCHIVE.fullmatch(x[0])))
        return f"{MODEL_URL}/{quote(path)}"


def _applies(marker: str) -> bool:
    try:
        return Marker(marker).evaluate({"extra": ""})
    except KeyError as error:
        raise ValueError(f"the marker's variable {error} is not defined") from None


def _check(name: str, versions: SpecifierSet) -> None:
    if need := needs.clash(name, versions):
        raise ValueError(f"this clashes with the server, since {need}")


def _inside(path: str, beside: str) -> str:
    joined = posixpath.normpath(posixpath.join(posixpath.dirname(beside), path))
    if _URL.match(path) or not (joined == "." or stays_inside(joined)):
        raise ValueError("the path must lie inside the model's folder")
    return joined


def _decode(data: bytes) -> str:
    """Decode a file: UTF-16, as PowerShell writes it, or UTF-8 with comments in any encoding."""
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16")
    if b"\0" in data:
        raise UnicodeError
    return data.decode("utf-8-sig", errors="replace")


def _lines(text: str) -> Iterator[tuple[int, str]]:
    """Each logical line and its number, with continuations joined and comments removed."""
    joined = ""
    for number, line in enumerate([*re.split(r"\r\n?|\n", text), ""], 1):
        if not joined:
            start = number
        line = re.sub(r"(^|\s)#.*", "", line).rstrip()
        joined += line.removesuffix("\\")
        if not line.endswith("\\"):
            if joined.strip():
                yield start, joined.strip()
            joined = ""
