import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sweep.attacks import ATTACKS
from sweep.testing import checks
from sweep.testing.checks import AttackChecks
from sweep.testing.harness import settings_for


class TestBuiltIn(AttackChecks):
    other_settings = {  # noqa: RUF012
        "variant": "constant",
        "basis": "pixel",
        "norm": "linf",
        "subspace": 2,
        "area": 0.5,
        "mutation_rate": 0.01,
    }

    @pytest.fixture(params=ATTACKS)
    def kind(self, request):
        return ATTACKS[request.param]


class TestInL2(AttackChecks):
    """The same checks, with each bound made the L2 length of a change by that much in 400 values."""

    @pytest.fixture(params=["pgd", "square", "apgd"])
    def kind(self, request, monkeypatch):
        def in_l2(kind, budget, eps=8 / 255, **others):
            return settings_for(kind, budget, eps=20 * eps, norm="l2", **others)

        monkeypatch.setattr(checks, "settings_for", in_l2)
        return ATTACKS[request.param]


@settings(max_examples=8)
@given(st.sampled_from([kind for kind in ATTACKS.values() if hasattr(kind.settings, "eps")]), st.floats(1 / 255, 1))
def test_the_bound_holds_for_a_random_eps(kind, eps):
    AttackChecks().test_it_asks_only_within_its_bound_and_ends_there(kind, eps)
