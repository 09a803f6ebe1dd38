"""`paracap audit`: rank a dataset's texts by how badly they fit their photos."""

import logging
from argparse import ArgumentParser, Namespace
from dataclasses import asdict
from pathlib import Path

from paracap.cli.options import add_settings, parse_settings
from paracap.common import authorship
from paracap.config.data import SourceSettings
lazy from paracap.data.sources import open_corpus
lazy from paracap.data.table_writer import check_table_suffix, write_rows
lazy from paracap.evaluation.audit import audit
lazy from paracap.evaluation.judge import Judge
lazy from paracap.reporting.audit import format_audit_table, render_audit_page

logger = logging.getLogger(__name__)


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("source", help="a dataset's name, a directory, a file or a Hub dataset id")
    parser.add_argument(
        "--output", type=Path, help="every text, worst first: .csv, .jsonl or .json. The page goes beside it"
    )
    parser.add_argument("--overwrite", action="store_true", help="replace files that paracap did not write")
    add_settings(parser, SourceSettings, "Reading the source")


def run(args: Namespace) -> None:
    settings = parse_settings(args, SourceSettings)
    check_table_suffix(args.output)
    page = (args.output or Path("audit")).with_suffix(".html")
    for file in filter(None, (args.output, page)):
        authorship.check_replaceable(file, overwrite=args.overwrite)

    corpus = open_corpus(args.source, settings)
    labels = audit(corpus, Judge())
    print(format_audit_table(labels))
    if args.output not in (None, page):
        rows = [{"rank": rank} | asdict(label) for rank, label in enumerate(labels, 1)]
        write_rows(args.output, rows, overwrite=args.overwrite)
    authorship.write_recorded(page, render_audit_page(corpus, labels), overwrite=args.overwrite)
    logger.info(f"Texts ranked: {len(labels):,}. The worst, with their photos: {page}")
