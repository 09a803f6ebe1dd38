"""The codes of the caveats that accompany scores. Programs test the code; the message is only displayed."""

from enum import StrEnum, auto

type Notes = dict[str, str]
"""Messages by `NoteCode`, in display order."""


class NoteCode(StrEnum):
    """The values are stored in results.json, so changing one needs a migration."""

    SINGLE_IMAGE = auto()
    FEW_IMAGES = auto()
    EMPTY_PREDICTIONS = auto()
    EMPTY_REFERENCES = auto()
    MISSING_PREDICTIONS = auto()
    NOT_ENGLISH = auto()
    METEOR_UNAVAILABLE = auto()
    UNKNOWN_OBJECT_NAMES = auto()
    PARTIAL_OBJECT_LABELS = auto()
    IMAGE_IGNORED = auto()
    UNOFFICIAL_SPLIT = auto()
    UNREADABLE_IMAGES = auto()
    TRAINING_IMAGES_EXCLUDED = auto()
    TRAINING_IMAGES_SCORED = auto()
    UNKNOWN_PRETRAINING_DATA = auto()
    BASELINE_NOT_BEATEN = auto()
    DECODING_CHANGED = auto()


def serialize_notes(notes: Notes) -> dict[str, list[str]]:
    """Return the `notes` and `note_codes` keys of a command's `--json` output."""
    return {"notes": list(notes.values()), "note_codes": list(notes)}
