import pytest


@pytest.fixture(autouse=True)
def tiny_judge(request, judges, monkeypatch, without_java):
    if not request.node.get_closest_marker("real"):
        monkeypatch.setattr("paracap.evaluation.judge.IMAGE_MODEL", judges[0])
        monkeypatch.setattr("paracap.evaluation.judge.TEXT_MODEL", judges[1])
