"""Legacy, partial and third-party checkpoints either load or are refused with a short reason."""

import tracemalloc
from pathlib import Path

import pytest
import torch
import transformers as hf
from PIL import Image

from paracap import Captioner
from paracap.common.errors import UserError
from paracap.data.records import UnreadableImage
from paracap.models.encoder_decoder.preprocessor import Preprocessor
from paracap.models.fast import cpu
from paracap.models.fast.linear import HalfLinear, Int8Linear
from paracap.models.image_processing import limit_processor_input
from paracap.models.loading import load_backend, open_model
from tests import tiny, tiny_vlm
from tests.adapters import update_json

IMAGE = tiny.create_image("red")


@pytest.mark.parametrize(
    "changes",
    [
        {"image_processor_type": "Qwen2_5_VLImageProcessor"},
        {"image_processor_type": "Qwen2_5_VLImageProcessorFast"},
        {"image_processor_type": None},
        {"size": {"min_pixels": 64, "max_pixels": 1600}},
    ],
)
def test_a_legacy_qwen_image_config_gives_the_same_pixels_and_is_saved_updated(tmp_path, changes):
    directory = Path(tiny_vlm.write_model(tmp_path / "base", "qwen2_5_vl"))
    expected = load_backend(directory).prepare(IMAGE)
    update_json(directory / "preprocessor_config.json", **changes)
    backend = load_backend(directory)
    torch.testing.assert_close(backend.prepare(IMAGE), expected)
    backend.save(tmp_path / "saved")
    processor = hf.AutoImageProcessor.from_pretrained(tmp_path / "saved")
    torch.testing.assert_close(processor(IMAGE, return_tensors="pt").pixel_values, expected["pixel_values"])


@pytest.mark.parametrize(
    ("file_name", "changes", "message"),
    [
        ("config.json", {"text_config": {"model_type": "florence2_language"}}, "florence-community"),
        ("config.json", {"mm_vision_tower": "openai/clip"}, "LLaVA's original format.*llava-hf"),
        ("config.json", {"text_config": {"model_type": "unknown_decoder"}}, "unknown_decoder"),
        ("config.json", {"vision_feature_layer": [-1, -2]}, "do not match its config.json"),
        ("config.json", {"image_token_index": "three"}, "image_token_index"),
        ("processor_config.json", {"image_processor": {"image_processor_type": "Custom"}}, "image processor"),
        ("processor_config.json", None, "no image processor: preprocessor_config.json is missing"),
        ("model.safetensors", None, "model.safetensors"),
        ("tokenizer.json", None, "no tokenizer files"),
    ],
)
def test_an_unusable_checkpoint_gets_a_short_error(tmp_path, file_name, changes, message):
    path = Path(tiny_vlm.write_model(tmp_path, "llava"), file_name)
    if changes:
        update_json(path, **changes)
    else:
        path.unlink()
    with pytest.raises(UserError, match=message) as error:
        load_backend(tmp_path)
    assert len(str(error.value)) < 700


@pytest.mark.parametrize(
    ("saved", "expected"),
    [({"max_length": 1024}, 256), ({"max_length": 41}, 40), ({"max_new_tokens": 2048}, 512)],
)
def test_a_saved_length_beyond_the_models_limit_is_no_error(tmp_path, saved, expected):
    update_json(Path(tiny_vlm.write_model(tmp_path, "qwen2_5_vl"), "generation_config.json"), **saved)
    backend = load_backend(tmp_path)
    assert backend.resolve_decoding().max_new_tokens == expected
    with pytest.raises(UserError, match="'max_new_tokens' is 600"):
        backend.resolve_decoding(max_new_tokens=600)


@pytest.mark.parametrize("model_type", tiny_vlm.VARIANTS)
def test_a_thin_image_is_prepared_in_bounded_memory_or_refused(tmp_path, model_type):
    backend = load_backend(tiny_vlm.write_model(tmp_path, model_type))
    for size in [(20_000, 1), (3, 20_000)]:
        tracemalloc.start()
        try:
            backend.prepare(Image.new("RGB", size))
        except UnreadableImage as error:
            assert "aspect ratio" in str(error)
        finally:
            _, peak_bytes = tracemalloc.get_traced_memory()
            tracemalloc.stop()
        assert peak_bytes < 5_000_000


def test_only_processors_that_enlarge_a_thin_image_limit_it():
    banner, line = Image.new("RGB", (20_000, 400)), Image.new("RGB", (1000, 1))
    assert limit_processor_input(hf.ViTImageProcessorPil(), line) is line
    assert limit_processor_input(hf.CLIPImageProcessorPil(), banner) is banner
    assert limit_processor_input(hf.LlavaImageProcessorPil(do_pad=True), banner).size == (4000, 80)
    with pytest.raises(UnreadableImage, match=r"1000 x 1 pixels.*aspect ratio"):
        Preprocessor(hf.CLIPImageProcessorPil())(line)


def test_inference_disables_cudnn_attention(tmp_path):
    torch.backends.cuda.enable_cudnn_sdp(True)
    open_model(tiny_vlm.write_model(tmp_path), torch.device("cpu"))
    assert not torch.backends.cuda.cudnn_sdp_enabled()


@pytest.mark.skipif(not cpu.is_x86(torch.device("cpu")), reason="int8 needs x86")
def test_int8_keeps_blips_nested_output_layer_in_16_bits(tmp_path, monkeypatch):
    monkeypatch.setattr("paracap.models.fast.linear.MIN_WEIGHT_COUNT", 1)
    model = Captioner.from_pretrained(tiny_vlm.write_model(tmp_path, "blip"), int8=True).backend.model
    assert isinstance(model.text_decoder.cls.predictions.decoder, HalfLinear)
    assert any(isinstance(module, Int8Linear) for module in model.modules())
