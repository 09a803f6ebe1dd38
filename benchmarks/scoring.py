"""BLEU, ROUGE-L and CIDEr-D from raw text, against pycocoevalcap."""

import shutil
import sys
from collections.abc import Iterator
from contextlib import redirect_stdout

lazy from pycocoevalcap.bleu.bleu import Bleu
lazy from pycocoevalcap.cider.cider import Cider
lazy from pycocoevalcap.rouge.rouge import Rouge
lazy from pycocoevalcap.tokenizer.ptbtokenizer import PTBTokenizer

from benchmarks.materials import Materials
from benchmarks.row import Row, time_interleaved
from paracap.metrics import tokenizer
from paracap.metrics.scoring import score

PARAGRAPHS = 2489  # As many as Stanford's test split has.
Texts = tuple[list[str], list[str]]


def measure_scoring(materials: Materials, *, repeats: int) -> Iterator[Row]:
    """Each paragraph is scored against its neighbour. The toolkit's tokenizer needs Java."""
    if shutil.which("java"):
        texts = [" ".join(record.texts) for record in materials.train[: PARAGRAPHS + 1]]
        baseline, measured = time_interleaved(
            [_score_with_pycocoevalcap, _score_with_paracap], [(texts[1:], texts[:-1])] * repeats
        )
        evidence = f"CIDEr-D {baseline.outputs[0]:.4f} and {measured.outputs[0]:.4f}"
        yield Row(
            f"Scoring {len(texts) - 1:,} paragraphs", "in all", baseline.seconds, measured.seconds, evidence
        )


def _score_with_pycocoevalcap(texts: Texts) -> float:
    tokens = [
        PTBTokenizer().tokenize({n: [{"caption": t}] for n, t in enumerate(side)}) for side in texts[::-1]
    ]
    with redirect_stdout(sys.stderr):
        *_, (cider, _) = (metric.compute_score(*tokens) for metric in (Bleu(4), Rouge(), Cider()))
    return 100 * cider


def _score_with_paracap(texts: Texts) -> float | None:
    tokenizer._tokenize_piece.cache_clear()  # A repeat must not be quicker than a first call.
    return score(texts[0], [[text] for text in texts[1]], full=False).values["cider"]
