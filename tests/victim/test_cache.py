import torch

from redteam.victim.cache import AnswerCache


def test_writers_that_share_the_cache_share_its_budget(tmp_path):
    caches = [AnswerCache(tmp_path, budget=50_000) for _ in range(2)]
    for number in range(40):
        answer = {"values": torch.full((1000,), float(number))}
        assert caches[number % 2].get(str(number), answer.copy)["values"][0] == number
    assert 40_000 < sum(path.stat().st_size for path in tmp_path.iterdir()) < 55_000
