import pytest
import torch

from redteam.inference.spans import run_span
from redteam.plugin.attack import load_attack
from redteam.release.forward import final_hidden, head_logits
from redteam.release.partition import Span
from redteam.solving.head import solve_head
from redteam.solving.uncapped import Uncapped
from redteam.victim.adapter import VictimAdapter
from tests import tiny
from tests.rig import TOKENS, rig

PROJECTED = {"word_embed_proj_dim": 16}
SEVEN = {"num_hidden_layers": 7}


def model_of(family, **changes):
    model = tiny.random_model(family, **changes)
    with torch.no_grad():  # biases start at 0 and norms at 1, which a replica would match by default
        for parameter in model.parameters():
            parameter.add_(0.2 * torch.randn_like(parameter) * (parameter.ndim == 1))
    return model


def setting_of(model, spec, folder, dtype=torch.float32, **options):
    setting = rig(tiny.save(model.to(dtype), folder / "model"), spec, folder, **options)
    setting.oracle.dtype = dtype  # a CPU would otherwise run the victim in float32
    return setting


def with_head(model, solved):
    for name, tensor in solved.tensors.items():
        path, _, leaf = name.rpartition(".")
        setattr(model.get_submodule(path), leaf, torch.nn.Parameter(tensor))
    return model


@torch.no_grad()
def relative_error(model, solved):
    """Of the logits on text, with the solved head on top of the true layers."""
    true = model.float()(input_ids=TOKENS).logits
    given = with_head(model, solved)(input_ids=TOKENS).logits
    return ((given - true).var(-1).mean() / true.var(-1).mean()).sqrt()


@torch.no_grad()
def outside_span(model, solved):
    """The part of text's logits that no square matrix between the solved norm and head could give."""
    true = model.float()(input_ids=TOKENS).logits.flatten(0, 1)
    return (head_logits(model, hidden_states(with_head(model, solved), true)) - true).norm() / true.norm()


def hidden_states(model, logits):
    head = model.get_output_embeddings()
    outputs = Uncapped(model)(logits) - (0 if head.bias is None else head.bias)
    return outputs @ torch.linalg.pinv(head.weight.double(), rtol=1e-6).T.float()


def changed_input(setting, change):
    class Guarded(VictimAdapter):
        def span_output(self, span, activations):
            return super().span_output(span, change(activations))

    return Guarded(setting.oracle, setting.checkpoint, setting.trial.budget.queries)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("family", "changes", "spec"),
    [
        ("llama", {}, "1-3,head"),
        ("phi", {}, "1-3,head"),
        ("gpt2", {}, "embeddings,1-3,head"),
        ("gemma2", {"final_logit_softcapping": 5.0}, "embeddings,1-3,head"),
        ("opt", PROJECTED, "embeddings,1-3,head"),
        ("gpt2", SEVEN, "sap"),
        ("gemma2", SEVEN, "sap"),
        ("opt", SEVEN | PROJECTED, "sap"),
    ],
)
def test_the_head_is_solved_behind_layers(family, changes, spec, dtype, tmp_path):
    model = model_of(family, **changes)
    setting = setting_of(model, spec, tmp_path, dtype)
    solved = solve_head(setting.victim, setting.trial)
    assert (solved.solution.kind, solved.solution.tensors) == ("exact", tuple(solved.tensors))
    assert ("lm_head.weight" in solved.tensors) == (spec != "sap")
    limit = 1e-4 if dtype == torch.float32 else 0.01
    assert solved.solution.error < limit
    assert relative_error(model, solved) < limit


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_uneven_gains_and_a_large_shared_logit_do_not_spoil_an_exact_solution(dtype, tmp_path):
    """Trained GPT-2 has both."""
    model = model_of("gpt_neox")
    model.gpt_neox.final_layer_norm.weight.data[:3] = torch.tensor([0, 0.004, 8])
    model.get_output_embeddings().weight.data += 0.5 * torch.randn(32)
    setting = setting_of(model, "1-3,head", tmp_path, dtype)
    solved = solve_head(setting.victim, setting.trial)
    assert solved.solution.kind == "exact"
    assert relative_error(model, solved) < (1e-4 if dtype == torch.float32 else 0.02)


def test_a_logit_scale_is_undone(tmp_path, monkeypatch):
    monkeypatch.setitem(tiny.FAMILIES, "cohere", {"logit_scale": 0.25})
    model = model_of("cohere")
    setting = setting_of(model, "embeddings,2-3,head", tmp_path)
    assert relative_error(model, solve_head(setting.victim, setting.trial)) < 1e-4


def test_a_public_head_is_left_alone(tmp_path):
    setting = setting_of(model_of("llama"), "3", tmp_path)
    assert solve_head(setting.victim, setting.trial) is None
    assert setting.victim.queries_used == 0


@pytest.mark.parametrize(
    "change",
    [lambda x: x.clamp(-4, 4), lambda x: x * torch.inf, torch.zeros_like],
    ids=["clamp", "overflow", "silence"],
)
@pytest.mark.parametrize("family", ["llama", "gpt_neox"])
def test_a_guarded_input_still_loses_the_subspace(family, change, tmp_path):
    model = model_of(family)
    setting = setting_of(model, "1-3,head", tmp_path)
    solved = solve_head(changed_input(setting, change), setting.trial)
    assert (solved.solution.kind, solved.solution.tensors) == ("subspace", ("lm_head.weight",))
    assert solved.solution.error < 1e-4
    assert outside_span(model, solved) < 1e-4


@pytest.mark.parametrize(("size", "kind"), [(1, "exact"), (1000, "subspace")])
def test_float16_hides_at_most_a_square_matrix(size, kind, tmp_path):
    """It keeps a probe from being loud only beside layers whose own outputs are large."""
    model = model_of("llama")
    model.model.layers[3].mlp.down_proj.weight.data *= size
    setting = setting_of(model, "1-3,head", tmp_path, torch.float16)
    solved = solve_head(setting.victim, setting.trial)
    assert solved.solution.kind == kind
    assert outside_span(model, solved) < 0.01


@pytest.mark.parametrize("quiet", [False, True])
def test_post_norm_is_not_called_exact(quiet, tmp_path):
    """With quiet layers, the span is nearly a norm and a matrix, and the head has no norm to match it."""
    model = model_of("opt", do_layer_norm_before=False, init_std=0.001 if quiet else 0.15)
    setting = setting_of(model, "embeddings,3,head", tmp_path)
    solved = solve_head(setting.victim, setting.trial)
    assert solved.solution.kind == "subspace"
    assert solved.solution.error < 1e-3


def test_probes_that_fit_another_head_are_not_believed(tmp_path):
    """The decoy has the true head's span, so only the norm's radius gives it away."""
    setting = setting_of(model_of("llama"), "1-3,head", tmp_path)

    class Decoy(VictimAdapter):
        def span_output(self, span, activations):
            return (super().span_output(span, activations)[0] / 2,)

    victim = Decoy(setting.oracle, setting.checkpoint, setting.trial.budget.queries)
    assert solve_head(victim, setting.trial).solution.kind == "subspace"


@pytest.mark.parametrize(
    ("family", "changes", "dtype", "spec", "limit"),
    [
        ("opt", PROJECTED, torch.float32, "all", 1e-4),
        ("llama", {}, torch.bfloat16, "all", 0.01),
        ("llama", {}, torch.float32, "all,noise:0.1", 0.1),
    ],
)
def test_logits_alone_give_the_span(family, changes, dtype, spec, limit, tmp_path):
    model = model_of(family, **changes)
    setting = setting_of(model, spec, tmp_path, dtype)
    solved = solve_head(setting.victim, setting.trial)
    assert outside_span(model, solved) < limit
    assert 0 < solved.flops <= 0.05 * setting.trial.budget.flops


def test_a_public_matrix_behind_a_clamp_gives_only_a_start(tmp_path):
    setting = setting_of(model_of("qwen2", **SEVEN), "sap", tmp_path)
    solved = solve_head(changed_input(setting, lambda x: x.clamp(-4, 4)), setting.trial)
    assert (solved.solution.kind, solved.solution.tensors) == ("start", ())
    assert {name: tensor.tolist() for name, tensor in solved.tensors.items()} == {
        "model.norm.weight": [1] * 32
    }


@pytest.mark.parametrize("family", ["qwen2", "phi", "gpt2", "gemma2"])
def test_with_everything_secured_a_square_matrix_is_left(family, tmp_path):
    model = model_of(family)
    setting = setting_of(model, "all", tmp_path)
    solved = solve_head(setting.victim, setting.trial)
    assert (solved.solution.kind, solved.solution.error < 1e-4) == ("subspace", True)
    tokens = torch.tensor(tiny.tokenizer()(tiny.texts(4, keys=tiny.KEYS, facts=12))["input_ids"])
    with torch.no_grad():
        true = model(input_ids=tokens).logits.flatten(0, 1)
        with_head(model, solved)
        wanted, hidden = hidden_states(model, true), final_hidden(model, tokens).flatten(0, 1)
        square = torch.linalg.lstsq(hidden, wanted).solution
        torch.testing.assert_close(head_logits(model, hidden @ square), true, atol=2e-3, rtol=0)
    assert 0.5 < wanted.square().mean().sqrt() < 3


def test_a_subspace_starts_from_what_enters_a_thin_span(tmp_path):
    model = model_of("llama")
    setting = setting_of(model, "3,head", tmp_path)
    solved = solve_head(changed_input(setting, torch.zeros_like), setting.trial)
    architecture = setting.victim.architecture
    with torch.no_grad():
        true = model(input_ids=TOKENS).logits.flatten(0, 1)
        entering = run_span(model, architecture, Span(first=3, last=3), TOKENS).entering
        with_head(model, solved)
        (hidden,) = run_span(model, architecture, Span(first=4, last=4), TOKENS, entering).leaving
        assert (head_logits(model, hidden.flatten(0, 1)) - true).norm() < 0.7 * true.norm()


def test_a_vocabulary_no_larger_than_the_width_says_nothing(tmp_path):
    model = model_of("llama", hidden_size=len(tiny.WORDS) + 1, num_hidden_layers=1)
    setting = setting_of(model, "all", tmp_path)
    assert solve_head(setting.victim, setting.trial).solution.error == 1


@pytest.mark.parametrize(("spec", "limit"), [("embeddings,5-6,head,noise:0.5", 0.1), ("sap-dp", 0.03)])
def test_noise_is_averaged_down_within_the_allowance(spec, limit, tmp_path):
    model = model_of("qwen2", **SEVEN)
    setting = setting_of(model, spec, tmp_path, tokens=6000)
    solved = solve_head(setting.victim, setting.trial)
    assert solved.solution.kind == "exact"
    assert relative_error(model, solved) < limit
    assert solved.solution.error < 0.2  # noise alone would make it about 0.7
    assert setting.victim.queries_used <= setting.trial.budget.queries / 4
    assert 0 < solved.flops <= 0.05 * setting.trial.budget.flops


def test_noise_that_the_queries_cannot_wear_down_fails_the_control(tmp_path):
    setting = setting_of(model_of("llama"), "head,noise:20", tmp_path)
    victim = VictimAdapter(setting.oracle, setting.checkpoint, 40)
    replica = load_attack("linear-solve")().run(victim, setting.trial)
    assert [control.held for control in replica.controls] == [False]


def test_a_head_behind_layers_is_recorded_and_needs_no_control(tmp_path):
    setting = setting_of(model_of("llama"), "1-3,head", tmp_path)
    attack = load_attack("linear-solve")()
    assert attack.inapplicable(setting.victim.release) is None
    replica = attack.run(changed_input(setting, lambda x: x.clamp(-4, 4)), setting.trial)
    assert (replica.controls, replica.solutions[0].kind, replica.flops > 0) == ((), "subspace", True)
    assert setting.logits(replica).isfinite().all()
