"""Every table and figure of paper 2, for any models. Each module here follows one of its experiments."""

from collections.abc import Iterator

from sweep.analyses.exhibit import Exhibit
from sweep.analyses.findings import as_exhibits
from sweep.analyses.paper2 import accuracy, comparisons, complexity, datasets, defenses, diversity, hardening
from sweep.analyses.paper2.evidence import Evidence
from sweep.store.reader import Store

_SECTIONS = accuracy, complexity, diversity, datasets, defenses, hardening, comparisons


def exhibits(store: Store) -> Iterator[Exhibit]:
    """Over all of the store's jobs, since a job has one dataset."""
    evidence = Evidence(store)
    findings = (finding for section in _SECTIONS for finding in section.findings(evidence))
    return as_exhibits(findings, "“From Attack to Defense: Insights into Deep Learning Security Measures”")
