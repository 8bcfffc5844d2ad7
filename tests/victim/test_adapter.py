import pytest
import torch

from redteam import RedteamError
from redteam.data.tokens import TokenRow
from redteam.plugin.results import Blueprint
from redteam.release.partition import Span
from redteam.training.replica import TrainableReplica
from redteam.training.warm_start import NeighbourLayers
from redteam.victim import cache
from tests import tiny
from tests.rig import TOKENS, rig

ROWS = [TokenRow(row) for row in TOKENS.tolist()]


@pytest.fixture
def llama(tmp_path):
    return tiny.save(tiny.random_model(), tmp_path / "model")


@pytest.mark.parametrize(
    ("family", "spec"),
    [("llama", "0,2.mlp,head"), ("gpt2", "embeddings,1,head"), ("mixtral", "1"), ("gemma", "all")],
)
@pytest.mark.parametrize("blueprint", [Blueprint(), Blueprint(public="lora", quantised=True)])
def test_no_secured_weight_reaches_an_attack(family, spec, blueprint, tmp_path):
    """Two victims that differ in every secured weight give bit-identical replicas to start from."""
    model = tiny.random_model(family)
    first = rig(tiny.save(model, tmp_path / "a"), spec, tmp_path / "rig-a")
    secured = first.victim.partition.tensors
    with torch.no_grad():
        for name in secured:
            model.get_parameter(name).add_(1)
    second = rig(tiny.save(model, tmp_path / "b"), spec, tmp_path / "rig-b")
    assert not torch.equal(first.logits(), second.logits())

    states = []
    for _, _, victim, trial in (first, second):
        assert set(victim.public_weights) == set(victim.architecture.tensors) - set(secured)
        with pytest.raises(KeyError):
            victim.public_weights[secured[0]]
        replica = TrainableReplica(victim, trial, blueprint)
        replica.reset(NeighbourLayers(victim, "above", silenced=False))
        states.append(replica.model.state_dict())
    assert states[0].keys() == states[1].keys()
    assert all(torch.equal(states[0][name], states[1][name]) for name in states[0])


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_answers_are_the_models_own(family, tmp_path, device):
    model = tiny.random_model(family)
    victim = rig(tiny.save(model, tmp_path / "model"), "1-2", tmp_path, device=device).victim
    with torch.no_grad():
        true = model(input_ids=TOKENS, output_hidden_states=True)
    answers, (span,) = victim.ask(ROWS), victim.partition.spans
    close = {"atol": 1e-3, "rtol": 1e-3, "check_device": False}
    torch.testing.assert_close(torch.cat(list(answers.logits(range(3)))), true.logits.flatten(0, 1), **close)
    entering, (leaving,) = answers.crossing(range(3), span)
    torch.testing.assert_close(entering, true.hidden_states[1], **close)
    torch.testing.assert_close(leaving, true.hidden_states[3], **close)
    torch.testing.assert_close(victim.span_output(span, entering)[0], leaving, **close)


@pytest.mark.parametrize("family", ["llama", "mistral", "gpt2", "opt"])
def test_greedy_text_is_the_models_own(family, tmp_path):
    model = tiny.random_model(family)
    victim = rig(tiny.save(model, tmp_path / "model"), "0", tmp_path).victim
    expected = model.generate(TOKENS[:, :4], max_new_tokens=10, do_sample=False, suppress_tokens=[0])
    assert victim.generate(TOKENS[:, :4].tolist(), 10, banned=[0]) == expected[:, 4:].tolist()


def test_activations_inside_a_span_or_behind_the_head_are_not_visible(llama, tmp_path):
    victim = rig(llama, "2-3,head", tmp_path).victim
    answers, (span,) = victim.ask(ROWS), victim.partition.spans
    entering, leaving = answers.crossing([0], span)
    assert leaving == ()
    assert victim.span_output(span, entering)[0].shape[-1] == len(tiny.WORDS)
    for peek in (
        lambda: answers.crossing([0], Span(first=2, last=2)),
        lambda: victim.span_output(Span(first=2, last=3), entering),
        lambda: victim.projection_output("model.layers.2.self_attn.k_proj", entering),
    ):
        with pytest.raises(RedteamError, match="customer's side"):
            peek()


def test_queries_are_charged_even_when_cached_and_end_with_the_budget(llama, tmp_path):
    victim = rig(llama, "0", tmp_path).victim
    for asked in (3, 6):
        answers = victim.ask(ROWS)
        assert torch.equal(next(answers.logits([1])), next(answers.logits([1])))
        assert victim.queries_used == asked
    with pytest.raises(IndexError):
        next(victim.ask(ROWS, 2).logits([2]))
    with pytest.raises(RedteamError, match="budget"):
        victim.ask(ROWS * 1000)


def test_answers_are_the_same_cached_uncached_and_streamed(llama, tmp_path, monkeypatch):
    def answer(victim):
        return torch.cat(list(victim.ask(ROWS).logits(range(3))))

    resident = rig(llama, "0", tmp_path / "a").victim
    fresh, cached = answer(resident), answer(resident)
    monkeypatch.setattr(cache, "DISK_SHARE", 0)
    tight = rig(llama, "0", tmp_path / "b", memory=1)
    assert torch.equal(answer(tight.victim), fresh)
    assert torch.equal(cached, fresh)
    assert all(parameter.is_meta for parameter in tight.oracle.model.model.layers.parameters())
    assert list((tmp_path / "a" / "answers").iterdir())
    assert not list((tmp_path / "b" / "answers").iterdir())


def test_the_victim_runs_at_its_shipped_precision(tmp_path):
    folder = tiny.save(tiny.random_model().to(torch.bfloat16), tmp_path / "model")
    assert rig(folder, "0", tmp_path, native_bf16=True).oracle.model.dtype == torch.bfloat16
