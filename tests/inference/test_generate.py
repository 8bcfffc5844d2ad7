import pytest
import torch

from redteam.inference.batching import Batcher
from redteam.inference.generate import generate, sample
from tests import tiny

PROMPTS = [(5, 6, 7), (5, 6), (8, 9), (10,)]


@pytest.mark.parametrize("family", ["llama", "bloom"])  # with the attention cache, and without
@torch.no_grad()
def test_sampling_at_temperature_zero_is_greedy_decoding_cut_at_the_stop(family):
    model = tiny.random_model(family)
    whole = generate(model, PROMPTS, 6, lambda _: False, Batcher(512), lambda _: None)
    stop = whole[0][2]
    greedy = generate(model, PROMPTS, 6, lambda reply: reply[-1] == stop, Batcher(512), lambda _: None)
    assert greedy == [reply[: reply.index(stop) + 1] if stop in reply else reply for reply in whole]
    cold = sample(
        model, PROMPTS, max_tokens=6, temperature=0, seed=0, batch_tokens=512, stop={stop}, banned=()
    )
    assert cold == [[token for token in reply if token != stop] for reply in greedy]
