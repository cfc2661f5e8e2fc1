"""The record of what a store should hold, by which a deleted file is noticed."""

import json
from dataclasses import dataclass, field
from typing import Any, Self

from sweep.store import checksums


@dataclass(frozen=True)
class Contents:
    """The store's list of its files. A file is written before it is named here, and unnamed before it is deleted."""

    files: frozenset[str] = frozenset()
    # Where each job that was started came from. See `sweep.driver.job_names`.
    jobs: dict[str, dict[str, Any]] = field(default_factory=dict)
    # The CRC-32 of each file from format 1, which holds none of its own.
    checksums: dict[str, int] = field(default_factory=dict)
    # The size and time of each file on S3 that a run has found intact.
    verified: dict[str, list[int]] = field(default_factory=dict)
    # For a file that is being replaced on a full disk, where its new version waits.
    parked: dict[str, str] = field(default_factory=dict)
    # Whether some rows may lack others that belong to them. So a repair that is killed is finished by the next run.
    untidy: bool = False

    def encode(self) -> bytes:
        fields = vars(self) | {"files": sorted(self.files), "checksum": checksums.BLANK}
        return checksums.filled_in(json.dumps(fields, indent=1).encode())

    @classmethod
    def decode(cls, content: bytes) -> Self:
        fields = json.loads(content)
        del fields["checksum"]
        return cls(**fields | {"files": frozenset(fields["files"])})
