"""A reduced precision that any machine has: the plain module, with errors of a known size in its logits."""

import torch

from sweep.kernels.backends import Backend
from sweep.kernels.choosing import Chooser
from sweep.kernels.margins import logit_margin


def pretend_reduced_precision(monkeypatch, size=0.02, bias=0.0, claimed=None):
    """Errors are up to `size`, and the first class gets `bias` more. The back end says that they are `claimed`."""

    def choose(chooser, use):
        exact = chooser.backend(use, "float32", may_trace=True)
        plain = chooser._forms.get("torch", "float32", use)

        def forward(images):
            logits = plain(images)
            errors = size * (logits.detach() * 1e4).sin()
            errors[:, 0] += bias
            return logits + errors

        error = (size if claimed is None else claimed) / logit_margin(torch.zeros(1, 2)).item()
        return Backend("rough", "bfloat16", forward, exact.batch_size, exact.seconds_per_image / 10, error)

    monkeypatch.setattr(Chooser, "_choose_reduced", choose)
    monkeypatch.setattr(Chooser, "_file", lambda *_: None)
