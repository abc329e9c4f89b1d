"""One run of one test, from its setup to its teardown. A rerun plugin may start another."""

from dataclasses import dataclass, field

from msgspec import structs

from ..results import Finding, Result, add_finding, create_error_result
from ..runner.case import Outcome


@dataclass
class Attempt:
    test: str
    outcomes: list[Outcome] = field(default_factory=list)
    reported_count: int = 0
    """How many of the outcomes a report has already accounted for."""
    has_run_body: bool = False
    has_passed: bool = True
    error: str | None = None
    """The type and location of the first failure that is not a verdict."""

    @property
    def results(self) -> list[Result]:
        return [outcome.result for outcome in self.outcomes]

    def pop_unreported_results(self) -> list[Result]:
        results, self.reported_count = self.results[self.reported_count :], len(self.outcomes)
        return results

    def get_final_outcomes(self, is_saving: bool) -> list[Outcome]:
        """A verdict's own failure leaves a result fit to accept. Any other failure invalidates what was measured."""
        if self.error and not self.outcomes:
            return [Outcome(create_error_result(self.test, self.error))]
        if not (self.error or (is_saving and not self.has_passed)):
            return self.outcomes
        outcomes = []
        for outcome in self.outcomes:
            result = outcome.result
            if result.verdict == "saved":
                result = add_finding(result, Finding("new", "not saved, since the test did not pass"))
            if self.error:
                result = add_finding(result, Finding("error", self.error))
            outcomes.append(structs.replace(outcome, result=result, should_save=False))
        return outcomes
