import json
import os
import subprocess
import sys
from pathlib import Path

from tests import tiny

CHECKOUT = Path(__file__).resolve().parents[1]
SHIPPED = ("launchers/one-node.yaml", "data_scripts/stanford_splits/test_split.json", "ui/demo.js")


def test_the_wheel_trains_a_built_in_recipe_outside_the_checkout(tmp_path, without_java):
    def run_python(*args, **options):
        done = subprocess.run(
            [sys.executable, *map(str, args)], cwd=tmp_path, capture_output=True, text=True, **options
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    run_python("-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, CHECKOUT)
    run_python("-m", "pip", "install", "--no-deps", "--no-index", "--target", "site", *tmp_path.glob("*.whl"))
    installed = {"env": os.environ | {"PYTHONPATH": str(tmp_path / "site")}}
    brief = ["--max_steps", 2, "--max_eval_samples", 4, "--max_predict_samples", 4]
    tiny.create_image("red").save(tmp_path / "red.png")

    code = "from paracap.common.locations import get_bundled_path; print(get_bundled_path('data_scripts'))"
    scripts_path = run_python("-c", code, **installed)
    run_python("site/bin/paracap", "train", "quickstart", *brief, **installed)
    row = run_python(
        "site/bin/paracap", "caption", "runs/quickstart-scenes", "red.png", "--json", **installed
    )

    assert scripts_path.strip() == str(tmp_path / "site" / "paracap" / "data_scripts")
    assert {path.name for path in (tmp_path / "site").iterdir() if "dist-info" not in path.name} == {
        "bin",
        "paracap",
    }
    assert set(json.loads(row)) == {"path", "caption", "cut_off", "model"}
    assert all((tmp_path / "site/paracap" / name).is_file() for name in SHIPPED)
    assert (tmp_path / "runs/quickstart-scenes/report.html").is_file()
