"""Measure the memory and CPU time of continuing a large caption job, without a model.

    python -m benchmarks.caption_job DIRECTORY --rows 100000 --formats csv jsonl parquet [--table]

A stub replaces the model, so the figures are the job's own. Each job runs in a new process.
"""

import argparse
import gc
import multiprocessing
import os
import resource
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

from paracap.cli.main import main as run_command
from paracap.config.data import UnlabelledSource
from paracap.inference.formats import FORMATS, JsonLines, Row
from paracap.inference.request import JobRequest
from paracap.inference.row_rules import Result, RowRules, Target
from paracap.inference.sources import open_data, open_paths

CAPTION = "A brown dog runs along a beach at low tide, with a red ball in its mouth and waves behind it."
PROMPT = "Describe {title}."
DIRECTORY_SIZE = 1000
NEW_ROW_COUNT = 100


def create_images(row_count: int) -> None:
    """Create `row_count` files in `images/`, and `table.csv`. They are hard links, to save disk space."""
    with Path("table.csv").open("w") as table:
        table.write("media_id,image,title\n")
        for index in range(row_count):
            directory, number = divmod(index, DIRECTORY_SIZE)
            path = Path(f"images/{directory:04}/{number:04}.png")
            table.write(f"{index},{path},Product {index}\n")
            if not path.exists():
                path.parent.mkdir(parents=True, exist_ok=True)
                if directory:
                    path.hardlink_to(f"images/0000/{number:04}.png")
                else:
                    path.write_text(str(number))


def create_rows(*, from_table: bool) -> Iterator[Row]:
    """Yield the rows that a finished job would have written."""
    source = open_data("table.csv", UnlabelledSource(prompt=PROMPT)) if from_table else open_paths(["images"])
    rules = RowRules(Path("first.jsonl").resolve(), None, source.table, JobRequest("model", {}))
    for item in source:
        target = Target(rules.create_row(item), item.hash_image(), item.prompt)
        yield rules.apply_result(
            *rules.update_inputs(target.row, target), target, Result(target.image, CAPTION)
        )


def run_job(arguments: list[str]) -> tuple[float, float]:
    """Return the job's CPU seconds, and the megabytes by which it raises the peak resident memory."""
    from paracap.inference.captioner import Captioner

    caption = SimpleNamespace(text=CAPTION, finished=True)
    stub = SimpleNamespace(
        describe_each=lambda images, *_, prompts, **__: (caption for _ in zip(images, prompts, strict=True))
    )
    gc.freeze()
    baseline, start_time = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.process_time()
    with patch.object(Captioner, "from_pretrained", return_value=stub):
        assert run_command(["caption", "model", *arguments]) == 0
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return time.process_time() - start_time, (peak - baseline) / 1024


def measure_job(title: str, arguments: list[str]) -> None:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        seconds, megabytes = pool.submit(run_job, arguments).result()
    print(f"{title}: {seconds:.1f} s of CPU time, {megabytes:.0f} MB", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="an empty directory for the inputs and outputs")
    parser.add_argument("--rows", type=int, default=100_000)
    parser.add_argument("--formats", nargs="+", default=["csv", "jsonl", "parquet"])
    parser.add_argument("--table", action="store_true", help="caption a table's rows, not a directory")
    args = parser.parse_args()
    (args.directory / "model").mkdir(parents=True)
    os.chdir(args.directory)
    source = ["--data", "table.csv", "--prompt", PROMPT] if args.table else ["images"]
    create_images(args.rows - NEW_ROW_COUNT)
    first = JsonLines(Path("first.jsonl"), None)
    first.write_rows(first.path, create_rows(from_table=args.table), [])
    create_images(args.rows)
    for suffix in args.formats:
        output = Path(f"continued.{suffix}")
        columns = [*next(first.read_rows()), "error"]
        FORMATS[output.suffix](output, None).write_rows(output, first.read_rows(), columns)
        measure_job(f"Continuing {output.name} to {args.rows:,} rows", [*source, "--output", output.name])


if __name__ == "__main__":
    main()
