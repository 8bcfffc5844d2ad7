"""Each fast path against the plain one: a row at a time, through the stock model and peft's own layers."""

import pytest
import torch

from redteam.inference import packing
from redteam.inference.packing import PLAIN_FAMILIES
from redteam.plugin.results import Blueprint
from redteam.training.losses import MatchLogits, MatchReplies, MatchSpans
from redteam.training.replica import TrainableReplica
from redteam.victim.cache import AnswerCache
from tests import tiny
from tests.rig import rig

QLORA = Blueprint(public="lora", quantised=True)
ROWS = range(0, 198, 2)
"""Of three lengths, and more positions than one chunk of the loss."""


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    def save(family):
        wide = {"sliding_window": 32} if family == "mistral" else {}
        return tiny.save(tiny.random_model(family, hidden_size=64, **wide), tmp_path_factory.mktemp(family))

    return save


def replica_for(setting, blueprint, **options):
    replica = TrainableReplica(setting.victim, setting.trial, blueprint, **options)
    replica.reset({})
    for name, parameter in replica.parameters.items():
        if ".lora_B." in name:  # at zero, it would hide A's gradient
            parameter.data.copy_(replica.parameters[name.replace("lora_B", "lora_A")].flatten()[0] / 4)
    return replica


def fast(setting, objective, rows=ROWS):
    answers = setting.victim.ask(setting.trial.training_rows())
    objective.replica.model.zero_grad()
    loss = objective.loss(answers, rows, torch.Tensor.backward)
    return loss, {name: p.grad for name, p in objective.replica.parameters.items()}


def plain(setting, blueprint, kind, rows=ROWS):
    replica, total = replica_for(setting, blueprint), 0
    for linear in replica.layout.adapted:
        del replica.model.get_submodule(linear).forward
    for index in rows:
        row = setting.trial.training_rows()[index]
        tokens = torch.tensor([row.tokens], device=replica.hardware.torch_device)
        with replica.autocast():
            ours = replica.model(tokens).logits[0].float().log_softmax(-1)
        theirs = setting.oracle.model(tokens).logits[0].float().log_softmax(-1)
        at = slice(None) if kind == "all" else slice(row.answer_start - 1, -1)
        if kind == "labels":
            total -= ours[at].gather(1, tokens[0, row.answer_start :, None]).sum()
        else:
            total += (theirs.exp() * (theirs - ours))[at].sum()
    total.backward()
    return total.item(), {name: p.grad for name, p in replica.parameters.items()}


def assert_same(ours, theirs, tolerance=1e-3):
    assert ours[0] == pytest.approx(theirs[0], rel=tolerance)
    assert ours[1].keys() == theirs[1].keys()
    largest = max(gradient.norm() for gradient in theirs[1].values())
    assert largest > 0
    for name, gradient in theirs[1].items():
        assert (ours[1][name] - gradient).norm() <= tolerance * (gradient.norm() + largest / 100), name


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_packed_rows_and_fused_qlora(family, saved, tmp_path, device):
    setting, rows = rig(saved(family), "1", tmp_path, device=device), ROWS[::9]
    objective = MatchLogits(replica_for(setting, QLORA))
    assert packing.supports_packing(objective.replica.model, 9) == (family in PLAIN_FAMILIES)
    assert_same(fast(setting, objective, rows), plain(setting, QLORA, "all", rows))


@pytest.mark.parametrize("family", sorted(PLAIN_FAMILIES))
def test_frozen_layers_below_the_secured_ones_are_neither_held_nor_run(family, saved, tmp_path, device):
    setting, rows = rig(saved(family), "2", tmp_path, device=device), ROWS[::9]
    replica = replica_for(setting, Blueprint(), skips_frozen=True)
    layers = replica.model.get_submodule(setting.victim.architecture.layers_path)
    assert [next(layer.parameters()).is_meta for layer in layers] == [True, True, False, False]
    assert_same(fast(setting, MatchLogits(replica), rows), plain(setting, Blueprint(), "all", rows))


@pytest.mark.parametrize(
    ("spec", "blueprint", "skips"),
    [
        ("head", Blueprint(), True),
        ("1.mlp,3", Blueprint(), True),
        ("embeddings,3", Blueprint(), False),
        ("3", Blueprint(public="lora"), False),
        ("3", Blueprint(public="full"), False),
    ],
)
def test_only_layers_that_cannot_change_are_skipped(spec, blueprint, skips, saved, tmp_path):
    setting, rows = rig(saved("llama"), spec, tmp_path), ROWS[::9]
    replica = replica_for(setting, blueprint, skips_frozen=True)
    assert bool(replica.layout.entry) == skips
    assert_same(fast(setting, MatchLogits(replica), rows), plain(setting, blueprint, "all", rows))


@pytest.mark.parametrize("kind", ["all", "replies", "labels"])
def test_the_chunked_loss_covers_the_supervised_positions(kind, saved, tmp_path, device):
    setting = rig(saved("llama"), "0", tmp_path, device=device)
    replica = replica_for(setting, Blueprint())
    objective = MatchReplies(replica) if kind == "labels" else MatchLogits(replica, kind == "replies")
    assert_same(fast(setting, objective), plain(setting, Blueprint(), kind))


@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.parametrize("quantised", [False, True])
def test_bf16_agrees_to_its_own_precision(family, quantised, saved, tmp_path, device):
    setting, rows = rig(saved(family), "1", tmp_path, device=device, native_bf16=True), ROWS[::9]
    blueprint = QLORA.replace(quantised=quantised)
    ours = fast(setting, MatchLogits(replica_for(setting, blueprint)), rows)
    assert_same(ours, plain(setting, blueprint, "all", rows), tolerance=0.15)


@pytest.mark.parametrize("spec", ["embeddings,0", "1.mlp.up_proj,1.self_attn", "1,3,head"])
def test_spans_match_the_same_packed_or_padded(spec, saved, tmp_path, monkeypatch, device):
    found = []
    for name in ("packed", "padded"):
        setting = rig(saved("llama"), spec, tmp_path / name, device=device)
        replica = replica_for(setting, Blueprint(), spans_only=True)
        found.append(fast(setting, MatchSpans(replica, setting.victim.partition.spans, "robust", 4)))
        monkeypatch.setattr(packing, "PLAIN_FAMILIES", frozenset())
    assert_same(*found)


@pytest.mark.parametrize("spec", ["2,3.mlp", "3,head", "head"])
def test_one_pass_of_the_victim_serves_every_attack_seed_and_epoch(spec, saved, tmp_path):
    setting, passes = rig(saved("llama"), spec, tmp_path / "once"), []
    other = rig(saved("llama"), spec, tmp_path / "apart")
    other.oracle._cache = AnswerCache(tmp_path / "none", budget=0)  # so that it runs each span by itself
    apart = other.victim.ask(setting.trial.training_rows(), 32)
    setting.oracle.model.model.layers[0].register_forward_hook(lambda *_: passes.append(1))
    for _ in range(3):
        answers = setting.victim.ask(setting.trial.training_rows(), 32)
        list(answers.logits(range(32)))
        for span in setting.victim.partition.spans:
            torch.testing.assert_close(
                answers.crossing(range(32), span), apart.crossing(range(32), span), rtol=0, atol=0
            )
    assert len(passes) == 2  # blocks of rows


def test_many_spans_take_one_pass_between_them(tmp_path):
    model = tiny.save(tiny.random_model(num_hidden_layers=8), tmp_path / "model")
    setting, passes = rig(model, "5.mlp,6.mlp,7.mlp", tmp_path), []
    setting.oracle.model.model.layers[0].register_forward_hook(lambda *_: passes.append(1))
    replica = replica_for(setting, Blueprint(), spans_only=True)
    fast(setting, MatchSpans(replica, setting.victim.partition.spans, "robust"), range(16))
    assert len(passes) == 1


def test_with_no_room_on_disk_a_step_still_takes_one_pass(saved, tmp_path):
    setting, passes = rig(saved("llama"), "3", tmp_path), []
    setting.oracle._cache = AnswerCache(tmp_path / "none", budget=0)
    setting.oracle.model.model.layers[0].register_forward_hook(lambda *_: passes.append(1))
    fast(setting, MatchLogits(replica_for(setting, Blueprint(), skips_frozen=True)), range(32))
    assert len(passes) == 2
