"""The `Backend` contract, on which all code above `models/` relies."""

import json

import pytest
import torch
from torch.nn import functional as F

from paracap.models.backend import Targets
from paracap.models.loading import load_backend
from paracap.models.losses import compute_text_losses
from tests import tiny, tiny_vlm

ENCODER_DECODERS = {
    "stock encoder-decoder": {},
    "pooled encoder-decoder with a summary": {"encoder": "siglip", "summary": True, "pool": 2},
    "prefix encoder-decoder": {"decoder": "llama", "bridge": "prefix"},
    "detector and LSTM": {"encoder": "detr", "decoder": "new:attention-lstm"},
}
TEXTS = list(tiny.TEXTS.values())
GROUPS = [TEXTS[:3], TEXTS[3:], TEXTS[1:3]]
TOLERANCE = {"rtol": 1e-4, "atol": 1e-4}


@pytest.fixture(params=[*ENCODER_DECODERS, *tiny_vlm.TYPES])
def backend(request, build, tmp_path):
    if request.param in ENCODER_DECODERS:
        return build(**ENCODER_DECODERS[request.param])
    return load_backend(tiny_vlm.write_model(tmp_path / "base", request.param))


def prepare_inputs(backend):
    sizes = {"red": (48, 40), "blue": (30, 90), "black": (200, 20)}
    return [backend.prepare(tiny.create_image(color).resize(size)) for color, size in sizes.items()]


@torch.no_grad()
def test_an_images_features_do_not_depend_on_its_batch(backend):
    inputs = prepare_inputs(backend)
    torch.testing.assert_close(
        backend.encode(inputs), [backend.encode([one])[0] for one in inputs], **TOLERANCE
    )


@torch.no_grad()
def test_features_depend_only_on_the_vision_encoder(backend):
    before, parts = backend.encode(prepare_inputs(backend)), backend.get_components()
    for weight in (*parts.connector.parameters(), *parts.language.parameters()):
        weight.add_(1)
    torch.testing.assert_close(backend.encode(prepare_inputs(backend)), before, rtol=0, atol=0)


def test_the_components_contain_every_parameter_once(backend):
    parameter_ids = [id(weight) for part in backend.get_components()[:3] for weight in part.parameters()]
    assert len(parameter_ids) == len(set(parameter_ids))
    assert {*parameter_ids, *map(id, backend.get_components().output_layer.parameters())} == set(
        map(id, backend.model.parameters())
    )


@torch.no_grad()
def test_logits_come_at_the_targets_tokens_only_and_do_not_depend_on_other_texts(backend):
    features, targets = backend.encode(prepare_inputs(backend)), Targets.from_texts(GROUPS, backend, None)
    alone = [
        backend.compute_logits([features[image]], Targets([row], [0]))
        for row, image in zip(targets.token_ids, targets.image_indices, strict=True)
    ]
    assert list(map(len, alone)) == list(map(len, targets.token_ids))
    torch.testing.assert_close(backend.compute_logits(features, targets), torch.cat(alone), **TOLERANCE)


@torch.no_grad()
def test_decoding_gives_the_losses_of_teacher_forcing_also_after_an_image_leaves(backend):
    features, [row] = backend.encode(prepare_inputs(backend)), backend.vocabulary.encode(TEXTS[:1])
    state = backend.prefill(features, 2, len(row))
    logits = [state.step(torch.full((6,), backend.vocabulary.decoder_start_token_id))[5]]
    state.select(torch.tensor([[5, 4]]))
    logits += [state.step(torch.tensor([token, 7]))[0] for token in row[:-1]]

    stepped = F.cross_entropy(torch.stack(logits), torch.tensor(row), reduction="sum")
    torch.testing.assert_close(
        stepped, compute_text_losses(backend, features[2:], Targets([row], [0]))[0], **TOLERANCE
    )


def test_the_loss_reaches_every_component(backend):
    compute_text_losses(
        backend, backend.encode(prepare_inputs(backend)), Targets.from_texts(GROUPS, backend, None)
    ).sum().backward()
    for part in filter(lambda part: list(part.parameters()), backend.get_components()[:4]):
        assert any(weight.grad is not None and weight.grad.any() for weight in part.parameters())


@torch.no_grad()
def test_a_saved_and_optimized_backend_computes_the_same(backend, tmp_path):
    backend.set_decoding(backend.resolve_decoding(num_beams=2, trigram_penalty=1))
    backend.save(tmp_path / "saved")
    loaded = load_backend(tmp_path / "saved")
    assert loaded.resolve_decoding() == backend.resolve_decoding()
    assert json.dumps(loaded.get_encoder_settings(), default=str, sort_keys=True) == json.dumps(
        backend.get_encoder_settings(), default=str, sort_keys=True
    )
    loaded.optimize_for_inference(int8=False)

    targets = Targets.from_texts(GROUPS, backend, None)
    logits = [one.compute_logits(one.encode(prepare_inputs(one)), targets) for one in (backend, loaded)]
    torch.testing.assert_close(*logits, **TOLERANCE)


@torch.no_grad()
def test_attention_is_a_grid_for_each_token_or_has_a_reason_not_to_be(backend):
    if reason := backend.get_attention_error():
        assert reason.startswith("This model")
    else:
        grids, box = backend.compute_attention_maps(tiny.create_image("red"), [5, 6, 7])
        assert grids.ndim == len(grids) == 3 and box == pytest.approx((0, 0, 1, 1), abs=0.05)
