"""What the commands say of the files that they read and write."""

from typing import Any

from tsmix._src.calibrators.calibrator import Calibrator
from tsmix._src.core.predictions import Predictions
from tsmix._src.report.words import counted, label

_COUNTS = {
    "dropped_missing": "Dropped for a missing cell",
    "dropped_ignored": "Dropped for an ignored label or a weight of 0",
    "clipped": "Clipped",
}


def reading_facts(rows: Predictions) -> dict[str, Any]:
    is_top_label = rows.kind == "confidences"
    return {
        "kind": "top_label" if is_top_label else rows.kind,
        "reading": rows.source.reading,
        "num_classes": None if is_top_label else rows.num_classes,
        "classes": rows.classes,
        "dropped": int((~rows.source.kept).sum()),
        **{key: getattr(rows.source, key) for key in _COUNTS},
    }


def reading_note(rows: Predictions) -> str:
    source = rows.source
    note = f"Read {counted(len(rows.scores), 'row')} of {source.name} as {source.reading}."
    for key, words in _COUNTS.items():
        if getattr(source, key):
            note += f" {words}: {counted(getattr(source, key), 'row')}."
    return note


def rewriting_note(rows: Predictions, method: str, out: str) -> str:
    added = f"It added {', '.join(rows.source.added)}. " if rows.source.added else ""
    return (
        f"Applied {label(method)}, and wrote {out} with new values in {rows.source.rewritten}. "
        f"{added}Everything else is as it was."
    )


def export_note(calibrator: Calibrator, out: str, onto: str | None) -> str:
    shape = f"float32 [batch, {calibrator.num_classes or 'classes'}]"
    written = f"Wrote {label(calibrator.method)} to {out}"
    note = f"{written}: from logits to calibrated_logits, both {shape}."
    if calibrator.inputs is not None:
        note = f"{written}: from all the fit's inputs to calibrated_logits, {shape}."
    if onto is not None:
        note = f"{written}: it is {onto}, with calibrated_logits in place of the model's scores."
    return f"{note} The decisions are outputs too." if calibrator.rules else note
