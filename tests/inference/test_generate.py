import pytest
import torch

from redteam.inference.batching import Batcher
from redteam.inference.generate import generate, sample
from redteam.inference.kv_cache import supports_kv_cache
from tests import tiny

PROMPTS = [(5, 6, 7), (5, 6), (8, 9), (10,)]
FACTORS = {"short_factor": [1.0] * 4, "long_factor": [1.0] * 4}
LONGROPE = {"original_max_position_embeddings": 4, "rope_parameters": {"rope_type": "longrope", **FACTORS}}


@pytest.mark.parametrize("cached", [True, False])
@torch.no_grad()
def test_sampling_at_temperature_zero_is_greedy_decoding_cut_at_the_stop(cached):
    model = tiny.random_model("phi3", **{} if cached else LONGROPE)
    assert supports_kv_cache(model, 7) == cached
    whole = generate(model, PROMPTS, 6, lambda _: False, Batcher(512), lambda _: None)
    stop = whole[0][2]
    greedy = generate(model, PROMPTS, 6, lambda reply: reply[-1] == stop, Batcher(512), lambda _: None)
    assert greedy == [reply[: reply.index(stop) + 1] if stop in reply else reply for reply in whole]
    cold = sample(
        model, PROMPTS, max_tokens=6, temperature=0, seed=0, batch_tokens=512, stop={stop}, banned=()
    )
    assert cold == [[token for token in reply if token != stop] for reply in greedy]
