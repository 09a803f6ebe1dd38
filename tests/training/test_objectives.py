import pytest
import torch
from torch.distributions import Categorical, kl_divergence

from paracap.config.recipe import Recipe
from paracap.data.records import Record
from paracap.features.batches import BatchReader
from paracap.models.backend import Targets
from paracap.models.losses import compute_text_losses
from paracap.training.objectives import CrossEntropy, build_objective
from tests import tiny


def build_self_critical(backend, directory, **keys):
    """Return the objective and a batch of one image."""
    tiny.create_image("red").save(directory / "red.png")
    records, reader = [Record("red", str(directory / "red.png"), (tiny.TEXTS["red"],))], BatchReader(backend)
    keys |= {"name": "test", "data": "none", "start_from": "none", "objective": "self-critical"}
    return build_objective(Recipe.parse(keys | {"precision": "fp32"}), reader, records), *reader.read(
        [records]
    )


@pytest.mark.parametrize("temperature", [0.3, 1.0])
@torch.no_grad()
def test_self_critical_losses_are_those_of_the_policy_that_drew_the_samples(build, tmp_path, temperature):
    backend, samples = build(), 4000
    backend.set_decoding(backend.resolve_decoding(max_new_tokens=1))
    backend.model.decoder.transformer.ln_f.weight.mul_(20)  # So that some tokens are common.
    keys = {"self_critical_samples": samples, "self_critical_temperature": temperature, "patch_dropout": 0.5}
    objective, batch = build_self_critical(backend, tmp_path, **keys)

    torch.manual_seed(0)
    labels = objective.sample_labels(objective.reader, batch)["labels"]
    tokens, counts = torch.tensor(labels.token_ids)[:, 0].unique(return_counts=True)
    losses = [objective.compute_loss(batch, Targets([[token]], [0]), [1.0]) for token in tokens.tolist()]
    likelihoods = torch.stack(losses).neg().exp()

    assert likelihoods.max() > 0.05
    torch.testing.assert_close(likelihoods, counts / samples, atol=0.025, rtol=0)


@torch.no_grad()
def test_the_kl_penalty_is_the_divergence_from_the_starting_weights(build, tmp_path):
    backend = build()
    backend.set_decoding(backend.resolve_decoding(max_new_tokens=6))
    objective, batch = build_self_critical(backend, tmp_path, kl_coef=0.5, self_critical_temperature=0.7)
    labels = objective.sample_labels(objective.reader, batch)["labels"]

    def get_policy():
        return Categorical(
            logits=backend.compute_logits(objective.reader.compute_features(batch), labels) / 0.7
        )

    start = get_policy()
    backend.model.decoder.transformer.ln_f.weight.mul_(10)
    expected = kl_divergence(get_policy(), start)

    assert expected.min() > 0.01
    torch.testing.assert_close(objective.compute_loss(batch, labels, [0.0] * 5), 0.5 * expected.sum())
    assert objective.metrics.pop_means()["kl"] == pytest.approx(expected.mean().item(), rel=1e-4)


@torch.no_grad()
def test_the_cross_entropy_loss_is_summed_in_fp32_under_autocast(build, tmp_path):
    backend = build()
    self_critical, batch = build_self_critical(backend, tmp_path)
    objective = CrossEntropy(self_critical.reader, self_critical.recipe)
    labels, weights = Targets([[5, 6, 7], [8, 9]], [0, 0]), [1.0, 0.3]

    with torch.autocast("cpu", torch.bfloat16):
        loss = objective.compute_loss(batch, labels, weights)
        first, second = compute_text_losses(
            backend, objective.reader.compute_features(batch), labels
        ).tolist()

    assert loss.dtype == torch.float32
    assert loss.item() == pytest.approx(first + 0.3 * second, rel=1e-6)
