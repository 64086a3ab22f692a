"""The fit of one temperature."""

from tsmix._src.calibrators.record import Fit, Settings
from tsmix._src.checks.examples import Examples
from tsmix._src.temperature import fit_rows


def fit(rows: Examples, settings: Settings) -> Fit:
    found = fit_rows(rows)
    return {"temperature": found.temperature}, found.status
