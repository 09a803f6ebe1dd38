from dataclasses import replace

import pytest
import torch
import transformers as hf
from PIL import Image

from paracap import Captioner
from paracap.common.errors import UserError
from paracap.config.model import ArchitectureSettings
from paracap.inference.attention_maps import AttentionMap
from paracap.models.encoder_decoder.building import build_encoder_decoder
from paracap.models.encoder_decoder.preprocessor import Preprocessor
from paracap.models.loading import load_backend
from tests import tiny

TEXT = tiny.TEXTS["red"]
LSTM = {"hidden_size": 16, "embedding_size": 8}


def build(**keys):
    keys = {
        key: tiny.RECIPE[key] for key in ("encoder", "encoder_config", "decoder", "decoder_config")
    } | keys
    backend = build_encoder_decoder(ArchitectureSettings(**keys), [*tiny.TEXTS.values()] * 2, 0).backend
    backend.model.eval()
    return backend


def test_maps_equal_the_attention_weights_of_transformers_generate(trained):
    backend, image = load_backend(trained.run / "model"), tiny.create_image("red")
    stock = hf.VisionEncoderDecoderModel.from_pretrained(trained.run / "model", attn_implementation="eager")
    written = stock.generate(
        backend.preprocessor(image)[None], output_attentions=True, return_dict_in_generate=True
    )
    pieces = [backend.vocabulary.pieces[token].strip() for token in written.sequences[0, 1:]]

    maps = Captioner(backend).compute_attention_maps(image)

    assert [one.word for one in maps] == TEXT.replace(".", "").split()
    for one in maps:
        patches = torch.cat(written.cross_attentions[pieces.index(one.word)]).mean((0, 1))[0, 1:]
        torch.testing.assert_close(one.weights, (patches / patches.sum()).view(4, 4))
    assert backend.model.decoder.config._attn_implementation == "sdpa"


def test_an_lstm_that_attends_to_one_patch_has_it_highlighted():
    backend = build(decoder="new:attention-lstm", decoder_config=LSTM)
    patch_index = 1 + 4 * 1 + 3  # After the class token: the second row's last patch.
    backend.model.decoder.relevance.register_forward_hook(
        lambda _, __, scores: scores.index_fill(1, torch.tensor(patch_index), 20)
    )
    white = Image.new("RGB", (80, 40), "white")
    attention_map = Captioner(backend).compute_attention_maps(white, TEXT)[2]
    overlay = attention_map.draw(white).convert("L").resize((4, 4), Image.Resampling.BOX)
    assert overlay.getpixel((3, 1)) == overlay.getextrema()[1] > 3 * overlay.getpixel((0, 3))


@pytest.mark.parametrize("decoder", ["bert", "gpt2"])
def test_pooled_grids_and_words_of_several_tokens(tmp_path, decoder):
    backend = build(decoder=tiny.write_decoder(tmp_path, decoder), decoder_config={}, pool=2, summary=True)
    maps = Captioner(backend).compute_attention_maps(tiny.create_image("red"), "the zebra's t-shirt, café.")
    assert [one.word for one in maps] == ["the", "zebra's", "t-shirt", "café"]
    assert all(one.weights.shape == (2, 2) and one.weights.sum() == pytest.approx(1) for one in maps)
    assert Captioner(backend).compute_attention_maps(tiny.create_image("red"), "") == []


def test_what_the_encoder_crops_away_stays_dark():
    cropping = hf.CLIPImageProcessorPil(size={"shortest_edge": tiny.SIDE}, crop_size=tiny.SIDE)
    backend, wide = build(), Image.new("RGB", (200, 100), "white")
    backend = replace(backend, preprocessor=Preprocessor(cropping))
    box = Captioner(backend).compute_attention_maps(wide, TEXT)[0].box
    assert box == pytest.approx((0.25, 0, 0.75, 1), abs=0.02)
    overlay = AttentionMap("a", torch.ones(2, 2), box).draw(wide).convert("L")
    assert [overlay.getpixel((x, 160)) for x in (100, 320, 540)] == [51, 255, 51]


@pytest.mark.parametrize("keys", [{"bridge": "prefix"}, {"decoder": "new:lstm", "decoder_config": LSTM}])
def test_models_without_grid_attention_raise_an_error(keys):
    with pytest.raises(UserError, match="attention to show"):
        Captioner(build(**keys)).compute_attention_maps(tiny.create_image("red"), TEXT)
