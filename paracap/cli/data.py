"""`paracap data`: show what a data source holds."""

import json
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from dataclasses import asdict

from paracap.cli.options import add_settings, get_given_options
from paracap.config.data import SourceSettings
from paracap.data.records import Record
lazy from paracap.data.corpus_stats import CorpusStats, compute_stats
lazy from paracap.data.sources import open_corpus

ROW = "{:<11} {:>10} {:>10} {:>10} {:>11}   {}"


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("source", help="a dataset's name, a directory, a file or a Hub dataset id")
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true", help="print the summary as one JSON object")
    form.add_argument(
        "--records", action="store_true", help="print each image's split, id and texts as JSON Lines"
    )
    add_settings(parser, SourceSettings, "Reading the source")


def run(args: Namespace) -> None:
    corpus = open_corpus(args.source, SourceSettings.parse(get_given_options(args, SourceSettings)))
    if args.records:
        for split, records in corpus.splits.items():
            for record in records:
                print(json.dumps({"split": split} | _serialize_record(record)))
    elif args.json:
        print(json.dumps(asdict(compute_stats(corpus)), indent=1))
    else:
        print("\n".join(iter_summary_lines(compute_stats(corpus))))


def _serialize_record(record: Record) -> dict[str, object]:
    fields: dict[str, object] = {"id": record.id, "texts": record.texts}
    if record.prompts:
        fields["prompts"] = record.prompts
    if record.histories:
        fields["histories"] = [[message._asdict() for message in history] for history in record.histories]
    return fields


def iter_summary_lines(stats: CorpusStats) -> Iterator[str]:
    yield f"{stats.name}: {stats.layout}"
    if stats.license:
        yield f"Licence: {stats.license}"
    yield ""
    yield ROW.format("split", "images", "texts", "missing", "duplicates", "words: min / median / 95% / max")
    for name, split in stats.splits.items():
        counts = (split.images, split.texts, split.missing_images, split.duplicate_images)
        words = " / ".join(map(str, split.words.values()))
        yield ROW.format(name + "*" * split.made, *(f"{count:,}" for count in counts), words)
    yield ""
    yield from _iter_notes(stats)


def _iter_notes(stats: CorpusStats) -> Iterator[str]:
    splits = stats.splits.values()
    if any(split.made for split in splits):
        yield "* Chosen by paracap from --split_seed; not an official split."
    if partial := [name for name, split in stats.splits.items() if split.partial]:
        yield f"Not the whole official split: {', '.join(partial)}."
    if missing := [path for split in splits for path in split.first_missing]:
        yield f"Images are missing, such as {missing[0]}. If they are elsewhere, give --image_dir."
    if remote := sum(split.remote_images for split in splits):
        yield f"Images that are fetched when first needed, and were not checked: {remote:,}."
    if repeated := sum(split.duplicate_texts for split in splits):
        yield f"Texts that repeat another text of the same image: {repeated:,}."
    shared = [f"{pair} {count:,}" for pair, count in stats.overlap.items() if count]
    yield f"Images in two splits: {', '.join(shared) or 'none'}."
