import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from paracap.common.checksums import check_weights, copy_with_checksum
from paracap.common.errors import UserError


def test_a_copy_keeps_tensors_metadata_and_default_permissions_and_detects_damage(tmp_path):
    dtypes = {"z": torch.bfloat16, "a": torch.float32, "m": torch.int64, "b": torch.bool}
    tensors = {name: torch.arange(5).to(dtype) for name, dtype in dtypes.items()}
    source, target = tmp_path / "source", tmp_path / "model.safetensors"
    save_file(tensors, source, {"format": "pt"})

    copy_with_checksum(source, target)

    check_weights(tmp_path)
    torch.testing.assert_close(load_file(target), tensors, atol=0, rtol=0)
    with safe_open(target, "pt") as weights:
        assert weights.metadata()["format"] == "pt"
    (tmp_path / "new_file").touch()
    assert target.stat().st_mode == (tmp_path / "new_file").stat().st_mode
    target.write_bytes(target.read_bytes()[:-4] + bytes(4))
    with pytest.raises(UserError, match="is corrupt"):
        check_weights(tmp_path)


def test_equal_weights_give_equal_files(tmp_path):
    contents = set()
    for _ in range(20):
        save_file({"a": torch.ones(2)}, tmp_path / "source", {"format": "pt", "other": "1"})
        copy_with_checksum(tmp_path / "source", tmp_path / "target")
        contents.add((tmp_path / "target").read_bytes())
    assert len(contents) == 1
