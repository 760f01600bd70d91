import pytest
from devices import on_cpu

from jax_norms._src.fuse import policy


@pytest.fixture(
    params=[pytest.param(None, id="primitive"), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def everything(request, monkeypatch, quick_compiles):
    """An implementation under which every match is replaced, however small."""
    if request.param == "cuda":
        yield "cuda"
        return
    monkeypatch.setattr(policy, "why_not", lambda match: None)
    with on_cpu():
        yield None
