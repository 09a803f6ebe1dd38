"""One photo from the command line, start to exit, against a stock script."""

import os
import subprocess
import sys
from collections.abc import Iterator
from functools import partial

from benchmarks.materials import Materials
from benchmarks.row import Row, time_interleaved
from paracap.common.devices import choose_device
from paracap.common.errors import UserError
from paracap.models.precision import resolve_inference_dtype
from paracap.models.storage.snapshots import locate_model

STOCK = """
import sys
from PIL import Image
from transformers import AutoImageProcessor, AutoModelForImageTextToText, AutoProcessor, AutoTokenizer

name, device, dtype, prompt, photo = sys.argv[1:]
model = AutoModelForImageTextToText.from_pretrained(name, dtype=dtype).to(device)
image = Image.open(photo).convert("RGB")
if prompt:
    processor = AutoProcessor.from_pretrained(name, do_image_splitting=False)
    chat = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": prompt}]}]
    text = processor.apply_chat_template(chat, add_generation_prompt=True)
    inputs = processor(text=text, images=[image], return_tensors="pt")
else:
    inputs = AutoImageProcessor.from_pretrained(name)(image, return_tensors="pt")
tokens = model.generate(**inputs.to(device, model.dtype), min_new_tokens=64, max_new_tokens=64)
print(AutoTokenizer.from_pretrained(name).decode(tokens[0]))
"""
# A child starts with its parent's peak memory, so a small process stands between.
MEASURED = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024)
"""


def measure_command(materials: Materials, vlm: str | None, *, repeats: int) -> Iterator[Row]:
    device = choose_device(None)
    dtype = str(resolve_inference_dtype("auto", device)).removeprefix("torch.")
    models = {"a pair": (materials.model, "")} | (
        {"a VLM": (locate_model(vlm), "Describe this image.")} if vlm else {}
    )
    for kind, (directory, prompt) in models.items():
        arguments = ["-m", "paracap", "caption", str(directory), "--min_new_tokens=64", "--max_new_tokens=64"]
        commands = (
            ["-c", STOCK, str(directory), str(device), dtype, prompt],
            [*arguments, "--max_image_tiles=1"],
        )
        baseline, measured = time_interleaved(
            [partial(_measure_peak_memory, command) for command in commands], materials.get_photos(repeats)
        )
        evidence = f"peak {max(baseline.outputs) / 1e9:.2f} and {max(measured.outputs) / 1e9:.2f} GB"
        yield Row(
            f"One photo from the command line, {kind}", "in all", baseline.seconds, measured.seconds, evidence
        )


def _measure_peak_memory(arguments: list[str], photo: object) -> int:
    own = {key: value for key, value in os.environ.items() if key != "THP_MEM_ALLOC_ENABLE"}
    command = [sys.executable, "-c", MEASURED, sys.executable, *arguments, str(photo)]
    if (done := subprocess.run(command, env=own, capture_output=True, text=True)).returncode:
        raise UserError(f"A side of the benchmark failed:\n{done.stderr}")
    return int(done.stdout)
