"""Programs written against an earlier release keep their imports."""

import sys
from importlib import import_module
from pathlib import Path
from pkgutil import resolve_name
from types import ModuleType

import pytest
from safetensors.torch import load_file

from redteam.aliases import aliases
from redteam.plugin.attack import load_attack
from tests.rig import rig

DOCUMENTED = """
redteam:audit redteam:adr redteam:RedteamError redteam:Certificate redteam:Attack redteam:VictimAdapter
redteam.blackbox.rates:rate redteam.plugin.results:Metrics redteam.plugin.panel:Attempts
redteam.plugin.panel:Panel redteam.plugin.panel:Row redteam.plugin.panel:Table
redteam.training.stored:save_replica redteam.training.train:train redteam.render.formats:render
redteam.release.trust:trusting redteam.taylor.model:load_release redteam.taylor.convert:convert
redteam.taylor.settings:Settings redteam.planning.recommend:plan redteam.planning.sweep:sweep
redteam.customize.compare:customize redteam.attacks.mia:Mia redteam.attacks.aia:Aia
redteam.attacks.autodan:Autodan redteam.render.terminal:certificate_report
"""


def test_released_import_paths_still_lead_to_their_things(learned, tmp_path, monkeypatch):
    assert all(callable(resolve_name(name)) for name in DOCUMENTED.split())
    for old, new in aliases().items():
        if ":" in old:
            assert resolve_name(f"redteam.{old}") is resolve_name(f"redteam.{new}")
        else:
            then, now = import_module(f"redteam.{old}"), import_module(f"redteam.{new}")
            assert then.__spec__.origin is None, f"{old} exists, so its alias is never used"
            unmoved = [n for n in vars(now) if n[0] != "_" and f"{old}:{n}" not in aliases()]
            assert all(getattr(then, name) is getattr(now, name) for name in unmoved)
    with pytest.raises(ModuleNotFoundError):
        import_module("redteam.blackbox.absent")

    # The docs told plug-in authors to imitate this file.
    monkeypatch.setitem(sys.modules, "copied", copied := ModuleType("copied"))
    exec(Path(__file__).with_name("released_sem.py.txt").read_text(), vars(copied))
    replicas = []
    for number, attack in enumerate((copied.Sem, load_attack("sem"))):
        setting = rig(learned, "1", tmp_path / str(number))
        replicas.append(load_file(attack().run(setting.victim, setting.trial).weights))
    assert replicas[0].keys() == replicas[1].keys()
    assert all(tensor.equal(replicas[1][name]) for name, tensor in replicas[0].items())
