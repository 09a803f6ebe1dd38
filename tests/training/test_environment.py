import shutil
import subprocess

import pytest

from paracap.config.loading import load_recipe
from paracap.training import environment
from paracap.training.plan import make_plan
from tests import tiny


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_a_run_records_the_commit_of_a_checkout(tmp_path, monkeypatch):
    git = ["git", "-C", str(tmp_path), "-c", "user.name=test", "-c", "user.email=test@example.com"]
    subprocess.run([*git, "init", "-q"], check=True)
    subprocess.run([*git, "commit", "-q", "--allow-empty", "--no-gpg-sign", "-m", "Start"], check=True)
    expected = subprocess.check_output([*git, "rev-parse", "HEAD"], text=True).strip()
    (package := tmp_path / "paracap").mkdir()
    monkeypatch.setattr(environment, "PACKAGE", package)
    plan = make_plan(load_recipe(str(tiny.write_recipe(tmp_path))))

    assert environment.describe_environment(plan)["commit"] == expected
