"""The leak scan on real models: clean partitions, planted leaks, an earlier release, and the threshold.

Run: python -m benchmarks.leak_scan [clean|planted|large|previous|threshold ...]
"""

import sys
import tempfile
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import psutil
import torch
from safetensors.torch import save_file
from scipy.stats import rankdata

from redteam.leaks.fingerprints import draw_samples
from redteam.leaks.scan import scan_for_leaks
from redteam.release.checkpoint import Checkpoint, open_checkpoint, write_partitioned
from redteam.release.hub import locate
from redteam.release.identity import LeakScan

BASE, INSTRUCT = "HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct"
TWIN_BIAS = "0.attention.dense.bias"
"""Pythia adds it and the MLP's last bias to one sum, so training has kept the two equal."""
SPECS = {
    INSTRUCT: ("bottom:2", "top:1", "10-19", "embeddings,head", "sap"),
    "distilbert/distilgpt2": ("bottom:1", "top:1", "1-3.mlp", "embeddings,head"),
    "EleutherAI/pythia-70m": (
        "bottom:1",
        "top:1",
        "2-4",
        "embeddings",
        "head",
        "0.mlp",
        f"0.mlp,{TWIN_BIAS}",
    ),
}


@contextmanager
def partitioned(model: str, spec: str) -> Iterator[Checkpoint]:
    with tempfile.TemporaryDirectory() as scratch:
        write_partitioned(open_checkpoint(model, spec), Path(scratch, "checkpoint"))
        yield open_checkpoint(Path(scratch, "checkpoint"))


def measured(label: str, checkpoint: Checkpoint, previous: Path | None = None) -> LeakScan:
    process, done = psutil.Process(), threading.Event()
    before = peak = process.memory_info().rss

    def watch() -> None:
        nonlocal peak
        while not done.wait(0.005):
            peak = max(peak, process.memory_info().rss)

    watcher = threading.Thread(target=watch)
    watcher.start()
    start = time.thread_time()
    scan = scan_for_leaks(checkpoint, previous)
    seconds = time.thread_time() - start
    done.set()
    watcher.join()
    size = sum(path.stat().st_size for path in checkpoint.public_folder.rglob("*") if path.is_file())
    print(
        f"{label}: {size / 1e6:.0f} MB ships, {len(scan.leaks)} leaks, {len(scan.unscanned)} unscanned, "
        f"{seconds:.1f} CPU s, memory {before / 1e6:.0f} MB before and {peak / 1e6:.0f} MB at the peak"
    )
    return scan


def clean() -> None:
    for model, specs in SPECS.items():
        for spec in specs:
            with partitioned(model, spec) as checkpoint:
                scan = measured(f"{model} {spec}", checkpoint)
            for line in (*(leak.describe() for leak in scan.leaks), *scan.causes.items()):
                print("  ", line)


def planted() -> None:
    with partitioned(INSTRUCT, "bottom:2") as checkpoint:
        secured = {s.stored.name: s.stored.read() for s in checkpoint.sources if checkpoint.is_secured(s)}
        matrices = {name: tensor for name, tensor in secured.items() if tensor.ndim == 2}
        torch.manual_seed(0)

        def tuned(weight: torch.Tensor, distance: float) -> torch.Tensor:
            return weight.float() + distance * weight.float().std() * torch.randn(weight.shape)

        def fused(weight: torch.Tensor) -> torch.Tensor:
            return torch.cat([torch.randn(len(weight), 101).to(weight.dtype), weight], dim=1)

        disguises = {
            "transposed-float16": lambda w: w.T.half(),
            "float8": lambda w: w.to(torch.float8_e4m3fn),
            "int8": lambda w: (127 * w.float() / w.abs().amax(1, keepdim=True)).round().to(torch.int8),
            "fused-float64": lambda w: fused(w).double(),
            "rows-one-64th": lambda w: w.chunk(64)[5],
            "columns-one-8th": lambda w: w.chunk(8, dim=1)[3],
            "noise-30%": lambda w: tuned(w, 0.3),
            "fused-noise-10%": lambda w: fused(tuned(w, 0.1)),
            "fused-noise-30%": lambda w: fused(tuned(w, 0.3)),
        }
        public = checkpoint.public_folder
        for label, change in disguises.items():
            tensors = {f"t{n}": change(w).contiguous() for n, w in enumerate(matrices.values())}
            save_file(tensors, public / f"{label}.safetensors")
        flat = torch.cat([tensor.flatten().float() for tensor in secured.values()])
        torch.save({"fp32_flat_groups": [flat]}, public / "zero.pt")
        (public / "unknown.dat").write_bytes(b"\0\1\2" + flat.half().numpy().tobytes())
        scan = measured(f"planted: {len(matrices)} matrices of {len(secured)} tensors", checkpoint)
    for file in sorted({leak.file for leak in scan.leaks}):
        leaks = [leak for leak in scan.leaks if leak.file == file]
        print(f"   {file}: {len({leak.secured for leak in leaks})} found,", Counter(x.how for x in leaks))


def large() -> None:
    """One flat buffer of two thousand million values, with a secured matrix at its end."""
    with partitioned(INSTRUCT, "bottom:2") as checkpoint:
        weight = checkpoint.weights["model.layers.0.mlp.up_proj.weight"].half().numpy()
        noise = (0.2 * np.random.default_rng(0).standard_normal(10**6)).astype(np.float16)
        with (checkpoint.public_folder / "buffer.npy").open("wb") as file:
            header = {"descr": "<f2", "fortran_order": False, "shape": (2000 * noise.size + weight.size,)}
            np.lib.format.write_array_header_1_0(file, header)
            file.writelines([*[noise.tobytes()] * 2000, weight.tobytes()])
        measured("a 4 GB buffer", checkpoint)


def previous() -> None:
    for earlier in (BASE, "EleutherAI/pythia-70m"):
        with partitioned(INSTRUCT, "bottom:2") as checkpoint:
            scan = measured(f"bottom:2 after {earlier}", checkpoint, locate(earlier))
        if near := [leak.correlation for leak in scan.leaks if leak.correlation]:
            print(f"   {len(near)} near copies, with correlations from {min(near)} to {max(near)}")
        print("   secured tensors found:", len({leak.secured for leak in scan.leaks}))


def threshold() -> None:
    """The highest rank correlation between two different tensors of one model, as the scan samples them."""
    for model in SPECS:
        checkpoint = open_checkpoint(model, "all")
        shapes = checkpoint.release.architecture.shapes
        groups = defaultdict(list)
        for source in checkpoint.sources:
            for sample in draw_samples([source.stored]) if source.targets[0] in shapes else ():
                groups[sample.shape].append(sample)
        highest = {True: 0.0, False: 0.0}
        for samples in groups.values():
            names = np.array([sample.name for sample in samples])
            correlations = np.corrcoef([rankdata(sample.values) for sample in samples])
            kind = samples[0].is_matrix
            highest[kind] = np.max(correlations * (names[:, None] != names), initial=highest[kind])
        print(f"{model}: matrices {highest[True]:.2f}, vectors {highest[False]:.3f}")


if __name__ == "__main__":
    torch.set_num_threads(1)
    parts = {part.__name__: part for part in (clean, planted, large, previous, threshold)}
    for name in sys.argv[1:] or parts:
        parts[name]()
