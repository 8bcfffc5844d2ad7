"""The secured side: the true model. Only the adapter and the runner hold one."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from redteam.data.tokens import TokenRow
from redteam.errors import RedteamError
from redteam.hardware import Hardware
from redteam.inference.loading import load_model, set_tensor
from redteam.inference.memory import BATCH_TOKENS, resident_layers
from redteam.inference.packing import PackedBatch, groups
from redteam.inference.spans import Crossing, run_span, watch_spans
from redteam.records import digest
from redteam.release.checkpoint import Checkpoint
from redteam.release.forward import final_hidden, head_logits
from redteam.release.partition import Span
from redteam.victim.cache import AnswerCache

Named = dict[str, Tensor]

_CHEAP_DEPTH = 3  # running fewer layers than this again is no slower than reading their output from disk


class Oracle:
    def __init__(self, checkpoint: Checkpoint, model_digest: str, hardware: Hardware, cache: AnswerCache):
        self.checkpoint = checkpoint
        self.architecture = checkpoint.release.architecture
        self.hardware = hardware
        self.dtype = hardware.inference_dtype(checkpoint.dtype)
        self.key = digest(model_digest, str(self.dtype), hardware.torch_device.type)
        self._cache = cache
        self._model: Any = None
        self._resident = 0
        self._checked = False
        self._recorded = [span for span in checkpoint.release.partition.spans if self._is_kept(span)]
        self.make_room(0)

    def make_room(self, reserved: int) -> None:
        """Keep in memory only the layers that fit beside `reserved` bytes. The answers don't change."""
        resident = resident_layers(self.architecture, self.dtype, self.hardware, reserved)
        if resident != self._resident:
            self._resident = resident
            self.unload()

    def unload(self) -> None:
        """Leave the device to another process. The model is loaded again when it is next asked."""
        self._model = None
        self.hardware.free_cached_memory()

    @property
    def model(self) -> Any:
        if self._model is None:
            device = self.hardware.torch_device
            model = load_model(self.architecture, self.checkpoint.weights, device, self.dtype, self._resident)
            if not self._checked:
                self._check(model)
            self._model, self._checked = model, True
        return self._model

    def hidden(self, rows: Sequence[TokenRow]) -> list[Tensor]:
        """Each row's final hidden states: an exact and far smaller stand-in for its logits.

        The same pass records what crosses the audited partition's spans, so that no attack asks again.
        """
        spans = self._recorded

        def run(batch: PackedBatch) -> list[Named]:
            seen = [self._visible(span) for span in spans]
            hidden, crossed = watch_spans(self.model, self.architecture, seen, batch.tokens, **batch.inputs)
            return [{"hidden": hidden}, *map(self._named, spans, crossed)]

        def compute() -> Named:
            hidden, *crossed = self._answer(rows, run)
            for span, answers in zip(spans, crossed, strict=True):
                self._cache.offer(self._key(rows, span), answers, wanted_soon=span == spans[0])
            return hidden

        return _split(self._cache.get(self._key(rows, None), compute)["hidden"], rows)

    def crossings(self, rows: Sequence[TokenRow], span: Span) -> dict[str, list[Tensor]]:
        """Each row's activations: `in`, entering the span, and `0`, `1`, ... leaving it.

        What leaves a span that includes the head is never given: the customer sees only logits.
        """

        def run(batch: PackedBatch) -> list[Named]:
            seen = self._visible(span)
            return [
                self._named(span, run_span(self.model, self.architecture, seen, batch.tokens, **batch.inputs))
            ]

        def compute() -> Named:
            return self._answer(rows, run)[0]

        # A pass up to each of many spans would cost far more than one whole pass, which records them all.
        layers = sum(self._visible(each).last + 1 for each in self._recorded)
        is_new = span in self._recorded and self._cache.would_take(self._key(rows, span))
        if is_new and layers > 2 * (self.architecture.layer_count + 1):
            self.hidden(rows)
        answers = self._cache.get(self._key(rows, span), compute) if self._is_kept(span) else compute()
        return {name: _split(value, rows) for name, value in answers.items()}

    def remembered(self, question: object, compute: Callable[[], Tensor]) -> Tensor:
        """A small answer, computed once. A resumed search asks its queries again, and catches up at once."""

        def answer() -> dict[str, Tensor]:
            with self.exact(), torch.no_grad():
                return {"answer": compute()}

        return self._cache.get(digest(self.key, question), answer, always=True)["answer"]

    @torch.no_grad()
    def logits(self, hidden: Tensor) -> Tensor:
        with self.exact():
            return head_logits(self.model, hidden.to(self.hardware.torch_device)).float()

    @torch.no_grad()
    def project(self, name: str, activations: Tensor) -> Tensor:
        """One projection's output. It gets a model of its own, as its layer may not be in memory."""
        model, device = self.architecture.skeleton(self.dtype), self.hardware.torch_device
        for tensor in self.architecture.tensors_of(name):
            set_tensor(model, tensor, self.checkpoint.weights[tensor], device)
        with self.exact():
            output: Tensor = model.get_submodule(name)(activations.to(device, self.dtype))
        return output

    def exact(self) -> torch.autocast:
        """The victim is asked from inside training steps, whose mixed precision must not reach it."""
        return torch.autocast(self.hardware.torch_device.type, enabled=False)

    def _key(self, rows: Sequence[TokenRow], span: Span | None) -> str:
        return digest(self.key, [row.tokens for row in rows], span)

    def _visible(self, span: Span) -> Span:
        """Of a span with the head, only the entry shows, so its first layer is far enough to run."""
        has_head = span.last == self.architecture.layer_count
        return Span(first=span.first, last=span.first) if has_head else span

    def _is_kept(self, span: Span) -> bool:
        return self._visible(span).last + 1 >= _CHEAP_DEPTH

    def _named(self, span: Span, crossing: Crossing) -> Named:
        leaving = () if span.last == self.architecture.layer_count else crossing.leaving
        named = {str(index): value for index, value in enumerate(leaving)}
        return named if crossing.entering is None else named | {"in": crossing.entering}

    @torch.no_grad()
    def _answer(self, rows: Sequence[TokenRow], run: Callable[[PackedBatch], list[Named]]) -> list[Named]:
        """Rows end to end. They are batched by a fixed rule, so a cached answer equals a fresh one."""
        by_row: dict[int, list[Named]] = {}
        tokens = [row.tokens for row in rows]
        for group in groups(self.model, list(map(len, tokens)), BATCH_TOKENS):
            batch = PackedBatch(self.model, [tokens[index] for index in group], self.hardware.torch_device)
            with self.exact():
                outputs = run(batch)
            split = [{n: batch.flat(v).cpu().split(batch.lengths) for n, v in o.items()} for o in outputs]
            for place, index in enumerate(group):
                by_row[index] = [{name: values[place] for name, values in each.items()} for each in split]
        kinds = zip(*(by_row[index] for index in range(len(rows))), strict=True)
        return [{name: torch.cat([row[name] for row in kind]) for name in kind[0]} for kind in kinds]

    @torch.no_grad()
    def _check(self, model: Any) -> None:
        """Running trunk and head apart must give the model's own logits, or attacks would chase noise."""
        tokens = torch.arange(1, 5, device=self.hardware.torch_device)[None]
        with self.exact():
            whole = model(input_ids=tokens, use_cache=False).logits[0].float()
            apart = head_logits(model, final_hidden(model, tokens)[0]).float()
        if not whole.isfinite().all():
            raise RedteamError(f"{self.checkpoint.name} gives NaN or infinite logits. Check its weights.")
        if not torch.allclose(whole, apart, rtol=0.02, atol=0.02):
            kind = self.architecture.config.model_type
            raise RedteamError(
                f"A '{kind}' model is not supported: its head does not run apart from its trunk."
            )


def _split(values: Tensor, rows: Sequence[TokenRow]) -> list[Tensor]:
    return list(values.split([len(row.tokens) for row in rows]))
