"""METEOR 1.5 (Denkowski and Lavie 2014), aligned by the Java program that pycocoevalcap bundles."""

import shutil
import subprocess
from collections.abc import Sequence
from importlib.resources import files

import numpy as np

from paracap.common.errors import UserError
from paracap.common.extras import format_install_command
from paracap.metrics.bootstrap import Measure

# The program's parameters for English. Its stages match exact words, stems, synonyms and paraphrases.
ALPHA, BETA, GAMMA, DELTA = 0.85, 0.2, 0.6, 0.75
STAGE_WEIGHTS = (1.0, 0.6, 0.8, 0.6)

# Its statistics for a text. Each pair of columns is (candidate, reference).
WORDS, FUNCTION_WORDS, STAGES, CHUNKS, MATCHED = slice(0, 2), slice(2, 4), slice(4, 20), 20, slice(21, 23)


class MeteorUnavailable(UserError):
    """METEOR cannot be computed on this machine. The message says how to fix that."""


def compute_meteor(candidates: Sequence[str], references: Sequence[Sequence[str]]) -> Measure:
    """Return the corpus score of tokenized texts."""
    rows = _align(candidates, references)
    # A text that matches its reference whole and in order is not fragmented at all.
    rows[(rows[:, MATCHED] == rows[:, WORDS]).all(axis=1) & (rows[:, CHUNKS] == 1), CHUNKS] = 0
    return Measure(rows, _compute_from_totals)


def _align(candidates: Sequence[str], references: Sequence[Sequence[str]]) -> np.ndarray:
    """Send all requests at once: pycocoevalcap's line-by-line wrapper deadlocks if Java stops early."""
    requests = "".join(
        " ||| ".join(text.replace("|||", "") for text in ["SCORE", *group, candidate]) + "\n"
        for candidate, group in zip(candidates, references, strict=True)
    )
    try:
        java = subprocess.run(
            _build_command(), input=requests, capture_output=True, encoding="utf-8", check=False
        )
    except OSError as error:
        raise MeteorUnavailable(f"Java did not start ({error}). Install a working Java runtime.") from error
    output_lines = java.stdout.splitlines()
    if java.returncode or len(output_lines) != len(candidates):
        reason = (java.stderr or java.stdout).strip().partition("\n")[0] or f"exit status {java.returncode}"
        raise MeteorUnavailable(f"Java failed ({reason}). It needs a working runtime and 2 GB of memory.")
    return np.loadtxt(output_lines, ndmin=2)


def _build_command() -> list[str]:
    try:
        jar = files("pycocoevalcap") / "meteor" / "meteor-1.5.jar"
    except ModuleNotFoundError:
        raise MeteorUnavailable(
            f"It needs Java on the PATH, and: {format_install_command('meteor')}"
        ) from None
    if not shutil.which("java"):
        raise MeteorUnavailable("Install Java, for example with `apt install default-jre-headless`.")
    options = ["-", "-", "-stdio", "-l", "en", "-norm"]
    return ["java", "-Xmx2G", "-Dfile.encoding=UTF-8", "-jar", str(jar), *options]


def _compute_from_totals(totals: np.ndarray) -> np.ndarray:
    """Compute the final score as the Java program does, so that it can be repeated on resamples."""
    by_stage = totals[STAGES].reshape(len(STAGE_WEIGHTS), 2, *totals[WORDS].shape)
    content, function = np.tensordot(STAGE_WEIGHTS, by_stage, axes=1)
    lengths = DELTA * (totals[WORDS] - totals[FUNCTION_WORDS]) + (1 - DELTA) * totals[FUNCTION_WORDS]
    with np.errstate(invalid="ignore"):  # With no match at all these are 0/0, and the score is 0.
        precision, recall = (DELTA * content + (1 - DELTA) * function) / lengths
        mean = precision * recall / (ALPHA * precision + (1 - ALPHA) * recall)
        fragmentation = totals[CHUNKS] / totals[MATCHED].mean(axis=0)
    return np.nan_to_num(mean * (1 - GAMMA * fragmentation**BETA))
