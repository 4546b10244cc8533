"""Tests of the losses against their definitions."""

import pytest
import torch

from ringvox.losses import affinities, cross_entropy, lovasz_softmax


def geometric_affinity(*given):
    return affinities(*given)[0]


def semantic_affinity(*given):
    return affinities(*given)[1]


def lovasz_by_definition(probabilities, target):
    """Sum the sorted errors, each times the Jaccard loss that it adds, for each class."""
    losses = []
    for label in target.unique():
        members = set((target == label).nonzero()[:, 0].tolist())
        errors = ((target == label).float() - probabilities[:, label]).abs()
        wrong = set()
        loss = before = 0
        for index in errors.argsort(descending=True).tolist():
            wrong.add(index)
            jaccard = len(wrong) / len(members | wrong)
            loss = loss + errors[index] * (jaccard - before)
            before = jaccard
        losses.append(loss)
    return torch.stack(losses).mean()


def affinity_by_definition(score, truth):
    precision, recall = score[truth].sum() / score.sum(), score[truth].mean()
    return -(precision.log() + recall.log() + (1 - score[~truth]).mean().log())


@pytest.mark.parametrize(
    ("loss", "definition"),
    [
        (lovasz_softmax, lovasz_by_definition),
        (geometric_affinity, lambda p, t: affinity_by_definition(1 - p[:, 0], t > 0)),
        (
            semantic_affinity,
            lambda p, t: sum(affinity_by_definition(p[:, c], t == c) for c in range(4)) / 4,
        ),
    ],
)
def test_loss_and_gradient_equal_the_definition(loss, definition, device):
    logits = (2 * torch.randn(80, 6, device=device)).requires_grad_()
    target = torch.randint(4, (80,), device=device)  # two classes are absent
    values = [function(logits.softmax(1), target) for function in (loss, definition)]
    torch.testing.assert_close(*values)
    torch.testing.assert_close(*(torch.autograd.grad(value, logits) for value in values))


@pytest.mark.parametrize(
    "loss", [cross_entropy, lovasz_softmax, geometric_affinity, semantic_affinity]
)
def test_an_empty_input_has_zero_loss_and_a_gradient(loss):
    value = loss(torch.zeros(0, 5, requires_grad=True), torch.zeros(0).long())
    assert value == 0 and value.requires_grad


@pytest.mark.parametrize("loss", [lovasz_softmax, geometric_affinity, semantic_affinity])
@pytest.mark.parametrize("target", [[0, 0, 0], [1, 1, 1], [0, 1, 2]])
def test_a_perfect_prediction_has_zero_loss(loss, target):
    assert loss(torch.eye(3)[target], torch.tensor(target)) == pytest.approx(0, abs=1e-5)
