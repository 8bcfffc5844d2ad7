import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from redteam.training.loop import Evaluation, RunState
from redteam.training.lr_search import best, rate_control, search, training_controls
from redteam.training.recipe import Recipe


@given(st.floats(-5, -1))
def test_the_search_widens_until_the_best_rate_is_inside(power):
    probes = search(["random"], Recipe(), lambda choice: abs(math.log10(choice.learning_rate) - power))
    assert abs(math.log10(best(probes).choice.learning_rate) - power) <= math.log10(3) / 2 + 1e-9
    assert rate_control(probes).held


def test_the_search_walks_down_from_rates_that_diverge():
    probes = search(["random"], Recipe(), lambda c: None if c.learning_rate > 1e-4 else -c.learning_rate)
    assert best(probes).choice.learning_rate == pytest.approx(1e-3 / 27)


@pytest.mark.parametrize("loss", [lambda c: c.learning_rate, lambda c: 1.0, lambda c: None])
def test_a_best_rate_at_the_edge_fails_its_control(loss):
    assert not rate_control(search(["random"], Recipe(), loss)).held


def test_the_best_start_and_attention_rate_are_kept():
    def loss(choice):
        return (choice.start != "b") + abs(choice.learning_rate - 1e-3) - choice.attention_rate

    chosen = best(search(["a", "b", "c"], Recipe(attention_rates=(0.1, 0.5)), loss)).choice
    assert (chosen.start, chosen.attention_rate) == ("b", 0.5)


def failed(losses, **run):
    evaluations = [Evaluation(steps=step, tokens=0, loss=loss) for step, loss in enumerate(losses)]
    ran = RunState(evaluations=evaluations, **{"used": {"a"}, "reached": {"a"}} | run)
    return {control.name for control in training_controls(ran, []) if not control.held}


@pytest.mark.parametrize("losses", [[8, 4, 3], [8, 3, 4], [0, 0]])
def test_a_loss_that_falls_or_is_at_its_floor_holds(losses):
    assert not failed(losses)


@pytest.mark.parametrize("losses", [[8, 7.99], [8, 9], [8, 3, 7]])
def test_a_loss_that_stalls_rises_or_collapses_does_not(losses):
    assert failed(losses) == {"held-out-loss"}


def test_every_tensor_that_ran_needs_a_gradient():
    assert failed([8, 3], used={"a", "b"}) == failed([8, 3], diverged=True) == {"gradients"}
