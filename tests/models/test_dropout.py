import pytest
import torch

from paracap.models.backend import Targets
from paracap.models.dropout import InputDropout, apply_dropout
from paracap.models.fast.gpt2_layers import run_dropout
from paracap.models.losses import compute_text_losses
from tests import tiny


@pytest.mark.parametrize("rate", [0.0, 0.1, 0.5, 0.9, 1.0])
def test_dropout_has_its_rate_everywhere_and_scales_the_rest(rate):
    torch.manual_seed(0)
    layer, ones = torch.nn.Dropout(rate), torch.ones(100_001, 4)

    dropped = run_dropout(layer, ones)

    assert (dropped == 0).float().mean(0).tolist() == pytest.approx([rate] * 4, abs=0.005)
    torch.testing.assert_close(dropped.unique(), layer(ones).unique())
    assert torch.equal(run_dropout(layer.eval(), ones), ones)


def test_dropout_follows_the_seed_and_fits_any_shape():
    def drop_with_seed(seed):
        torch.manual_seed(seed)
        return apply_dropout(torch.ones(7, 9).T, 0.5)

    assert torch.equal(drop_with_seed(1), drop_with_seed(1))
    assert not torch.equal(drop_with_seed(1), drop_with_seed(2))


@pytest.mark.parametrize(("rate", "count", "kept"), [(0.25, 8, 6), (0.5, 9, 5), (0.99, 1, 1)])
def test_each_image_keeps_its_own_choice_of_vectors_and_at_least_one(rate, count, kept):
    torch.manual_seed(0)
    parts = torch.arange(2000.0 * count).view(2000, count, 1)

    remaining, indices = InputDropout(patch_dropout=rate).drop_patches(parts)

    assert torch.equal(remaining[..., 0], parts[:, 0] + indices)
    assert {len(set(row)) for row in indices.tolist()} == {kept}
    assert (indices.flatten().bincount() / 2000).tolist() == pytest.approx([kept / count] * count, abs=0.04)


def test_a_kept_patch_keeps_its_position_embedding_and_the_summary_is_never_dropped(build):
    bridge = build("resnet", summary=True).model.bridge
    features = torch.randn(3, 1 + bridge.places.num_embeddings, bridge.norm.weight.numel())

    full, reduced = bridge(features), bridge(features, InputDropout(patch_dropout=0.5))

    assert reduced.shape[1] == 1 + bridge.places.num_embeddings // 2
    torch.testing.assert_close(reduced[:, 0], full[:, 0])
    assert (reduced[:, :, None] - full[:, None]).abs().amax(3).amin(2).max() < 1e-5


def test_token_dropout_substitutes_the_mask_token():
    torch.manual_seed(0)
    tokens = InputDropout(token_dropout=0.2).mask_tokens(torch.ones(100, 100, dtype=torch.long), 7)

    assert tokens.unique().tolist() == [1, 7]
    assert (tokens == 7).float().mean().item() == pytest.approx(0.2, abs=0.015)


@pytest.mark.parametrize("kind", ["patch_dropout", "feature_dropout", "token_dropout"])
@pytest.mark.parametrize("keys", [{}, {"summary": True}, {"bridge": "prefix"}, {"decoder": "new:lstm"}])
def test_dropout_affects_every_architecture_except_patch_dropout_in_a_prefix(build, keys, kind):
    backend = build(**keys)
    targets = Targets.from_texts([list(tiny.TEXTS.values())], backend, None)
    inputs = backend, tiny.encode_pixels(backend, torch.randn(1, 3, tiny.SIDE, tiny.SIDE)), targets

    plain, noisy = (
        compute_text_losses(*inputs),
        compute_text_losses(*inputs, dropout=InputDropout(**{kind: 0.5})),
    )

    assert torch.equal(plain, noisy) == (kind == "patch_dropout" and "bridge" in keys)
