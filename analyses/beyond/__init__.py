"""What paper 1 leaves as future work, and users' own probes. Each appears only where the store has its data."""

from collections.abc import Iterator

from sweep.analyses.beyond import detector, layers, own_probes, planes
from sweep.analyses.exhibit import Exhibit
from sweep.analyses.paper1.evidence import Evidence


def exhibits(evidence: Evidence) -> Iterator[Exhibit]:
    for section in (detector, layers, planes, own_probes):
        yield from section.exhibits(evidence)
