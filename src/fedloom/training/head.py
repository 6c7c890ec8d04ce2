"""Starts a pretrained classifier's last layer from class means and one shared covariance of its features.

That is linear discriminant analysis. It needs only sums, so it can be masked, and it does not depend on how the rows
are divided. Clients that hold few classes would otherwise each drag a random head their own way.
"""

import torch
from torch import Tensor, nn

from fedloom.data.table import Array
from fedloom.messages import Record
from fedloom.tasks.examples import Batch, Examples
from fedloom.training.learner import Learner
from fedloom.training.network import Network
from fedloom.training.probe import Probe
from fedloom.training.rebalancing import Head
from fedloom.weights import Weights

_LEAST_SHRINKAGE = 0.01
_WIDEST_MARGIN = 6.0  # in logits, between a class mean and the other classes; beyond it no gradient would be left
_LONGEST_REACH = 50.0  # the logit of features that had all turned towards one class
_ROWS_AT_ONCE = 4096


class FeatureSums(Record):
    counts: Tensor  # by class
    totals: Tensor  # classes x features
    products: Tensor  # features x features


def head_names(module: nn.Module, last_layer: str) -> tuple[str, ...]:
    """Of the weight and, if there is one that trains, the bias."""
    return tuple(
        name for name, own in module.get_submodule(last_layer).named_parameters(last_layer) if own.requires_grad
    )


def head_of(parameters: Tensor, learner: Learner) -> Head:
    views = learner.network.split(parameters, on_device=False)
    weight, *bias = (views[name] for name in head_names(learner.network.module, str(learner.execution.last_layer)))
    return Head(weight, bias[0] if bias else None)


def with_head(weights: Weights, network: Network, last_layer: str, head: Head) -> Weights:
    parameters, start = weights.parameters.clone(), 0
    fitted = dict(zip(head_names(network.module, last_layer), (head.weight, head.bias), strict=False))
    for name, tensor in network.parameters.items():
        place = parameters[start : (start := start + tensor.numel())]
        if (value := fitted.get(name)) is not None:
            place.copy_(value.flatten())
    return weights.replace(parameters=parameters)


def features_of(learner: Learner, weights: Weights, examples: Examples, rows: Array) -> Batch:
    probe = Probe(learner.model(weights), str(learner.execution.last_layer))
    with learner.autocast():
        joined, targets = learner.outputs_of(probe, examples, rows)
    return Batch(probe.apart(joined)[1], targets)


def feature_sums(learner: Learner, weights: Weights, examples: Examples, rows: Array) -> FeatureSums:
    classes, width = head_of(weights.parameters, learner).weight.shape
    counts, totals, products = (
        torch.zeros(shape, dtype=torch.float64) for shape in (classes, (classes, width), (width, width))
    )
    for start in range(0, len(rows), _ROWS_AT_ONCE):
        features, targets = features_of(learner, weights, examples, rows[start : start + _ROWS_AT_ONCE])
        counts += targets.bincount(minlength=len(counts))
        totals.index_add_(0, targets, features := features.double())
        products.addmm_(features.T, features)
    return FeatureSums(counts, totals, products)


def discriminant(sums: FeatureSums) -> tuple[Tensor, Tensor]:
    """The weight and bias. A class without rows gets a made-up mean, towards which its texts can be trained later."""
    counts, rows, width = sums.counts, sums.counts.sum(), len(sums.products)
    centre = sums.totals.sum(0) / rows
    means = torch.where(counts[:, None] > 0, sums.totals / counts.clamp(min=1)[:, None], centre)
    scatter = sums.products / rows - centre.outer(centre)
    offsets = means - centre
    within = scatter - (offsets.T * counts / rows) @ offsets
    # The fewer rows there are for each feature, the less their covariance can be trusted.
    ridge = max(_LEAST_SHRINKAGE, width / float(rows)) * scatter.diagonal().mean().clamp(min=1e-12)
    covariance = within + ridge * torch.eye(width)
    if (is_unseen := counts == 0).any():
        noise = torch.randn(
            int(is_unseen.sum()), width, dtype=torch.float64, generator=torch.Generator().manual_seed(0)
        )
        offsets[is_unseen] = noise @ torch.linalg.cholesky(covariance).T * (_WIDEST_MARGIN / width) ** 0.5
    weight = torch.linalg.solve(covariance, offsets.T).T
    distances = (weight * offsets).sum(1)
    scale = min(1.0, _WIDEST_MARGIN / float(distances[counts > 0].mean().clamp(min=1e-12)))
    # Features that differ little from text to text call for large weights, which the first steps would upset.
    reach = float(weight.norm(dim=1).max() * (sums.products.trace() / rows).sqrt())
    scale = min(scale, _LONGEST_REACH / max(reach, 1e-12))
    return scale * weight, -scale * (distances / 2 + weight @ centre) + (counts.clamp(min=0.5) / rows).log()


def with_fitted_head(weights: Weights, network: Network, last_layer: str, sums: FeatureSums) -> Weights:
    names, (weight, bias) = head_names(network.module, last_layer), discriminant(sums)
    if len(names) == 1:  # no bias, so it goes into the direction in which the features are nearest to constant
        moments = sums.products + 1e-6 * sums.products.diagonal().mean() * torch.eye(len(sums.products))
        weight = weight + bias.outer(torch.linalg.solve(moments, sums.totals.sum(0)))
    return with_head(weights, network, last_layer, Head(weight, bias))
