import pytest
from torch.utils.flop_counter import FlopCounterMode

from paracap.config.loading import list_built_in_recipes, load_recipe
from paracap.features.batches import build_targets
from paracap.models.encoder_decoder.building import build_encoder_decoder
from paracap.models.losses import compute_text_losses
from paracap.training import cpu_estimate
from paracap.training.plan import make_plan
from tests import tiny


def test_the_flop_count_is_close_to_that_of_a_real_step(tmp_path):
    decoder_config = {"n_layer": 2, "n_embd": 256, "n_head": 2, "n_positions": 64, "vocab_size": 300}
    plan = make_plan(load_recipe(str(tiny.write_recipe(tmp_path, decoder_config=decoder_config))))
    backend = build_encoder_decoder(plan.recipe, list(tiny.TEXTS.values()) * 5, seed=0).backend
    with FlopCounterMode(display=False) as counter:
        features = backend.encode([backend.create_dummy_inputs()] * len(plan.train))
        compute_text_losses(backend, features, build_targets(plan.train, backend, None)).sum().backward()
    expected = counter.get_total_flops() / len(plan.train)
    assert plan.count_flops_per_image() == pytest.approx(expected, rel=0.25)


def test_a_long_run_on_a_cpu_names_the_cpu_recipes_before_building_the_model(train, monkeypatch):
    assert "no GPU" not in train("short", max_steps=1).err
    monkeypatch.setattr("paracap.training.model_setup.build_encoder_decoder", lambda *_: exit(3))
    message = train("long", max_steps=10**9, code=3).err
    assert "will train for about" in message
    assert all(name in message and name in list_built_in_recipes() for name in cpu_estimate.CPU_RECIPES)
