"""Training steps: paracap's trainer against Seq2SeqTrainer on one row for each image-text pair."""

import json
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from dataclasses import dataclass, field
from multiprocessing import get_context
from pathlib import Path
from statistics import median
from typing import Any

import torch

from benchmarks.materials import Materials
from benchmarks.row import Row
from benchmarks.stock import Stock
from paracap.common import distributed
from paracap.config.recipe import Recipe
from paracap.data.images import read_image
from paracap.data.records import Record
from paracap.models.backend import Targets
from paracap.models.losses import compute_text_losses
from paracap.models.precision import choose_precision, disable_cudnn_attention
from paracap.models.storage.reading import silence_transformers
from paracap.training.arguments import build_training_arguments
from paracap.training.dry_run import StepTimer, get_peak_memory
from paracap.training.model_setup import load_model
from paracap.training.plan import make_plan
from paracap.training.trainer import CaptionTrainer


@dataclass(frozen=True)
class Job:
    model: Path
    records: list[Record]
    images_a_step: int
    frozen: bool
    precision: str
    scratch: Path
    keys: dict[str, Any] = field(default_factory=dict)
    """More of paracap's recipe."""

    @property
    def pairs(self) -> list[tuple[str, str]]:
        return [(str(record.image), text) for record in self.records for text in record.texts]

    @property
    def steps(self) -> int:
        return len(self.records) // self.images_a_step


@dataclass(frozen=True)
class Outcome:
    seconds_a_step: float
    memory: int
    loss: float = 0.0
    """Of the first image's texts, before training and without dropout."""
    first_epoch: float = 0.0
    """Seconds a step, before any features are cached."""


def join_texts(records: list[Record]) -> list[Record]:
    return [Record(record.id, record.image, (" ".join(record.texts),)) for record in records]


def measure_training(materials: Materials, *, pairs: int, repeats: int, precision: str) -> Iterator[Row]:
    precision = choose_precision(precision, distributed.get_device())
    train = materials.train
    texts = len(train[0].texts)
    images = max(1, pairs // texts)
    works = [(f"Training, {texts} texts an image", train, images, False)] if texts > 1 else []
    works += [
        ("Training, frozen encoder, later epochs", train, images, True),
        ("Training, one paragraph an image", join_texts(train), pairs, False),
    ]
    for work, records, size, frozen in works:
        job = Job(
            materials.model, records[: size * (repeats + 1)], size, frozen, precision, materials.scratch
        )
        stock, measured = (
            run_in_subprocess(_train_with_transformers, job),
            run_in_subprocess(train_with_paracap, job),
        )
        evidence = f"loss {stock.loss:.4f} and {measured.loss:.4f}; "
        evidence += f"peak {stock.memory / 1e9:.1f} and {measured.memory / 1e9:.1f} GB"
        pairs_a_step = len(job.pairs) / job.steps
        seconds = (side.seconds_a_step / pairs_a_step for side in (stock, measured))
        yield Row(f"{work}, {precision}", "a pair", next(seconds), next(seconds), evidence)


def run_in_subprocess(side: Callable[[Job], Outcome], job: Job) -> Outcome:
    """In a new process, whose peak memory is its own."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(side, job).result()


def _train_with_transformers(job: Job) -> Outcome:
    disable_cudnn_attention()
    with silence_transformers():
        stock, stopwatch = Stock(job.model), StepTimer()
    with torch.no_grad():
        batch = stock.collate(job.pairs[: len(job.records[0].texts)])
        loss = stock.model(**{key: value.to(stock.model.device) for key, value in batch.items()}).loss.item()
    trainer = stock.build_trainer(
        job.pairs,
        frozen=job.frozen,
        callbacks=[stopwatch],
        output_dir=str(job.scratch),
        max_steps=job.steps,
        per_device_train_batch_size=len(job.pairs) // job.steps,
        bf16=job.precision == "bf16",
        fp16=job.precision == "fp16",
    )
    with redirect_stdout(sys.stderr):
        trainer.train()
    return Outcome(median(stopwatch.step_seconds), get_peak_memory(), loss)


def train_with_paracap(job: Job) -> Outcome:
    rows = [{"image": record.image, "text": record.texts, "split": "train"} for record in job.records]
    (table := job.scratch / "data.json").write_text(json.dumps([*rows, rows[0] | {"split": "validation"}]))
    keys = {
        "name": "benchmark",
        "start_from": str(job.model),
        "data": str(table),
        "output_dir": str(job.scratch),
    }
    sizes = dict.fromkeys(["global_batch_size", "per_device_train_batch_size"], job.images_a_step)
    training = {"freeze_encoder": job.frozen, "num_train_epochs": 1 + job.frozen, "precision": job.precision}
    plan = make_plan(Recipe.parse(keys | sizes | training | job.keys | {"max_target_length": 512}))
    model, stopwatch = load_model(plan), StepTimer()
    backend, targets = model.backend, Targets.from_texts([job.records[0].texts], model.backend, None)
    backend.model.eval()
    with torch.no_grad():
        features = backend.encode([backend.prepare(read_image(job.records[0].image))])
        loss = compute_text_losses(backend, features, targets).sum().item() / targets.token_count
    CaptionTrainer(
        model, build_training_arguments(plan), train_dataset=plan.train, callbacks=[stopwatch]
    ).train()
    first, last = stopwatch.step_seconds[: job.steps - 1], stopwatch.step_seconds[1 - job.steps :]
    return Outcome(median(last), get_peak_memory(), loss, median(first))
