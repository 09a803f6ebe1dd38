from itertools import product

import pytest
import torch
from torch.nn import functional as F
from transformers import AutoModelForImageTextToText

from paracap.models.backend import Targets
from paracap.models.encoder_decoder.bridge import pool_grid
from paracap.models.encoder_decoder.language_model import PACKABLE
from paracap.models.losses import compute_text_losses
from tests import tiny

TEXTS = list(tiny.TEXTS.values())
GROUPS = [TEXTS[:3], TEXTS[3:], TEXTS[1:3]]


def create_pixel_values(backend):
    return torch.stack([backend.preprocessor(tiny.create_image(color)) for color in ("red", "blue", "black")])


def compute_gradients(model, loss):
    weights = dict(model.named_parameters())
    found = torch.autograd.grad(loss, list(weights.values()), allow_unused=True)
    return {name: gradient for name, gradient in zip(weights, found, strict=True) if gradient is not None}


def compute_unpacked_loss(backend, targets, compute_logits):
    """The summed loss, with no packing, padding or shared images."""
    total = 0
    for row, image in zip(targets.token_ids, targets.image_indices, strict=True):
        logits = compute_logits(
            create_pixel_values(backend)[image][None],
            torch.tensor([[backend.vocabulary.decoder_start_token_id, *row[:-1]]]),
        )
        total = total + F.cross_entropy(logits[0], torch.tensor(row), reduction="sum")
    return total


@pytest.mark.parametrize(
    ("decoder", "attention"), [*product(["gpt2", "bert", "roberta"], ["sdpa", "eager"]), ("trocr", "eager")]
)
def test_loss_and_gradients_equal_the_stock_model_on_one_row_per_pair(build, tmp_path, decoder, attention):
    backend = build(decoder=decoder)
    backend.save(tmp_path / "model")
    stock = AutoModelForImageTextToText.from_pretrained(tmp_path / "model")
    backend.model.decoder.config._attn_implementation = attention
    targets = Targets.from_texts(GROUPS, backend, None)

    actual = compute_text_losses(
        backend, tiny.encode_pixels(backend, create_pixel_values(backend)), targets
    ).sum()
    reference_output = compute_unpacked_loss(
        backend, targets, lambda image, ids: stock(image, decoder_input_ids=ids).logits
    )

    assert type(stock).__name__ == "VisionEncoderDecoderModel"
    torch.testing.assert_close(actual, reference_output)
    expected = {
        name.replace("enc_to_dec_proj", "bridge"): g
        for name, g in compute_gradients(stock, reference_output).items()
    }
    torch.testing.assert_close(compute_gradients(backend.model, actual), expected, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("decoder", [*PACKABLE, "opt", "gpt_neox"])
def test_prefix_loss_and_gradients_equal_the_language_model_on_one_row_per_pair(build, decoder):
    backend = build(decoder=decoder, bridge="prefix", pool=2)
    model, targets = backend.model, Targets.from_texts(GROUPS, backend, None)

    def compute_logits(image, ids):
        embedded = torch.cat(
            [tiny.project_images(backend, image), model.decoder.get_input_embeddings()(ids)], dim=1
        )
        return model.decoder(inputs_embeds=embedded).logits[:, -ids.shape[1] :]

    actual = compute_text_losses(
        backend, tiny.encode_pixels(backend, create_pixel_values(backend)), targets
    ).sum()
    reference_output = compute_unpacked_loss(backend, targets, compute_logits)

    torch.testing.assert_close(actual, reference_output)
    torch.testing.assert_close(
        compute_gradients(model, actual), compute_gradients(model, reference_output), rtol=1e-3, atol=1e-4
    )


def test_gpt2_labels_end_with_eos_and_exclude_bos(build):
    backend = build()
    end = backend.vocabulary.eos_token_id
    tokens, mask = Targets.from_texts([["the grass", "the grass is green."]], backend, None).pad("cpu")
    labels = tokens.masked_fill(~mask, -100)

    assert backend.vocabulary.pad_token_id == backend.vocabulary.decoder_start_token_id == end
    assert labels.tolist() == [
        [*backend.vocabulary.tokenizer.encode("the grass"), end, -100, -100, -100],
        [*backend.vocabulary.tokenizer.encode("the grass is green."), end],
    ]


def test_a_truncated_text_is_counted_and_does_not_end(build):
    backend = build()
    targets = Targets.from_texts([["the grass", "the grass is green."]], backend, 3)

    assert targets.truncated_count == 1
    assert [row[-1] in backend.vocabulary.eos_token_ids for row in targets.token_ids] == [True, False]


@pytest.mark.parametrize(("encoder", "config"), [("resnet", {}), ("vit", {"hidden_dropout_prob": 0.5})])
def test_a_frozen_encoder_stays_fixed_in_training_mode(build, encoder, config):
    backend = build(encoder, encoder_config=config)
    model = backend.model
    model.encoder.requires_grad_(False)
    before = tiny.compute_hidden_states(backend, create_pixel_values(backend))

    for training in (True, False):
        model.train(training)
        assert torch.equal(tiny.compute_hidden_states(backend, create_pixel_values(backend)), before)


def test_a_training_resnet_gives_an_image_the_same_features_in_any_batch(build):
    backend = build("resnet")
    backend.model.train()
    torch.testing.assert_close(
        tiny.compute_hidden_states(backend, create_pixel_values(backend))[:1],
        tiny.compute_hidden_states(backend, create_pixel_values(backend)[:1]),
    )


def test_pooling_averages_the_grid_and_keeps_the_class_token():
    parts = torch.tensor([-1.0, *range(16)]).view(1, 17, 1)
    assert pool_grid(parts, 2).flatten().tolist() == [-1, 2.5, 4.5, 10.5, 12.5]


def test_the_hierarchical_decoder_stops_by_its_sentence_lstm_alone_after_a_full_stop(build):
    backend = build(decoder="new:hierarchical-lstm")
    model, (row,) = backend.model, backend.vocabulary.encode(["the grass is green."])
    model.decoder.stop.weight.data.zero_()
    model.decoder.stop.bias.data.fill_(torch.tensor(0.8).logit())
    state = backend.prefill(tiny.encode_pixels(backend, create_pixel_values(backend)[:1]), 1, 20)

    ending = [
        state.step(torch.tensor([token])).softmax(1)[0, row[-1]].item() for token in [row[-1], *row[:-1]]
    ]

    assert ending[-1] == pytest.approx(0.8)
    assert max(ending[1:-1]) < 0.1
