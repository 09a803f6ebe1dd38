"""Tuning a vision-language model with LoRA: paracap against TRL's SFTTrainer, if that is installed."""

import sys
from collections.abc import Iterator
from contextlib import redirect_stdout
from dataclasses import replace
from importlib.util import find_spec
from statistics import median

import torch
from huggingface_hub import constants
lazy from datasets import Dataset, Image, List
lazy from peft import LoraConfig
lazy from transformers import AutoModelForImageTextToText, AutoProcessor
lazy from trl import SFTConfig, SFTTrainer

from benchmarks.materials import Materials
from benchmarks.row import Row
from benchmarks.training import Job, Outcome, join_texts, run_in_subprocess, train_with_paracap
from paracap.common import distributed
from paracap.models.precision import DTYPES, choose_precision
from paracap.models.storage.snapshots import locate_model
from paracap.training.dry_run import StepTimer, get_peak_memory

PROMPT, RANK, ALPHA, IMAGES = "Describe this image.", 16, 32, 4
KEYS = {"prompt": PROMPT, "max_image_tiles": 1, "lora_rank": RANK, "lora_alpha": ALPHA}


def measure_tuning(materials: Materials, model: str, *, repeats: int, precision: str) -> Iterator[Row]:
    if not find_spec("trl"):
        return
    records = materials.train[: IMAGES * (repeats + 1)]
    precision = choose_precision(precision, distributed.get_device())
    captions = Job(locate_model(model), records, IMAGES, True, precision, materials.scratch, KEYS)
    for work, job in (
        ("captions", captions),
        ("one paragraph", replace(captions, records=join_texts(records))),
    ):
        baseline, measured, pairs = (
            run_in_subprocess(_train_with_trl, job),
            run_in_subprocess(train_with_paracap, job),
            len(job.pairs) / job.steps,
        )
        evidence = f"one tile each; peak {baseline.memory / 1e9:.1f} and {measured.memory / 1e9:.1f} GB"
        epochs = (
            {"first epoch": measured.first_epoch} if job is captions else {}
        )  # Then the features are cached.
        for epoch, seconds in (epochs | {"later epochs": measured.seconds_a_step}).items():
            title = f"Tuning a VLM, {work}, {epoch}; TRL {precision}"
            yield Row(title, "a pair", baseline.seconds_a_step / pairs, seconds / pairs, evidence)


def _train_with_trl(job: Job) -> Outcome:
    """The same adapters and batches, with the loss on the answers."""
    constants.HF_HUB_DISABLE_TELEMETRY = True  # TRL would report its use.

    rows = [
        {
            "images": [path],
            "prompt": [{"role": "user", "content": PROMPT}],
            "completion": [{"role": "assistant", "content": text}],
        }
        for path, text in job.pairs
    ]
    arguments = SFTConfig(
        output_dir=str(job.scratch),
        max_steps=job.steps,
        per_device_train_batch_size=len(job.pairs) // job.steps,
        bf16=job.precision == "bf16",
        use_cpu=not torch.cuda.is_available(),
        gradient_checkpointing=False,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
    with redirect_stdout(sys.stderr):
        SFTTrainer(
            AutoModelForImageTextToText.from_pretrained(job.model, dtype=DTYPES[job.precision]),
            arguments,
            train_dataset=Dataset.from_list(rows).cast_column("images", List(Image())),
            processing_class=AutoProcessor.from_pretrained(job.model, do_image_splitting=False),
            peft_config=LoraConfig(r=RANK, lora_alpha=ALPHA, target_modules=r".*text_model.*_proj"),
            callbacks=[stopwatch := StepTimer()],
        ).train()
    return Outcome(median(stopwatch.step_seconds), get_peak_memory())
