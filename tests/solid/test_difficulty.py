import copy

import pytest
import torch

from redteam.data.tokens import TokenRow
from redteam.errors import RedteamError
from redteam.hardware import detect
from redteam.records import derive_seed
from redteam.release.checkpoint import open_checkpoint
from redteam.solid.difficulty import difficulty, measure_curve, required_choice, thinned
from redteam.solid.layerwise import NOISE, LayerwiseModel, Sample, measure_amplification
from redteam.solid.results import DD_SEEDS, Curve, Difficulty
from redteam.training.replica import RandomInit
from tests import tiny
from tests.rig import TOKENS

ROWS = [TokenRow(TOKENS[0].tolist()), TokenRow(TOKENS[1, :9].tolist(), 4), TokenRow(TOKENS[2, :3].tolist())]


def measured_layerwise(folder, family="llama", device="cpu", **hardware):
    model = tiny.random_model(family, num_hidden_layers=3)
    checkpoint = open_checkpoint(tiny.save(model, folder), "all")
    machine = detect(device).replace(**hardware)
    return model, checkpoint, LayerwiseModel(checkpoint, Sample(source="test", rows=ROWS), machine)


@torch.no_grad()
def plain_loss(model, weights):
    """transformers' own loss, a row at a time, on a copy of the model with these weights."""
    model = copy.deepcopy(model)
    for name in weights:
        model.state_dict()[name].copy_(weights[name])
    total = count = 0
    for row in ROWS:
        tokens, start = torch.tensor([row.tokens]), max(1, row.answer_start)
        labels = tokens.masked_fill(torch.arange(tokens.shape[1]) < start, -100)
        total += model(input_ids=tokens, labels=labels).loss.item() * (len(row.tokens) - start)
        count += len(row.tokens) - start
    return total / count


@pytest.mark.parametrize("family", ["llama", "gpt2", "opt", "gemma2", "mixtral"])
def test_the_curve_is_the_loss_of_each_model_rebuilt_whole(family, device, tmp_path):
    model, checkpoint, layerwise = measured_layerwise(tmp_path, family, device)
    curve = measure_curve(layerwise, 0.05, beyond={1, 2, 3})
    assert curve.victim_loss == pytest.approx(plain_loss(model, {}), rel=1e-4)
    for spec, dd in {"all": curve.everything, "bottom:2": curve.bottom[2], "0-2": curve.bottom[3]}.items():
        release = checkpoint.release.under(spec)
        fresh = RandomInit(release.architecture, release.partition.tensors, DD_SEEDS[1])
        assert dd.by_seed[1] == pytest.approx(plain_loss(model, fresh), rel=1e-4)
        assert dd.mean == pytest.approx(sum(dd.by_seed) / 3)
        assert len(set(dd.by_seed)) == 3


def test_a_model_too_large_for_memory_gives_the_same_curve(tmp_path):
    _, checkpoint, resident = measured_layerwise(tmp_path / "resident")
    *_, streamed = measured_layerwise(tmp_path / "streamed", memory=1)
    assert all(parameter.is_meta for parameter in streamed._model.model.layers.parameters())
    curve = measure_curve(streamed, 0.05, {1, 2, 3})
    assert curve == measure_curve(resident, 0.05, {1, 2, 3})
    assert difficulty(streamed, checkpoint.release.under("bottom:2").partition.tensors) == curve.bottom[2]


@torch.no_grad()
def test_amplification_is_the_change_in_each_layers_output(device, tmp_path):
    model, _, layerwise = measured_layerwise(tmp_path, device=device)
    changes = []
    for seed in DD_SEEDS:
        noisy = copy.deepcopy(model)
        for name, weight in noisy.model.layers[0].named_parameters("model.layers.0"):
            random = torch.Generator().manual_seed(derive_seed("amplification", seed, name))
            weight += NOISE * torch.randn(weight.shape, generator=random) * (weight.ndim > 1)
        for row in ROWS:
            a, b = (m(torch.tensor([row.tokens]), output_hidden_states=True) for m in (model, noisy))
            changes.append([(a.hidden_states[n] - b.hidden_states[n]).norm() for n in (1, 2)])
    measured = [layer.norm for layer in measure_amplification(layerwise).layers]
    assert len(measured) == 3
    assert measured[:2] == pytest.approx(torch.tensor(changes).mean(dim=0).tolist(), rel=1e-3)


def curve_of(*means):
    everything, *bottom = (Difficulty(mean=mean, error=0, by_seed=[mean]) for mean in (10, *means))
    return Curve(epsilon=0.05, victim_loss=1, everything=everything, bottom=dict(enumerate(bottom, 1)))


def test_solid_takes_the_first_set_within_epsilon_even_if_dd_falls_again():
    assert required_choice(curve_of(9.4, 9.5, 8, 12)) == 2
    with pytest.raises(RedteamError, match="SOLID chooses nothing"):
        required_choice(curve_of(9.4, 9))


def test_a_thinned_curve_keeps_the_small_sets_and_the_largest():
    assert thinned(30) == {1, 2, 3, 4, 6, 8, 12, 16, 24, 30}
    assert thinned(1) == {1}
