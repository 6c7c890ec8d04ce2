"""A task in which a row may have several labels, written with spaces between them."""

from torch.nn import functional

import fedloom

NAMES = ["food", "sport", "sky"]


class ManyLabels(fedloom.OwnTask):
    outputs = len(NAMES)
    example = "food sky"

    def encode(self, label):
        return [float(name in label.split()) for name in NAMES]

    def losses(self, outputs, targets):
        return functional.binary_cross_entropy_with_logits(outputs, targets, reduction="none").sum(1)

    def scores(self, outputs, targets):
        return {"all_right": ((outputs > 0) == targets).all(1)}

    def decode(self, outputs):
        return [" ".join(name for name, logit in zip(NAMES, row, strict=True) if logit > 0) for row in outputs]
