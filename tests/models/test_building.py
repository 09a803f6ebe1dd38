import json

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModel

from paracap.common.errors import UserError
from paracap.config.decoding import Decoding
from paracap.config.model import ArchitectureSettings
from paracap.models.backend import Targets
from paracap.models.encoder_decoder.building import build_encoder_decoder
from paracap.models.loading import load_backend
from paracap.models.losses import compute_text_losses
from tests import tiny

ENCODERS = ["vit", "deit", "beit", "swin", "dinov2", "clip", "siglip", "resnet", "convnext", "detr"]


def compute_loss(backend):
    pixels = backend.preprocessor(tiny.create_image("red"))[None]
    return compute_text_losses(backend, tiny.encode_pixels(backend, pixels), Targets([[5, 6, 7]], [0]))


@pytest.mark.parametrize("keys", [{}, {"summary": True}], ids=["plain", "summary"])
@pytest.mark.parametrize("encoder", ENCODERS)
def test_every_encoder_keeps_all_its_weights_through_save_and_load(build, tmp_path, encoder, keys):
    backend = build(encoder, **keys)
    for weight in backend.model.parameters():
        weight.data += 0.05 * torch.randn_like(weight)

    backend.save(tmp_path / "model")
    loaded = load_backend(tmp_path / "model")

    torch.testing.assert_close(loaded.model.state_dict(), backend.model.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(compute_loss(loaded), compute_loss(backend))
    assert not any(str(tmp_path) in file.read_text() for file in (tmp_path / "model").glob("*.json"))


@pytest.mark.parametrize("encoder", ["clip", "siglip"])
def test_the_vision_tower_comes_out_of_a_two_tower_checkpoint(build, tmp_path, encoder):
    backend = build(encoder)
    pixels = backend.preprocessor(tiny.create_image("red"))[None]
    tower = AutoModel.from_pretrained(tmp_path / "encoder").vision_model
    torch.testing.assert_close(
        tiny.compute_hidden_states(backend, pixels), tower(pixel_values=pixels).last_hidden_state
    )


def test_only_layers_without_pretrained_weights_count_as_new(tmp_path):
    encoder, decoder = tiny.write_encoder(tmp_path / "e", "vit"), tiny.write_decoder(tmp_path / "d", "gpt2")
    built = build_encoder_decoder(ArchitectureSettings(encoder=encoder, decoder=decoder), [], seed=0)

    names = dict(built.backend.model.named_parameters())
    assert built.new_weights == {
        name for name in names if any(part in name for part in ("cross", "bridge", "pooler"))
    }


def test_a_bf16_decoder_checkpoint_trains_in_fp32(tmp_path):
    decoder = tiny.write_decoder(tmp_path / "d", "llama", torch.bfloat16)
    settings = ArchitectureSettings(
        encoder=tiny.write_encoder(tmp_path / "e", "vit"), decoder=decoder, bridge="prefix"
    )
    backend = build_encoder_decoder(settings, [], seed=0).backend

    assert {weight.dtype for weight in backend.model.parameters()} == {torch.float32}
    assert compute_loss(backend).isfinite()


@pytest.mark.parametrize(
    ("keys", "reason"),
    [
        ({"decoder": "llama"}, "never see the image.*bridge: prefix"),
        ({"decoder": "distilbert"}, "distilbert has no causal LM class"),
        ({"encoder": "detr", "pool": 2}, "needs a grid"),
        ({"decoder": "new:lstm", "bridge": "prefix"}, "has its own image input"),
        ({"encoder": "resnet", "encoder_positions": False}, "no position embeddings"),
        ({"image_size": 48}, "cannot read images of 48 pixels"),
        ({"encoder_config": {"hiden_size": 8}}, "Did you mean 'hidden_size'"),
        ({"encoder_config": {"hidden_size": 8}}, "do not fit"),
        ({"decoder_config": {"n_layer": "many"}}, "n_layer"),
    ],
)
def test_an_invalid_architecture_is_rejected_with_the_reason(build, keys, reason):
    with pytest.raises(UserError, match=reason):
        build(**keys)


def test_a_swapped_encoder_and_decoder_are_rejected(tmp_path):
    encoder, decoder = tiny.write_encoder(tmp_path / "e", "vit"), tiny.write_decoder(tmp_path / "d", "gpt2")
    with pytest.raises(UserError, match="not a vision model"):
        build_encoder_decoder(ArchitectureSettings(encoder=decoder, decoder=encoder), [], seed=0)


def test_a_model_with_weights_missing_or_from_a_later_release_is_refused(build, tmp_path):
    build(pool=2).save(tmp_path / "model")
    path = tmp_path / "model" / "config.json"
    config = json.loads(path.read_text())

    path.write_text(json.dumps(config | {"decoder": config["decoder"] | {"n_layer": 2}}))
    with pytest.raises(UserError, match="weights are missing"):
        load_backend(tmp_path / "model")
    path.write_text(json.dumps(config | {"format_version": 2}))
    with pytest.raises(UserError, match="later paracap"):
        load_backend(tmp_path / "model")


def test_a_captioner_in_the_layout_of_older_transformers_opens(build, tmp_path):
    """Pickled weights, a feature extractor, and generation settings in config.json."""
    backend, directory = build(), tmp_path / "model"
    backend.save(directory)
    torch.save(load_file(directory / "model.safetensors"), directory / "pytorch_model.bin")
    for name in ("model.safetensors", "generation_config.json"):
        (directory / name).unlink()
    extractor = {"feature_extractor_type": "ViTFeatureExtractor", "size": tiny.SIDE, "resample": 2}
    (directory / "preprocessor_config.json").write_text(json.dumps(extractor))
    config = json.loads((directory / "config.json").read_text())
    config["decoder"] |= {"max_length": 20, "num_beams": 1, "temperature": 1.0}
    (directory / "config.json").write_text(json.dumps(config | {"num_beams": 4, "early_stopping": True}))

    loaded = load_backend(directory)

    torch.testing.assert_close(compute_loss(loaded), compute_loss(backend))
    assert loaded.resolve_decoding() == Decoding(num_beams=4, early_stopping=True, max_new_tokens=256)
    loaded.set_decoding(loaded.resolve_decoding(num_beams=1))
    loaded.save(tmp_path / "again")
    assert load_backend(tmp_path / "again").resolve_decoding() == Decoding(max_new_tokens=256)
