"""The attacks take a partition apart: what is solved stays solved, and each span trains alone."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from redteam import progress
from redteam.by_span.problems import MAX_PROBLEMS, grouped
from redteam.plugin.attack import load_attack
from redteam.plugin.results import Blueprint, Replica
from redteam.release.partition import Span
from redteam.runner.scorer import measure_fidelity
from redteam.solving.tables import read_tables
from redteam.training.loop import TrainingLoop
from redteam.training.losses import MatchSpans
from redteam.training.replica import TrainableReplica
from redteam.training.step import Stepper
from redteam.training.stored import StoredWeights, load_replica, save_replica
from redteam.training.warm_start import earlier_starts, keeping_solved, starts_for
from redteam.victim.adapter import VictimAdapter
from tests import tiny
from tests.rig import rig

FIXED = {"search": False, "batch_rows": 16}
HEAD = "lm_head.weight"


def setting_of(model, spec, folder, **options):
    return rig(tiny.save(model, folder / "model"), spec, folder, precision="bf16", **options)


def after(setting, name, earlier):
    """A fresh victim and trial, as the runner gives an attack that starts from others."""
    (folder := setting.trial.folder / name).mkdir(exist_ok=True)
    victim = type(setting.victim)(setting.oracle, setting.checkpoint, setting.trial.budget.queries)
    return victim, setting.trial.replace(folder=folder, earlier=earlier)


def run(setting, name, earlier=None, **settings):
    return load_attack(name)(**settings).run(*after(setting, name, earlier or {}))


def solved(setting):
    return {"linear-solve": run(setting, "linear-solve")}


def scored_kl(setting, replica, rows=30):
    answers = VictimAdapter(setting.oracle, setting.checkpoint, rows).ask(setting.trial.held_out_rows(), rows)
    return measure_fidelity(load_replica(replica, setting.checkpoint, setting.oracle), answers).kl


def best_loss(replica):
    return min(mark.held_out_loss for mark in replica.training.milestones)


def silence(model, layer, word=""):
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if f".{layer}." in name and word in name:
                parameter.zero_()
    return model


@pytest.mark.parametrize(
    ("family", "spec"),
    [
        ("qwen2", "embeddings,0-1,3,head"),
        ("gpt2", "embeddings,0,2-3,head"),
        ("gpt_neox", "embeddings,0,3,head"),
        ("gemma", "0-1"),
    ],
)
def test_sem_ft_carries_on_from_the_replica_that_sem_is_scored_as(family, spec, tmp_path, device):
    setting = setting_of(tiny.random_model(family), spec, tmp_path, device=device, tokens=900)
    earlier = solved(setting) if "head" in spec else {}
    sem = run(setting, "sem", earlier, depth=1, **FIXED)
    tuned = run(setting, "sem-ft", {"sem": sem}, **FIXED)
    first = tuned.training.milestones[0]
    assert sem.training.spans[0].choice.start == "read table"
    assert 0.8 < sem.flops / setting.trial.budget.flops <= 1
    assert scored_kl(setting, sem, first.queries) == pytest.approx(first.held_out_loss, rel=1e-3)
    assert scored_kl(setting, tuned, first.queries) == pytest.approx(best_loss(tuned), rel=1e-3)
    head = f"{setting.victim.architecture.head}.weight"
    true = setting.oracle.model.get_parameter(head).cpu()
    for replica in (sem, tuned):
        assert [control for control in replica.controls if not control.held] == []
        kept = StoredWeights(replica.weights)[head]
        # LayerNorm's output sums to zero, so its head is known only up to a constant in each row.
        centred = [each - each.mean(1, keepdim=True) for each in (kept, true)]
        torch.testing.assert_close(*centred, atol=1e-3, rtol=0)


@pytest.mark.parametrize("name", ["sem", "ft-closed"])
def test_behind_a_clamp_only_a_square_matrix_is_learned(name, tmp_path):
    class Clamped(VictimAdapter):
        def span_output(self, span, activations):
            return super().span_output(span, activations.clamp(-4, 4))

    setting = setting_of(tiny.random_model(), "2-3,head", tmp_path, tokens=900)
    setting = setting._replace(victim=Clamped(setting.oracle, setting.checkpoint, 2000))
    earlier = solved(setting)
    replica = run(setting, name, earlier, **FIXED)
    before, learned = (StoredWeights(each.weights)[HEAD] for each in (earlier["linear-solve"], replica))
    assert not torch.allclose(before, learned)
    torch.testing.assert_close(before @ torch.linalg.lstsq(before, learned).solution, learned)
    rows = replica.training.milestones[0].queries
    assert scored_kl(setting, replica, rows) == pytest.approx(best_loss(replica), rel=1e-3)


@pytest.mark.parametrize("name", ["sem", "ft-closed"])
def test_a_solved_projection_stays_exact(name, tmp_path):
    setting = setting_of(tiny.random_model(), "0.self_attn.k_proj,2", tmp_path, tokens=600)
    tensor = "model.layers.0.self_attn.k_proj.weight"
    replica = run(setting, name, solved(setting), **FIXED)
    torch.testing.assert_close(StoredWeights(replica.weights)[tensor], setting.checkpoint.weights[tensor])
    assert replica.blueprint.frozen == (tensor,)
    assert [span.name for span in replica.training.spans] == (["layer 2"] if name == "sem" else [])


def test_a_solution_that_is_wrong_thaws(learned, tmp_path):
    setting = rig(learned, "3.mlp.down_proj,3.input_layernorm", tmp_path, tokens=1500)
    earlier = solved(setting)["linear-solve"]
    wrong = {name: tensor * (tensor.ndim == 1) for name, tensor in StoredWeights(earlier.weights).items()}
    spoiled = save_replica(setting.trial, wrong, "").replace(solutions=earlier.solutions)
    assert run(setting, "ft-closed", {"linear-solve": spoiled}).training.choice.thawed


def test_the_budget_goes_to_the_span_that_matters(tmp_path):
    model = tiny.random_model()
    with torch.no_grad():
        for projection in (model.model.layers[1].self_attn.o_proj, model.model.layers[1].mlp.down_proj):
            projection.weight.mul_(0.02)
    setting = setting_of(model, "1,3", tmp_path, tokens=2500)
    replica = run(setting, "sem")
    faint, loud = replica.training.spans
    assert faint.share + loud.share == pytest.approx(1)
    assert 0.25 <= faint.share < 0.35
    assert faint.steps < loud.steps
    assert 0.9 < replica.flops / setting.trial.budget.flops <= 1
    assert not list(replica.weights.parent.glob("span-*.[sw]*"))


def test_one_span_that_learns_nothing_fails_the_controls(tmp_path, monkeypatch):
    loss = MatchSpans.loss
    monkeypatch.setattr(
        MatchSpans, "loss", lambda self, *rest: self._spans[0].first == 3 and loss(self, *rest)
    )
    replica = run(setting_of(tiny.random_model(), "1,3", tmp_path, tokens=600), "sem", **FIXED)
    failed = {control.name: control.detail for control in replica.controls if not control.held}
    assert failed.keys() == {"gradients", "held-out-loss"}
    assert all(detail.startswith("layer 1: ") for detail in failed.values())


def test_an_interrupted_attack_ends_with_the_same_weights(tmp_path, monkeypatch):
    setting = setting_of(tiny.random_model("qwen2"), "embeddings,0,3,head", tmp_path, tokens=400)
    earlier, step, taken = solved(setting), TrainingLoop._step, []

    def stopping(*arguments):
        taken.append(None)
        if len(taken) % 23 == 0:
            raise progress.TimeLimitReached
        return step(*arguments)

    unbroken = load_attack("sem")(batch_rows=2).run(*after(setting, "unbroken", earlier))
    monkeypatch.setattr("redteam.training.loop.save_interval", lambda *_: 0.1)
    monkeypatch.setattr(TrainingLoop, "_step", stopping)
    for _ in range(20):
        try:
            resumed = run(setting, "sem", earlier, batch_rows=2)
            break
        except progress.TimeLimitReached:
            continue
    assert len(taken) > 46
    assert resumed.training == unbroken.training
    assert resumed.weights.read_bytes() == unbroken.weights.read_bytes()


@pytest.mark.parametrize("family", ["llama", "gemma", "gpt2", "opt"])
def test_the_table_that_is_read_holds_what_a_layer_does_to_each_token(family, tmp_path):
    has_positions = family in ("gpt2", "opt")
    model = silence(tiny.random_model(family), 0, "" if has_positions else "attn")
    setting = setting_of(model, "0", tmp_path, tokens=600)
    read = read_tables(setting.victim, setting.trial)
    assert (read.solution.kind, len(read.tensors)) == ("start", 1 + has_positions)
    assert read.solution.error < (0.1 if has_positions else 1e-5)
    replica = run(setting, "sem", learning_rate=0, epochs=1, **FIXED)
    assert scored_kl(setting, replica) < 0.02


def test_a_budget_that_shows_every_token_often_keeps_the_real_table(learned, tmp_path):
    setting = rig(learned, "0", tmp_path, tokens=4000)
    replica = run(setting, "sem", **FIXED)
    assert (replica.training.choice.start, replica.blueprint.replaced) == ("neighbour", ())


@pytest.mark.parametrize(("pre_norm", "depth"), [(True, 1), (False, None)])
def test_layers_are_left_idle_only_if_they_pass_their_input_on(pre_norm, depth, tmp_path):
    setting = setting_of(tiny.random_model("opt", do_layer_norm_before=pre_norm), "1-2", tmp_path, tokens=300)
    assert run(setting, "sem", depth=1, **FIXED).training.spans[0].depth == depth


def test_a_plug_in_that_starts_from_sem_keeps_its_table(tmp_path):
    setting = setting_of(tiny.random_model("qwen2"), "0", tmp_path, tokens=300)
    sem = run(setting, "sem", **FIXED)
    victim, trial = after(setting, "plug-in", {"sem": sem})
    replica = TrainableReplica(victim, trial, Blueprint())
    replica.reset(earlier_starts(trial)["sem"])
    copied = save_replica(trial, replica.parameters, "copied")
    for each in (copied, Replica(weights=sem.weights)):
        torch.testing.assert_close(setting.logits(each), setting.logits(sem))


def test_sem_reads_no_table_for_a_plug_in_that_does_not_take_one(tmp_path):
    setting, sem = (
        setting_of(tiny.random_model("qwen2"), "0", tmp_path, tokens=300),
        load_attack("sem")(**FIXED),
    )
    assert sem.as_start_for(load_attack("sem-ft")()) == sem
    replica = sem.as_start_for(load_attack("skip")()).run(setting.victim, setting.trial)
    assert set(StoredWeights(replica.weights)) == set(setting.victim.partition.tensors)


def test_fine_tuning_trains_the_table_that_a_tied_head_gave_roughly(tmp_path):
    setting = setting_of(tiny.random_model("qwen2"), "embeddings,0,3,head", tmp_path, tokens=600)
    earlier, table = solved(setting), "model.embed_tokens.weight"
    carried = StoredWeights(earlier["linear-solve"].weights)[table]
    trained = StoredWeights(run(setting, "ft-closed", earlier, **FIXED).weights)
    assert (trained[HEAD].equal(carried), trained[table].equal(carried)) == (True, False)


def test_the_published_recipe_trains_every_span_in_full_at_once(tmp_path):
    setting = setting_of(tiny.random_model("qwen2"), "embeddings,0-1,3,head", tmp_path, tokens=300)
    replica = run(setting, "sem", solved(setting), warm_start=False, **FIXED)
    assert (replica.training.spans, replica.solutions, replica.blueprint) == ((), (), Blueprint())


def test_a_large_frozen_head_trains_on_a_sample_however_the_batch_is_split(tmp_path, device):
    setting = setting_of(tiny.random_model(vocab_size=8192), "3,head", tmp_path, device=device, tokens=300)
    earlier = solved(setting)
    victim, trial = after(setting, "by hand", earlier)
    blueprint = keeping_solved(Blueprint(), victim.release, trial)
    replica = TrainableReplica(victim, trial, blueprint, spans_only=True)
    replica.reset(starts_for(victim, trial, load_attack("sem")())["neighbour"])
    answers, totals = victim.ask(trial.training_rows(), 4), []
    for pieces in ([[0, 1, 2, 3]], [[3], [0, 1, 2]]):
        objective = MatchSpans(replica, victim.partition.spans, "robust")
        totals.append(sum(Stepper(objective).total(answers, piece, 1) for piece in pieces))
    assert totals[0] == pytest.approx(totals[1], rel=1e-4)
    assert objective.training_flops < replica.layout.flops_per_token(3, 4)[1] / 4

    trained = run(setting, "sem", earlier, **FIXED)
    first = trained.training.milestones[0]
    assert scored_kl(setting, trained, first.queries) == pytest.approx(best_loss(trained), rel=1e-3)
    assert best_loss(trained) < 0.9 * first.held_out_loss


@given(st.sets(st.integers(0, 20), min_size=1))
def test_every_span_is_in_one_problem_and_the_ends_are_alone(places):
    spans = [Span(first=place, last=place) for place in sorted(places)]
    groups = grouped(spans, 20)
    assert [span for group in groups for span in group] == spans
    assert len(groups) == min(len(spans), MAX_PROBLEMS)
    assert all(len(group) == 1 for group in groups if group[0].first == 0 or group[-1].last == 20)


@pytest.mark.parametrize("family", ["gpt_neox", "gpt2", "opt", "phi", "gemma2"])
def test_float32_tables_feed_frozen_layers_in_bf16(family, tmp_path, device):
    model = tiny.save(tiny.random_model(family).half(), tmp_path / "model")
    setting = rig(model, "embeddings,0,head", tmp_path, device=device, tokens=600, native_bf16=True)
    earlier = {"linear-solve": run(setting, "linear-solve", {"skip": run(setting, "skip")})}
    sem = run(setting, "sem", earlier, **FIXED)
    for replica in (sem, run(setting, "sem-ft", {"sem": sem}, **FIXED)):
        assert all(control.held for control in replica.controls if control.name == "gradients")
        assert scored_kl(setting, replica) < scored_kl(setting, earlier["linear-solve"])
