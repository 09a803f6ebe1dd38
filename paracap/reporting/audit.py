"""An audit's worst texts, as a table and as a self-contained HTML page."""

from collections.abc import Sequence

from paracap.common.markdown import format_table
from paracap.data.records import Corpus
from paracap.evaluation.audit import Label
from paracap.metrics.labels import format_score
from paracap.reporting.gallery import create_thumbnails
from paracap.reporting.pages import render_page

MAX_TABLE_ROWS, MAX_PAGE_ITEMS, MAX_TEXT_LENGTH = 20, 120, 100


def format_audit_table(labels: Sequence[Label]) -> str:
    rows = [
        [label.id, label.split, label.problem or label.text[:MAX_TEXT_LENGTH], format_score(label.fit)]
        for label in labels[:MAX_TABLE_ROWS]
    ]
    return format_table(["Image", "Split", "Text", "Fit"], rows, labels=3)


def render_audit_page(corpus: Corpus, labels: Sequence[Label]) -> str:
    shown = labels[:MAX_PAGE_ITEMS]
    thumbnails = {
        name: create_thumbnails(split, {label.id for label in shown if label.split == name})
        for name, split in corpus.splits.items()
    }
    return render_page("audit", name=corpus.name, labels=shown, total=len(labels), thumbnails=thumbnails)
