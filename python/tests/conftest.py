import pytest
import torch


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def compiles(monkeypatch):
    """A list that grows by one for each plan that is compiled."""
    from hetr._torch.runner import Runner

    calls, original = [], Runner.compile
    monkeypatch.setattr(Runner, "compile", lambda *a, **k: calls.append(1) or original(*a, **k))
    return calls
