import pytest
import torch

from paracap.models.loading import load_backend
from scripts.style_adapter.export_adapter import export_adapter
from tests import tiny_vlm


@pytest.mark.usefixtures("without_java")
def test_the_exported_adapter_equals_the_last_model_of_the_chain(cli, tmp_path):
    first, second = tmp_path / "first", tmp_path / "second"
    assert cli("train", tiny_vlm.write_recipe(first, lora_rank=3, lora_alpha=9)).code == 0
    assert cli("train", tiny_vlm.write_recipe(second, start_from=str(first / "run"), lora_rank=2)).code == 0

    export_adapter([first / "run", second / "run"], tmp_path / "adapter")

    exported = load_backend(tmp_path / "adapter")
    expected = load_backend(second / "run/model").model.state_dict()
    torch.testing.assert_close(exported.model.state_dict(), expected, atol=2e-3, rtol=0)
    with pytest.raises(AssertionError):
        torch.testing.assert_close(
            load_backend(first / "run/model").model.state_dict(), expected, atol=2e-3, rtol=0
        )
    assert (exported.prompting.style, exported.resolve_decoding().no_repeat_ngram_size) == ("paragraph", 0)
