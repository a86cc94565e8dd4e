from serve_app.engine.config import EngineConfig
from serve_app.runners.registry import FUSED, GENERIC, PAGED, candidates


def test_which_runner_a_name_gets(tmp_path, monkeypatch):
    (tmp_path / "mine-1.0.dist-info").mkdir()
    (tmp_path / "mine-1.0.dist-info/METADATA").write_text("Name: mine\nVersion: 1.0\n")
    (tmp_path / "mine-1.0.dist-info/entry_points.txt").write_text(
        "[tokenray.runners]\nwizard = mine:Wizard\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    registered = {"coder": "a:Short", "wizardcoder": "a:Long"}
    assert candidates(EngineConfig("x/WizardLM"), registered) == ["mine:Wizard"]
    assert candidates(EngineConfig("x/WizardCoder"), registered) == ["a:Long"]
    assert candidates(EngineConfig("x/WizardLM", runner="b:Own"), registered) == ["b:Own"]
    assert candidates(EngineConfig("x/other"), registered) == [FUSED, PAGED, GENERIC]
