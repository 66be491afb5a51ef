"""A library's bytes at the moment that it was loaded."""

import contextlib
import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self


@dataclass(frozen=True)
class Snapshot:
    """Workers load this and never the file, so a later edit cannot make them differ."""

    path: Path
    """Where the file was. Its folder still supplies siblings that it imports or links to."""
    content: bytes = field(repr=False)
    digest: str
    siblings: Mapping[Path, str] = field(default_factory=dict)
    """The digest of each such file that a load was seen to use."""

    @classmethod
    def read(cls, path: Path) -> Self:
        content = path.read_bytes()
        return cls(path.absolute(), content, hashlib.sha256(content).hexdigest())

    @property
    def name(self) -> str:
        return self.path.stem


def digests(paths: Iterable[Path]) -> dict[Path, str]:
    """Of those that can be read."""
    found = {}
    for path in paths:
        with contextlib.suppress(OSError), path.open("rb") as file:
            found[path] = hashlib.file_digest(file, "sha256").hexdigest()
    return found
