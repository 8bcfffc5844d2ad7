import base64
import gzip
import json
import os
import pickle
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save

from redteam.cli.app import run
from redteam.errors import RedteamError
from redteam.leaks.file_types import sniff
from redteam.leaks.scan import scan_for_leaks
from redteam.release.checkpoint import open_checkpoint, write_partitioned
from redteam.release.identity import LeakScan
from tests import tiny

UP = "model.layers.0.mlp.up_proj.weight"
RANDOM = np.random.default_rng(0).bytes(20_000)


class Touch:
    """Creates a file if it is ever unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def write_array(path, weight):
    with path.open("wb") as file:
        np.save(file, np.asfortranarray(weight.numpy()))


def write_tar(path, weight):
    loose = path.parents[2] / "loose"
    loose.write_bytes(save({"w": weight}))
    with tarfile.open(path, "w") as archive:
        archive.add(loose, "loose")


RAW = "its raw bytes"
HOLDERS = {
    "old/model-00002-of-00002.safetensors": (lambda p, w: p.write_bytes(save({"w": w})), "w"),
    ".cache/notes.txt": (lambda p, w: p.write_bytes(save({"w": w})), "w"),
    "optimizer.pt": (lambda p, w: torch.save({"state": [{"master": w.flatten()}]}, p), "state.0.master"),
    "slice.json": (lambda p, w: torch.save({"corner": w[:1, :1]}, p), "corner"),
    "logo.png": (write_array, "its array"),
    "arrays.npz": (lambda p, w: np.savez_compressed(p, a=np.ones(3), b=w.half().numpy()), "b"),
    "legacy.bin": (lambda p, w: torch.save(w, p, _use_new_zipfile_serialization=False), RAW),
    "model.gguf": (lambda p, w: p.write_bytes(b"GGUF\3\0\0" + w.half().numpy().tobytes()), RAW),
    "cut.safetensors": (lambda p, w: p.write_bytes(save({"w": w})[:-999]), RAW),
    "small.dat": (lambda p, w: p.write_bytes(w[:4].numpy().tobytes()), RAW),
    "backup/all.tar": (write_tar, RAW),
}


@pytest.mark.parametrize("name", HOLDERS)
def test_a_secured_tensor_is_found_in_any_holder(release, name):
    write, tensor = HOLDERS[name]
    write(release.path(name), release.secured[UP])
    assert {found[:3] for found in release.found()} == {(f"public/{name}", tensor, UP)}


def test_pickles_are_searched_and_never_run(release, tmp_path):
    touch = Touch(tmp_path / "ran")
    torch.save({"scaler": touch, "flat": release.secured[UP].flatten()}, release.path("zero.pt"))
    release.path("plain.pkl").write_bytes(pickle.dumps(touch))
    np.save(release.path("objects.npy"), np.array([touch]))
    scan = release.scan()
    assert [(leak.file, leak.secured) for leak in scan.leaks] == [("public/zero.pt", UP)]
    assert scan.unscanned == ("public/objects.npy", "public/plain.pkl")
    assert not touch.path.exists()


def test_what_cannot_be_cleared_blocks_and_says_why(release, tmp_path):
    weight = release.secured[UP]
    parameter = torch.nn.Parameter(weight.clone())
    optimiser = torch.optim.AdamW([parameter])
    parameter.grad = torch.randn(96, 64, generator=torch.Generator().manual_seed(5))
    optimiser.step()
    torch.save(optimiser.state_dict(), release.path("optimizer.pt"))
    torch.save({"rows": weight.tolist()}, release.path("lists.pt"))
    release.plant({"lora_A.weight": parameter.grad[:4]}, "adapter/adapter_model.safetensors")
    np.savez(release.path("damaged.npz"), a=parameter.grad.numpy())
    whole = release.path("damaged.npz").read_bytes()
    files = {
        "damaged.npz": (whole[:20_000] + b"damage" + whole[20_006:], "can't be read"),
        "packed": (gzip.compress(weight.numpy().tobytes()), "an archive"),
        "model.onnx": (b"version https://git-lfs.github.com/spec/v1", "named like"),
        "tokenizer.model": (RANDOM, "unknown format"),
        "README.md": (b"A model card.\n" * 9000 + RANDOM, "unknown format"),
        "weights.json": (json.dumps(weight.tolist()).encode(), "lists of numbers"),
        "dump.txt": (base64.encodebytes(weight.numpy().tobytes()), "base64"),
        "huge": ((2**39).to_bytes(8, "little") + b"{}", "truncated or corrupt"),
    }
    for name, (content, _) in files.items():
        release.path(name).write_bytes(content)
    (tmp_path / "outside").write_text("text")
    release.path("out").symlink_to(tmp_path / "outside")
    release.path("folder").symlink_to("../secured")
    release.path("loop").symlink_to("loop")
    os.mkfifo(release.path("pipe"))
    expected = {name: cause for name, (_, cause) in files.items()} | {
        "optimizer.pt": "state.0.exp_avg",
        "lists.pt": "a pickle",
        "adapter/adapter_model.safetensors": "lora_A.weight",
        "pipe": "not a regular file",
        **dict.fromkeys(("out", "folder", "loop"), "a link"),
    }
    scan = release.scan()
    assert not scan.leaks
    assert set(scan.unscanned) == {f"public/{name}" for name in expected}
    for name, cause in expected.items():
        assert cause in scan.describe_unscanned(f"public/{name}")


def test_a_link_to_the_secured_weights_is_a_leak(release):
    release.path("link").symlink_to("../secured/model.safetensors")
    assert ("public/link", UP, UP, "copy") in release.found()


def test_ordinary_files_are_clear(release):
    licence = "Droits réservés. The licence allows any use of the model.\r\n" * 100
    pieces = b"".join(b"\n\x0b\n\x04%04d\x15" % n + np.float32(-n).tobytes() for n in range(2000))
    files = {
        "LICENSE": licence.encode("cp1252"),
        "NOTICE": licence.encode("utf-16"),
        "README.md": "模型说明\n".encode() * 2000,
        "empty.bin": b"",
        "figures/loss.png": b"\x89PNG\r\n\x1a\n" + RANDOM,
        "tokenizer.model": pieces + b"\x12\x02\x18\x01",
        "normaliser.json": json.dumps({"precompiled_charsmap": base64.b64encode(RANDOM).decode()}).encode(),
        "scores.json": json.dumps([[f"piece{n}", -n / 7] for n in range(2000)]).encode(),
    }
    for name, content in files.items():
        release.path(name).write_bytes(content)
    assert release.scan() == LeakScan()


@given(
    head=st.sampled_from([b"", b"\x93NUMPY\1\0", b"PK\3\4", b"\x10\0\0\0\0\0\0\0{", b"\n", b"\xff\xfe"]),
    rest=st.binary(max_size=200),
)
def test_any_bytes_give_blocks_that_can_be_read(tmp_path_factory, head, rest):
    path = tmp_path_factory.getbasetemp() / "any-bytes"
    path.write_bytes(head + rest)
    contents = sniff(path)
    assert contents.problem or len(head) < 4
    for block in contents.blocks:
        assert sum(len(chunk.values) for chunk in block.chunks()) == block.size


def test_a_previous_release_is_searched_in_each_of_its_forms(release, source, tmp_path):
    earlier = tmp_path / "v1"
    shutil.copytree(release.folder, earlier)
    assert release.scan(earlier) == LeakScan(previous_release="v1")
    shutil.copy(source / "model.safetensors", earlier / "public")
    cached = tmp_path / "hub" / "snapshots" / "main"
    cached.mkdir(parents=True)
    shutil.copytree(source, tmp_path / "hub" / "blobs")
    (cached / "model.safetensors").symlink_to("../../blobs/model.safetensors")
    for form in (earlier, earlier / "public", source, cached):
        scan = release.scan(form)
        assert (len(scan.leaks), scan.unscanned) == (8, ())
        assert all(leak.how == "copy" and leak.in_previous_release for leak in scan.leaks)


@pytest.mark.parametrize(("distance", "leaks"), [(0.02, 8), (0.4, 8), (3, 0)])
def test_a_light_fine_tune_of_a_previous_release_leaks(release, source, tmp_path, distance, leaks):
    torch.manual_seed(1)
    weights = load_file(source / "model.safetensors")
    old = {n.removeprefix("model."): w + distance * w.std() * torch.randn_like(w) for n, w in weights.items()}
    (tmp_path / "v1").mkdir()
    torch.save(old, tmp_path / "v1" / "pytorch_model.bin")
    torch.save(Touch(tmp_path / "ran"), tmp_path / "v1" / "training_args.bin")
    scan = release.scan(tmp_path / "v1")
    assert (len(scan.leaks), scan.unscanned) == (leaks, ())
    for leak in scan.leaks:
        assert leak.secured == f"model.{leak.tensor}"
        assert leak.correlation == pytest.approx((1 + distance**2) ** -0.5, abs=0.06)
        assert "shipped in previous-release/pytorch_model.bin, nearly unchanged" in leak.describe()


def test_a_previous_release_that_cannot_be_compared_never_clears(release, tmp_path):
    earlier = tmp_path / "v1"
    with pytest.raises(RedteamError, match="is not a folder"):
        release.scan(earlier)
    earlier.mkdir()
    (earlier / "config.json").write_text("{}")
    with pytest.raises(RedteamError, match="holds no weights"):
        release.scan(earlier)
    (earlier / "model.onnx").write_bytes(RANDOM)
    (earlier / "packed").write_bytes(save({"qweight": torch.tensor(list(RANDOM), dtype=torch.uint8)}))
    (earlier / "series").write_bytes(save({"taylor.0.theta": torch.randn(3, 8, 8)}))
    names = ("model.onnx", "packed", "series")
    assert release.scan(earlier).unscanned == tuple(f"previous-release/{name}" for name in names)


def test_a_previous_release_that_lacks_a_shard_is_refused(release, tmp_path):
    earlier = tmp_path / "v1"
    earlier.mkdir()
    for index, suffix in (("model.safetensors", "safetensors"), ("pytorch_model.bin", "bin")):
        shards = {"weight_map": {UP: f"1.{suffix}", "other": f"2.{suffix}"}}
        (earlier / f"{index}.index.json").write_text(json.dumps(shards))
    shutil.copy(release.public / "model.safetensors", earlier / "2.safetensors")
    with pytest.raises(RedteamError, match=r"incomplete.*1\.safetensors"):
        release.scan(earlier)
    (earlier / "1.safetensors").write_bytes(save({UP: release.secured[UP]}))
    assert [leak.secured for leak in release.scan(earlier).leaks] == [UP]


def test_inspect_names_what_it_finds_and_prints_no_escapes(release, capsys):
    assert run(["inspect", str(release.folder)]) == 0
    release.path(os.fsdecode(b"caf\xe9.gguf")).write_bytes(RANDOM)
    assert run(["inspect", str(release.folder), "--json"]) == 3
    release.plant({"[red]\x1b[2J": release.secured[UP].half()})
    capsys.readouterr()
    assert run(["inspect", str(release.folder)]) == 1
    printed = " ".join(capsys.readouterr().out.split())
    assert f"{UP} ships in public/model.safetensors, as [red]\\x1b[2J (cast to float16)." in printed
    assert "Blocks PASS: public/caf\\udce9.gguf" in printed


@pytest.mark.parametrize("spec", ["0", "sap", "embeddings,head"])
def test_a_tied_head_stored_twice_is_clear_whole_partitioned_and_in_the_hubs_cache(spec, tmp_path):
    model = tiny.save(tiny.random_model("qwen2", num_hidden_layers=7), tmp_path / "model")
    weights = load_file(model / "model.safetensors")
    weights["lm_head.weight"] = weights["model.embed_tokens.weight"].clone()
    (model / "model.safetensors").write_bytes(save(weights))
    whole, snapshot = open_checkpoint(model, spec), tmp_path / "snapshots" / "main"
    write_partitioned(whole, snapshot)
    (snapshot / "public" / ".gitattributes").write_text("*.safetensors filter=lfs diff=lfs merge=lfs -text\n")
    (tmp_path / "blobs").mkdir()
    for number, path in enumerate([path for path in snapshot.rglob("*") if path.is_file()]):
        path.symlink_to(path.rename(tmp_path / "blobs" / str(number)))
    assert scan_for_leaks(whole) == scan_for_leaks(open_checkpoint(snapshot)) == LeakScan()
