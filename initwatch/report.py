"""The answer that users hold: a diagnosis that can show itself, and fail a test."""

from __future__ import annotations

from initwatch.diagnosis import Diagnosis
from initwatch.display.terminal import report_text


class Report(Diagnosis):
    """What is wrong with a model, and its layers' statistics in one step. It is true when it is `ok`."""

    def raise_on_alarm(self) -> None:
        """Raise an `AssertionError` that holds the findings, unless the report is `ok`.

        It also raises when the model could not be measured, so that a test cannot pass by seeing nothing.
        """
        __tracebackhide__ = True  # pytest then shows the caller's line
        if not self.ok:
            raise AssertionError(report_text(self, table=False))

    def __repr__(self) -> str:
        return report_text(self)

    def _repr_html_(self) -> str:
        from initwatch.display.notebook import report_html  # late, as it loads Plotly

        return report_html(self)
