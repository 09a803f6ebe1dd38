import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import torch
import transformers as hf
from peft import LoraConfig, inject_adapter_in_model

from paracap.engine.native.offline import generate
from paracap.models.backend import Targets
from paracap.models.fast import cpu, linear
from paracap.models.fast.inference import apply_inference_kernels
from paracap.models.loading import load_backend
from paracap.models.losses import compute_text_losses
from paracap.models.precision import autocast
from tests import tiny, tiny_vlm

pytestmark = pytest.mark.skipif(
    not torch.backends.cpu.get_cpu_capability().startswith("AVX"), reason="not x86"
)


@pytest.fixture(autouse=True)
def every_layer(monkeypatch):
    monkeypatch.setattr(linear, "MIN_WEIGHT_COUNT", 1)


def compute_logits(backend, pixels):
    return backend.prefill(tiny.encode_pixels(backend, pixels), 1, 4).step(
        torch.ones(len(pixels), dtype=torch.long)
    )


@pytest.mark.parametrize(
    "keys",
    [
        *({"encoder": encoder} for encoder in ("vit", "beit", "swin", "convnext", "detr")),
        {"encoder": "siglip", "summary": True},
        {"decoder": "bert"},
        {"decoder": "llama", "bridge": "prefix"},
        {"decoder": "qwen2", "bridge": "prefix"},
        {"decoder": "new:attention-lstm"},
    ],
    ids=str,
)
@torch.no_grad()
def test_packed_weights_give_the_same_logits_text_and_losses(build, keys):
    backend = build(**keys)
    model, pixels = backend.model, torch.randn(3, *backend.preprocessor.dummy_pixel_values.shape)
    decoding = backend.resolve_decoding(max_new_tokens=6, num_beams=2)
    texts = Targets([[5, 6], [7], [8, 9]], [0, 1, 2])
    before = compute_logits(backend, pixels), generate(backend, tiny.encode_pixels(backend, pixels), decoding)
    losses = compute_text_losses(backend, tiny.encode_pixels(backend, pixels), texts)

    backend.optimize_for_inference(int8=False)

    assert any(isinstance(module, linear.PackedLinear) for module in model.modules())
    torch.testing.assert_close(compute_logits(backend, pixels), before[0])
    assert generate(backend, tiny.encode_pixels(backend, pixels), decoding) == before[1]
    torch.testing.assert_close(
        compute_text_losses(backend, tiny.encode_pixels(backend, pixels), texts), losses
    )


@torch.no_grad()
def test_int8_stays_close_and_a_row_does_not_depend_on_its_batch():
    torch.manual_seed(0)
    layer, x = torch.nn.Linear(256, 64), torch.randn(4, 256) * torch.tensor([[1], [1000], [1e-3], [0]])
    quantized = linear.Int8Linear(layer.weight, layer.bias)

    assert ((quantized(x) - layer(x)).norm(dim=1) < 0.03 * layer(x).norm(dim=1)).all()
    torch.testing.assert_close(quantized(x)[:1], quantized(x[:1]))
    torch.testing.assert_close(quantized.weight, layer.weight, atol=1e-3, rtol=0)


@torch.no_grad()
def test_int8_survives_the_huge_channel_that_gpt2_feeds_its_output_layer(build):
    backend = build()
    model, pixels = backend.model, torch.randn(3, *backend.preprocessor.dummy_pixel_values.shape)
    model.decoder.transformer.ln_f.bias[0] = 300
    model.decoder.lm_head.weight[:, 0] = 0
    exact = compute_logits(backend, pixels)

    backend.optimize_for_inference(int8=True)

    assert 0 < (compute_logits(backend, pixels) - exact).norm() < 0.1 * exact.norm()


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("lora", [False, True])
def test_a_decoder_packed_between_updates_writes_the_same_and_then_learns(build, precision, lora):
    backend = build()
    model, pixels = backend.model, torch.randn(3, *backend.preprocessor.dummy_pixel_values.shape)
    if lora:
        inject_adapter_in_model(LoraConfig(target_modules=["c_fc"], fan_in_fan_out=True), model.decoder)
    model.eval()
    layers = list(model.modules())

    with torch.no_grad(), autocast(precision, model.device):
        plain = compute_logits(backend, pixels)
        with linear.use_packed_layers(model.decoder):
            torch.testing.assert_close(compute_logits(backend, pixels), plain)
            assert isinstance(model.decoder.lm_head, linear.PackedLinear) == (
                precision == "fp32" or cpu.has_bf16()
            )

    assert list(model.modules()) == layers
    compute_text_losses(
        backend, tiny.encode_pixels(backend, pixels), Targets([[5, 5]] * 3, [0, 1, 2])
    ).sum().backward()
    assert all(weight.grad is not None for weight in model.decoder.parameters() if weight.requires_grad)


def test_bf16_also_runs_on_a_cpu_with_avx2_alone(tmp_path):
    tiny.create_image("red").save(photo := tmp_path / "red.png")
    command = [
        "caption",
        tiny_vlm.write_model(tmp_path / "model"),
        photo,
        "--precision=bf16",
        "--max_new_tokens=3",
    ]
    done = subprocess.run(
        [sys.executable, "-m", "paracap", *command],
        env=os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX2"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0 and done.stdout.strip(), done.stderr


@pytest.mark.skipif(not cpu.has_bf16() or cpu.has_amx(), reason="holds for AVX-512's bf16 kernels")
@torch.inference_mode()
def test_in_bf16_a_texts_logits_do_not_depend_on_its_batch_or_on_reading_ahead(tmp_path):
    backend = load_backend(tiny_vlm.write_model(tmp_path), torch.bfloat16)
    exact = load_backend(tmp_path).encode([backend.create_dummy_inputs()])[0]["vectors"]
    backend.optimize_for_inference(int8=False)
    features = backend.encode([backend.create_dummy_inputs(), backend.prepare(tiny.create_image("red"))])
    tokens = torch.arange(40, 80)

    def decode_stepwise(images):
        state = backend.prefill(features[:images], 1, 40, ["a", "word " * 30][:images])
        return torch.stack([state.step(token.repeat(images))[0] for token in tokens])

    state = backend.prefill(features[:1], 1, 40, ["a"])
    ahead = torch.cat([state.forward_from(at, tokens[None, at : at + 4]) for at in range(0, 40, 4)])
    assert torch.equal(decode_stepwise(1), decode_stepwise(2)) and torch.equal(decode_stepwise(1), ahead)
    assert (features[0]["vectors"] - exact).norm() < 0.05 * exact.norm()


@pytest.mark.skipif(sys.platform != "linux", reason="uses madvise")
def test_packing_releases_the_pages_of_a_memory_mapped_checkpoint(tmp_path):
    config = hf.LlamaConfig(vocab_size=64, hidden_size=256, intermediate_size=1024, num_hidden_layers=4)
    hf.LlamaForCausalLM(config).save_pretrained(tmp_path)
    model = hf.LlamaForCausalLM.from_pretrained(tmp_path)
    apply_inference_kernels(model, model.model.norm, model.lm_head, int8=False)
    checkpoint = tmp_path / "model.safetensors"
    [mapping] = (one for one in psutil.Process().memory_maps() if Path(one.path) == checkpoint)
    assert mapping.rss < checkpoint.stat().st_size / 2
