import pytest


@pytest.fixture(autouse=True)
def own_scores(tmp_path, monkeypatch):
    monkeypatch.setattr("akv.lab.quality.memory._folder", lambda: tmp_path / "scores")
