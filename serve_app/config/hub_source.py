"""`hf://ORG/NAME[@REVISION]`, which names a model on the Hugging Face Hub."""

import re
from typing import NamedTuple

from serve_app.core.errors import quote

COMMIT_PARAMETER = "hf_commit"
"""The parameter in which a loaded model's config, and so its metadata, gives its commit."""
_SOURCE = re.compile(
    r"hf://(?P<id>(?:\w[\w.-]*/)?\w[\w.-]*)/?(?:@(?P<revision>\w[\w./-]*))?", re.ASCII | re.I
)


class HubSource(NamedTuple):
    id: str
    revision: str | None

    @classmethod
    def parse(cls, text: str) -> "HubSource":
        found = _SOURCE.fullmatch(text.strip())
        if found is None or ".." in text:
            raise ValueError(f"{quote(text)} is not of the form hf://ORG/NAME[@REVISION]")
        return cls(found["id"], found["revision"])

    @property
    def name(self) -> str:
        return self.id.rpartition("/")[2]

    def __str__(self) -> str:
        return f"hf://{self.id}@{self.revision}" if self.revision else f"hf://{self.id}"


def is_hub_source(text: str) -> bool:
    return text.lower().startswith("hf:")
