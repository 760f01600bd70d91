import pytest
from devices import on_cpu

from jax_norms._src.fuse import policy


@pytest.fixture
def all_pay(monkeypatch):
    monkeypatch.setattr(policy, "why_not", lambda match: None)


@pytest.fixture(
    params=[pytest.param(None, id="primitive"), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def everything(request, quick_compiles):
    """An implementation under which every match is replaced, however small."""
    if request.param == "cuda":
        yield "cuda"
        return
    request.getfixturevalue("all_pay")
    with on_cpu():
        yield None
