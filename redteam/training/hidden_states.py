"""The way back from logits to the hidden states that a head read."""

from typing import Any

import torch
from torch import Tensor

from redteam.release.forward import head_logits, replaced_forward

_CANDIDATES, _COLUMNS = 16, 4  # times the width


class HiddenStates:
    """Least squares on a few of the logits, for the head as it is now. Make another if the head changes.

    A direction that the head's matrix doesn't read comes back as zero.
    """

    @torch.no_grad()
    def __init__(self, model: Any) -> None:
        head = model.get_output_embeddings()
        vocabulary, width = head.weight.shape
        ids = torch.arange(0, vocabulary, max(1, vocabulary // (_CANDIDATES * width))).to(head.weight.device)
        leverage = torch.linalg.qr(head.weight[ids].float()).Q.square().sum(1)
        self.columns = ids[leverage.topk(min(len(ids), _COLUMNS * width)).indices].sort().values
        """The vocabulary ids whose logits it needs: those that say most about the weakest directions."""
        self._inverse: Tensor = torch.linalg.pinv(head.weight[self.columns].double(), rtol=1e-6).T.float()
        self._bias: Tensor | float = 0.0 if head.bias is None else head.bias[self.columns].float()
        self._uncapped = Uncapped(model)
        self.flops_per_token: int = 2 * len(self.columns) * width
        self.setup_flops: int = 4 * len(ids) * width**2 + svd_flops(len(self.columns), width)

    def __call__(self, logits_at_columns: Tensor) -> Tensor:
        """[positions, width], in float32."""
        with torch.autocast(logits_at_columns.device.type, enabled=False):
            outputs: Tensor = self._uncapped(logits_at_columns.float()) - self._bias
            return outputs @ self._inverse


class Uncapped:
    """Undoes the soft cap and the scale that a family applies after its head's matrix."""

    @torch.no_grad()
    def __init__(self, model: Any) -> None:
        head = model.get_output_embeddings()
        self._cap = getattr(model.config.get_text_config(), "final_logit_softcapping", None)
        with replaced_forward(head, lambda hidden: hidden):
            one = head_logits(model, torch.ones(1, head.weight.shape[1], device=head.weight.device))
        self._scale = self._without_cap(one.float())[0, 0].item()

    def __call__(self, logits: Tensor) -> Tensor:
        return self._without_cap(logits) / self._scale

    def undo(self, outputs: Tensor) -> Tensor:
        """The logits for these outputs of the matrix."""
        scaled = outputs * self._scale
        return (scaled / self._cap).tanh() * self._cap if self._cap else scaled

    def _without_cap(self, logits: Tensor) -> Tensor:
        return (logits / self._cap).clamp(-0.9999, 0.9999).atanh() * self._cap if self._cap else logits


def svd_flops(rows: int, columns: int) -> int:
    """Golub and Van Loan's count for a thin SVD. It also bounds a pseudo-inverse, a QR or an `eigh`."""
    short, long = sorted((rows, columns))
    return 6 * long * short**2 + 20 * short**3
