"""Every table and figure of paper 1, for any job. Each module here follows a section of the paper."""

from collections.abc import Iterator

from sweep.analyses.exhibit import Exhibit
from sweep.analyses.findings import as_exhibits, only_exhibits
from sweep.analyses.paper1 import activations, bands, boost, heatmaps, noise, regions, successes, transfer
from sweep.analyses.paper1.evidence import Evidence

_SECTIONS = successes, regions, noise, bands, transfer, heatmaps, boost, activations
_OF_PROBES = regions, bands, transfer, heatmaps, boost, activations


def exhibits(evidence: Evidence) -> Iterator[Exhibit]:
    findings = (finding for section in _SECTIONS for finding in section.findings(evidence))
    return as_exhibits(findings, "Chitic, Topal and Leprévost (Appl. Sci. 2022, 12, 7339)")


def probe_exhibits(evidence: Evidence) -> Iterator[Exhibit]:
    """Gives what the paper makes of its probes, for a job that has them and is not the paper's."""
    return only_exhibits(finding for section in _OF_PROBES for finding in section.findings(evidence))
