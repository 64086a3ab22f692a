"""What a verdict means in practice: for a forecast, at a threshold, and in each group."""

import dataclasses

from tsmix._src.audit.audit import Scope, score_questions, summarise
from tsmix._src.audit.decisions import acted_on, decisions, typical_claim
from tsmix._src.audit.figures import Figures
from tsmix._src.audit.rows import Rows
from tsmix._src.audit.scoring import Forecast
from tsmix._src.audit.words import listing, percent
from tsmix._src.diagnosis.result import Diagnosis


def with_effects(
    result: Diagnosis,
    raw: Rows,
    calibrated: Rows | None,
    scope: Scope,
    threshold: float | None,
    seed: int,
) -> Diagnosis:
    def measured(rows: Rows) -> tuple[Figures, Forecast]:
        questions = score_questions(rows, scope)
        figures = summarise(questions, scope, rows.multilabel, seed)
        figures.get("event", {}).pop("class", None)  # a pytree's leaves are numbers
        return figures, acted_on(questions)

    before, forecast = measured(raw)
    after = changes = None
    if calibrated is not None:
        after, new_forecast = measured(calibrated)
        changes = decisions(forecast, new_forecast, scope.event is not None, threshold)
    reason = result.reason
    if scope.groups is not None:
        reason += _group_sentence((after or before)["groups"], after is not None)
    return dataclasses.replace(
        result,
        reason=reason,
        summary=_summary(typical_claim(forecast), scope, raw.multilabel),
        before=before,
        after=after,
        decisions=changes,
        classes=tuple(scope.classes),
        positive_class=None if raw.multilabel else scope.event,
        mode=scope.mode,
    )


def _summary(claim: Figures, scope: Scope, multilabel: bool) -> str:
    says, observed = percent(claim["says"]), percent(claim["observed"])
    if multilabel:
        return f"When this model gives a label {says}, the label applies {observed} of the time."
    if scope.event is None:
        return f"When this model says {says}, it is right {observed} of the time."
    name = scope.classes[scope.event]
    name = f"class {name}" if name.isdigit() else f"'{name}'"
    return f"When this model says {says} for {name}, that happens {observed} of the time."


def _group_sentence(groups: dict[str, Figures], calibrated: bool) -> str:
    when = "After that calibrator" if calibrated else "As the model is"
    if bad := [name for name, figures in groups.items() if figures["miscalibrated"]]:
        these = "these groups are" if bad[1:] else "this group is"
        return f" {when}, {these} {'still ' * calibrated}badly calibrated: {listing(bad)}."
    if all(figures["too_small"] for figures in groups.values()):
        return " Every group is too small to judge."
    return f" {when}, no group is shown to be badly calibrated."
