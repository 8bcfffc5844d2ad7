import pytest

from redteam.training.loop import Evaluation, RunState
from redteam.training.lr_search import training_controls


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
