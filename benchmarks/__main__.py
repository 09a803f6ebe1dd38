"""`make bench`: both sides in one run, on the same weights and photos."""

import logging
import os
from argparse import ArgumentParser
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.captioning import measure_captioning
from benchmarks.command import measure_command
from benchmarks.materials import Materials
from benchmarks.scoring import measure_scoring
from benchmarks.training import measure_training
from benchmarks.tuning import measure_tuning
from benchmarks.vision_language import measure_vision_language
from paracap.cli.shell import parse_arguments, report_to_terminal
from paracap.common.markdown import format_table
from paracap.training.environment import describe_hardware

# In this order: a new process's peak memory starts at its parent's, which grows with the later parts.
PARTS = ("training", "tuning", "command", "captioning", "vlm", "scoring")


def main() -> None:
    parser = ArgumentParser(prog="make bench", description=__doc__)
    parser.add_argument(
        "--model", help="a trained vit-gpt2 run; by default the same sizes with random weights"
    )
    parser.add_argument("--data", default="scenes", help="photos with texts; by default generated ones")
    parser.add_argument("--vlm", help="a SmolVLM checkpoint; without one, its rows are left out")
    parser.add_argument(
        "--llama_server", action="append", default=[], help="a command that starts it on that checkpoint"
    )
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument(
        "--precision",
        default="auto",
        choices=["auto", "fp32", "bf16", "fp16"],
        help="of training, on both sides",
    )
    parser.add_argument("--pairs", type=int, default=20, help="image-text pairs in a training step")
    parser.add_argument("--photos", type=int, default=16, help="photos in each captioning row")
    parser.add_argument("--repeats", type=int, default=3, help="timings behind each other median")
    with report_to_terminal(), TemporaryDirectory() as scratch:
        args = parse_arguments(parser, None)
        materials = Materials.gather(args.model, args.data, Path(scratch))
        os.environ["PARACAP_CACHE"] = scratch  # Features are cached afresh, and not left behind.
        parts = {
            "training": measure_training(
                materials, pairs=args.pairs, repeats=args.repeats, precision=args.precision
            ),
            "captioning": measure_captioning(materials, photos=args.photos, repeats=args.repeats),
            "command": measure_command(materials, args.vlm, repeats=args.repeats),
            "scoring": measure_scoring(materials, repeats=args.repeats),
        }
        if args.vlm:
            parts["vlm"] = measure_vision_language(
                materials, args.vlm, photos=args.photos, llamas=args.llama_server
            )
            parts["tuning"] = measure_tuning(
                materials, args.vlm, repeats=args.repeats, precision=args.precision
            )
        rows = []
        for row in chain.from_iterable(parts[name] for name in PARTS if name in args.only and name in parts):
            rows.append(row.format_cells())
            logging.getLogger("paracap").info(" | ".join(row.format_cells()))
        print("{device}, {threads} threads, {system}\n".format(**describe_hardware()))
        print(format_table(["Work", "Peer", "paracap", "Ratio", "Check"], rows, labels=5))


if __name__ == "__main__":
    main()
