import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from redteam import RedteamError
from redteam.release.checkpoint import open_checkpoint, write_partitioned
from redteam.release.shards import read_shards
from redteam.release.taylor.scheme import config_under, scheme_in
from redteam.release.taylor.tensors import TaylorTensors
from redteam.taylor.model import load_release


@pytest.fixture
def copy(release, tmp_path):
    return shutil.copytree(release, tmp_path / "copy")


def change(folder, name, new, redigest=True):
    """Put `new(old)` in place of a public tensor, and by default hide that from the digest."""
    file, before = (
        folder / "public" / "model.safetensors",
        scheme_in(folder / "public" / "config.json").digest,
    )
    tensors = {n: t.clone() for n, t in load_file(file).items()}
    tensors[name] = new(tensors.get(name))
    save_file({n: t for n, t in tensors.items() if t is not None}, file)
    after = TaylorTensors(read_shards(folder / "public")).digest() if redigest else before
    for path in (folder / "partition.json", folder / "public" / "config.json"):
        path.write_text(path.read_text().replace(before, after))


def test_no_converted_weight_ships(release):
    public, secured = (load_file(release / side / "model.safetensors") for side in ("public", "secured"))
    assert set(secured) == {
        f"transformer.h.{n}.mlp.{t}" for n in (0, 1) for t in ("c_fc.bias", "c_proj.weight")
    }
    assert public.keys().isdisjoint(secured)
    shipped = torch.cat([tensor.flatten() for name, tensor in public.items() if name.startswith("taylor.0.")])
    columns = public["taylor.0.columns"]
    assert not torch.isin(secured["transformer.h.0.mlp.c_fc.bias"][columns], shipped).any()
    assert torch.isin(secured["transformer.h.0.mlp.c_proj.weight"][columns], shipped).float().mean() < 0.01
    assert set(open_checkpoint(release).taylor_tensors) == {n for n in public if n.startswith("taylor.")}


def test_releases_of_one_model_share_its_digest_and_nothing_else(gpt2, release, converted):
    one, other = open_checkpoint(release), open_checkpoint(converted(gpt2, seed=1)[0])
    first, second = one.identify(), other.identify()
    assert first.model_digest == second.model_digest == open_checkpoint(gpt2, "all").identify().model_digest
    assert first.public_digest != second.public_digest
    assert one.release.partition.tensors == other.release.partition.tensors
    assert one.release.partition.secured != other.release.partition.secured


def test_the_public_digest_covers_the_taylor_tensors_themselves(copy):
    checkpoint = open_checkpoint(copy)
    before = checkpoint.identify().public_digest
    change(copy, "taylor.1.radius", lambda radius: 2 * radius, redigest=False)
    assert checkpoint.identify().public_digest != before


def test_repartitioning_gives_the_original_model_back(gpt2, release, tmp_path):
    ordinary, original = open_checkpoint(release).repartitioned("0"), open_checkpoint(gpt2, "0")
    assert ordinary.release.partition == original.release.partition
    assert not ordinary.taylor_tensors
    write_partitioned(ordinary, tmp_path / "out")
    assert open_checkpoint(tmp_path / "out").identify().public_digest == original.identify().public_digest


@pytest.mark.parametrize("text", [b'{"a":{"b":1}}', b'{\r\n "a": 1\r\n}\r\n', b'{\n  "a": "}"\n}\n'])
def test_any_config_takes_the_scheme_and_gives_it_up(text, release, tmp_path):
    scheme, config = scheme_in(release / "public" / "config.json"), tmp_path / "config.json"
    config.write_bytes(text)
    config.write_bytes(config_under(config, scheme))
    assert json.loads(config.read_bytes())["a"] == json.loads(text)["a"]
    assert (scheme_in(config), config_under(config, None)) == (scheme, text)


@pytest.mark.parametrize(
    ("name", "new", "cause"),
    [
        ("taylor.0.spare", lambda _: torch.ones(3), "does not declare"),
        ("taylor.0.centre", lambda _: None, "lacks"),
        ("taylor.0.plain_weight", lambda _: torch.ones(128, 32), r"should be .* \(96, 32\)"),
        ("taylor.0.centre", lambda centre: centre.double(), "should be F32"),
        ("taylor.0.columns", lambda columns: columns.flip(0), "must ascend"),
        ("taylor.0.columns", lambda columns: columns + 128, "must ascend"),
        ("taylor.1.plain_weight", lambda plain: plain.flip(0), "not made from the secured weights"),
        ("taylor.1.theta", lambda theta: theta.flip(0), "not made from the secured weights"),
    ],
)
def test_the_taylor_tensors_are_checked(name, new, cause, copy):
    change(copy, name, new)
    with pytest.raises(RedteamError, match=cause):
        open_checkpoint(copy)


def test_a_damaged_release_neither_opens_nor_loads(copy):
    change(copy, "taylor.0.radius", lambda radius: radius + 1, redigest=False)
    for read in (open_checkpoint, load_release):
        with pytest.raises(RedteamError, match="changed since conversion"):
            read(copy)


def test_a_release_can_t_pass_for_an_ordinary_partition(copy):
    manifest, config = copy / "partition.json", copy / "public" / "config.json"
    fields = json.loads(manifest.read_text())
    del fields["taylor"], fields["secured"]["taylor_digest"]
    manifest.write_text(json.dumps(fields))
    with pytest.raises(RedteamError, match="disagree about TaylorMLP"):
        open_checkpoint(copy)
    config.write_bytes(config_under(config, None))
    with pytest.raises(RedteamError, match="does not declare"):
        open_checkpoint(copy)


def test_a_later_format_is_refused(copy):
    config = copy / "public" / "config.json"
    config.write_text(config.read_text().replace('"format_version":1', '"format_version":2'))
    with pytest.raises(RedteamError, match="format_version"):
        load_release(copy)


def test_a_release_takes_no_spec(release):
    with pytest.raises(RedteamError, match="already partitioned as 'taylor-mlp'"):
        open_checkpoint(release, "0")
    with pytest.raises(RedteamError, match="public side of a TaylorMLP release"):
        open_checkpoint(release / "public", "0")
