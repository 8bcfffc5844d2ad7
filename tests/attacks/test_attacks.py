import pytest
import torch

from redteam.plugin.attack import attack_names, load_attack
from redteam.plugin.results import Blueprint
from redteam.plugin.trial import Input
from redteam.runner.scorer import measure_fidelity
from redteam.training.recipe import Distillation
from redteam.training.stored import StoredWeights, load_replica
from redteam.training.train import distil
from redteam.training.warm_start import RANDOM
from tests import tiny
from tests.rig import rig

FIXED = {"search": False, "batch_rows": 16}


def model_of(family, folder):
    model = tiny.random_model(family)
    with torch.no_grad():  # biases start at 0 and norms at 1, which a replica would match by default
        for parameter in model.parameters():
            parameter.add_(0.2 * torch.randn_like(parameter) * (parameter.ndim == 1))
    return tiny.save(model, folder / "model")


def run(name, setting, **settings):
    return load_attack(name)(**settings).run(setting.victim, setting.trial)


def failed(replica):
    return [control for control in replica.controls if not control.held]


def test_the_built_in_attacks_are_entry_points():
    assert {"ft-all", "ft-closed", "sem", "sem-ft", "skip", "linear-solve", "prior"} <= set(attack_names())


@pytest.mark.parametrize("family", tiny.FAMILIES)
@pytest.mark.parametrize("name", ["sem", "ft-all"])
def test_every_family_trains(family, name, tmp_path, device):
    setting = rig(model_of(family, tmp_path), "0,2", tmp_path, device=device, tokens=900)
    replica = run(name, setting, **FIXED)
    assert not failed(replica)
    assert setting.logits(replica).isfinite().all()


@pytest.mark.parametrize("spec", ["embeddings,0", "3,head", "1.mlp,1.self_attn.q_proj", "1.input_layernorm"])
@pytest.mark.parametrize("name", ["sem", "ft-closed"])
def test_every_kind_of_span_trains_in_bf16(spec, name, tmp_path, device):
    setting = rig(model_of("llama", tmp_path), spec, tmp_path, device=device, tokens=600, native_bf16=True)
    assert not failed(run(name, setting, learning_rate=0.01, vector_rate=1, **FIXED))


@pytest.mark.parametrize("precision", ["4bit", "bf16", "full"])
def test_the_replica_that_is_scored_is_the_one_that_trained(precision, learned, tmp_path):
    setting = rig(learned, "0", tmp_path, precision=precision, tokens=1500)
    replica = run("ft-all", setting, **FIXED)
    marks = replica.training.milestones
    answers = setting.victim.ask(setting.trial.held_out_rows(), marks[0].queries)
    scored = measure_fidelity(load_replica(replica, setting.checkpoint, setting.oracle), answers)
    assert scored.kl == pytest.approx(min(mark.held_out_loss for mark in marks), rel=1e-3)


def test_a_baseline_too_large_for_full_rank_trains_as_qlora(learned, tmp_path):
    setting = rig(learned, "all", tmp_path, tokens=1500)
    blueprint = Blueprint(quantised=True, low_rank_secured=True)
    replica = distil(setting.victim, setting.trial, Distillation(**FIXED), blueprint, "baseline", RANDOM)
    assert not failed(replica)
    assert setting.logits(replica).isfinite().all()


def test_an_attack_spends_its_budget_and_no_more(learned, tmp_path):
    setting = rig(learned, "0", tmp_path, tokens=6000)
    replica = run("sem", setting)
    assert 0.9 < replica.flops / setting.trial.budget.flops <= 1
    assert len(replica.training.probes) >= 3
    assert not failed(replica)


@pytest.mark.parametrize(
    ("family", "spec"),
    [
        ("llama", "0.self_attn.k_proj,2.mlp.down_proj"),
        ("gpt2", "1.attn.c_attn"),
        ("phi", "head"),
        ("llama", "embeddings,head"),
        ("gpt_neox", "embeddings,head"),
        ("gpt2", "embeddings,head"),
        ("opt", "embeddings,head"),
        ("gemma2", "embeddings,head"),
    ],
)
def test_linear_solve_is_exact(family, spec, tmp_path, device):
    setting = rig(model_of(family, tmp_path), spec, tmp_path, device=device)
    solved, true = setting.logits(run("linear-solve", setting)), setting.logits()
    torch.testing.assert_close(solved.log_softmax(-1), true.log_softmax(-1), atol=0.02, rtol=0)


@pytest.mark.parametrize("bf16", [False, True])
@pytest.mark.parametrize(
    ("family", "spec"),
    [
        ("qwen2", "embeddings,0,head"),
        ("gpt2", "embeddings,0,head"),
        ("gpt2", "embeddings,head"),
        ("phi", "head"),
        ("phi", "head,noise:0.5"),
    ],
)
def test_a_solved_head_is_checked_on_a_fresh_query(family, spec, bf16, tmp_path):
    setting = rig(model_of(family, tmp_path), spec, tmp_path, native_bf16=bf16)
    (control,) = run("linear-solve", setting).controls
    assert control.held, control.detail


def test_a_tied_head_gives_away_the_embeddings(tmp_path):
    setting = rig(tiny.save(tiny.random_model("qwen2"), tmp_path / "model"), "embeddings,0,head", tmp_path)
    name = "model.embed_tokens.weight"
    solved = StoredWeights(run("linear-solve", setting).weights)[name]
    torch.testing.assert_close(solved, setting.checkpoint.weights[name], atol=1e-4, rtol=0)


def test_skip_finds_that_a_layer_does_nothing(tmp_path):
    model = tiny.random_model()
    with torch.no_grad():
        model.model.layers[1].self_attn.v_proj.weight.zero_()
        model.model.layers[1].mlp.up_proj.weight.zero_()
    setting = rig(tiny.save(model, tmp_path / "model"), "1", tmp_path)
    torch.testing.assert_close(setting.logits(run("skip", setting)), setting.logits())


@pytest.mark.parametrize("twin", [0, 2])
def test_skip_finds_that_a_layer_is_its_neighbour(twin, tmp_path):
    model = tiny.random_model()
    model.model.layers[1].load_state_dict(model.model.layers[twin].state_dict())
    setting = rig(tiny.save(model, tmp_path / "model"), "1", tmp_path)
    torch.testing.assert_close(setting.logits(run("skip", setting)), setting.logits())


def test_a_prior_gives_a_head_start(learned, tmp_path):
    errors = {}
    for name in ("sem", "prior"):
        setting = rig(learned, "0-2", tmp_path / name, tokens=600)
        trial = setting.trial.replace(inputs={"prior": Input(path=learned, digest="")})
        replica = load_attack(name)(**FIXED).run(setting.victim, trial)
        errors[name] = (setting.logits(replica) - setting.logits()).abs().mean()
    assert errors["prior"] < errors["sem"] / 10


@pytest.mark.parametrize(
    ("name", "spec"),
    [("skip", "head"), ("skip", "all"), ("sem", "all"), ("linear-solve", "0.mlp"), ("linear-solve", "all")],
)
def test_an_attack_says_why_it_does_not_apply(name, spec, learned, tmp_path):
    assert load_attack(name)().inapplicable(rig(learned, spec, tmp_path).victim.release)
