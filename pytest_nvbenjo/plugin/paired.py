"""Gates a case against another side that is measured now: a git revision, an interpreter, or earlier releases."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from msgspec import structs

from ..analysis.diff_traces import find_replaced_releases
from ..baselines import codec
from ..baselines.entry import SCHEMA, Baseline, Entry
from ..baselines.store import Store
from ..errors import ChildError
from ..results import Finding, Result, add_finding, add_note, replace_findings
from ..runner.case import Case, Outcome, RunConfig, load_reference, replace_result
from ..system import machine
from ..terminal import escape_lines
from ..units import format_change
from .revision import CaseRevision, Revisions


def _is_acceptable(finding: Finding) -> bool:
    """Return whether the finding fails a test, and a new baseline would resolve it."""
    return (finding.verdict == "regressed" and finding.kind != "budget") or finding.kind == "unbounded"


@dataclass(frozen=True)
class PairedGate:
    case: Case
    config: RunConfig
    revisions: Revisions
    stored: Sequence[Baseline]
    launch_case: Callable[[Sequence[Baseline], RunConfig], Outcome]

    def run_gate(self) -> Outcome:
        settings = self.revisions.settings
        if settings.has_revision:
            return self._compare_with_revision()
        outcome = self._compare_with_baseline()
        entry = self._find_entry(outcome)
        versions = (
            find_replaced_releases(entry.versions, outcome.measured.entry.versions)
            if entry and outcome.measured
            else {}
        )
        return self._compare_with_releases(outcome, entry, versions) if entry and versions else outcome

    def _compare_with_baseline(self) -> Outcome:
        return self.launch_case(self.stored, self.config)

    def _find_entry(self, outcome: Outcome) -> Entry | None:
        if outcome.measured is None or outcome.result.comparison is None:
            return None
        baseline = load_reference(self.stored, outcome.measured.entry, replace(self.config, revision=None))
        return baseline.entry if baseline else None

    def _run_pair(self, revision: CaseRevision) -> Outcome:
        options = self.case.options
        if options.scenario or options.instances:
            raise ChildError("scenarios and instances are compared with a stored baseline only")
        if self.case.is_cold_start and revision.overlay:
            raise ChildError("a cold start is compared with a stored baseline only, after an upgrade")
        return self.launch_case([], replace(self.config, revision=revision, should_export_baseline=False))

    def _compare_with_releases(self, outcome: Outcome, entry: Entry, versions: dict[str, str]) -> Outcome:
        """Both sides run today's code, so `outcome`, against the stored `entry`, still judges the code's own change."""
        revision = self.revisions.create_revision(self.case, versions)
        try:
            paired = self._run_pair(revision)
        except ChildError as error:
            print(escape_lines(str(error)))  # Reports get the summary alone: the detail may hold secrets.
            raise ChildError(f"not compared with {revision.name}: {error.summary}") from None
        result = add_note(paired.result, f"timed against {revision.name}")
        own_findings = [each for each in outcome.result.findings if _is_acceptable(each) and each.remedy != "upgrade"]
        if own_findings and result.verdict != "regressed" and result.comparison:
            change = format_change(result.comparison.latency_change)
            return replace_result(outcome, add_note(outcome.result, f"the upgrade alone changes latency by {change}"))
        if revision.fingerprint != entry.fingerprint and entry.schema == SCHEMA:
            text = "the model's own operators have changed since the baseline too, which this run did not measure"
            result = add_finding(result, Finding("inconclusive", text, "unbounded", remedy="paired run"))
            result = structs.replace(
                result,
                comparison=result.comparison and structs.replace(result.comparison, baseline_commit=entry.commit),
            )
        return replace_result(paired, result)

    def _compare_with_revision(self) -> Outcome:
        """Fall back to the stored baseline if the other side has the test but cannot run it."""
        checkout, versions = self.revisions.checkout, self._find_base_releases()
        revision = self.revisions.create_revision(
            self.case, versions if self.revisions.settings.against_versions else None
        )
        try:
            outcome = self._run_pair(revision)
        except ChildError as error:
            reason = f"not compared with {revision.name}: {error.summary}"
            if checkout and checkout.oversized_paths:
                reason += f"; {', '.join(checkout.oversized_paths)} is ignored by git and too large to copy"
            if not self.stored:
                raise ChildError(
                    f"{reason}; and the test has no stored baseline to fall back to", error.detail
                ) from None
            # Reports get the reason alone: the detail may hold secrets.
            print(escape_lines(f"{reason}\n{error.detail}"))
            outcome = self._compare_with_baseline()
            return replace_result(outcome, add_note(outcome.result, f"{reason}; the stored baseline was used"))
        if any(finding.kind == "absent" for finding in outcome.result.findings):
            return self._compare_absent(outcome, revision.name)
        result = self._state_shared_models(self._accept_intended(outcome), revision.shared_models)
        return replace_result(
            outcome, result if revision.has_other_environment else self._state_upgrades(result, outcome, versions)
        )

    @cached_property
    def _base_entries(self) -> list[Entry]:
        """The test's entries in the revision, or today's if the revision does not have their directory."""
        checkout, directory = self.revisions.checkout, self.revisions.settings.directory.resolve()
        if not (checkout and directory.is_relative_to(checkout.working_tree)):
            return [baseline.entry for baseline in self.stored]
        return Store(Path(checkout.directory, directory.relative_to(checkout.working_tree))).find_entries(self.case.id)

    def _find_base_releases(self) -> dict[str, str]:
        entries = self._base_entries or [baseline.entry for baseline in self.stored]
        newest = max(entries, key=lambda entry: (entry.generation, entry.saved_at), default=None)
        return find_replaced_releases(newest.versions, machine.get_runtime_versions()) if newest else {}

    def _compare_absent(self, outcome: Outcome, revision_name: str) -> Outcome:
        """The revision may have the test under another name, whose baseline then applies."""
        is_moved = outcome.measured and not self.stored and self.config.find_moved(outcome.measured.entry)
        if not is_moved:
            return outcome
        outcome = self._compare_with_baseline()
        return replace_result(
            outcome, add_note(outcome.result, f"{revision_name} has no such test; the stored baseline was used")
        )

    def _accept_intended(self, outcome: Outcome) -> Result:
        """A regression passes if the change also saves the test's baseline, and today's work passes against that."""
        result = outcome.result
        entry = self._find_entry(outcome)
        if not (entry and any(map(_is_acceptable, result.findings))):
            return result
        base_entries = self._base_entries
        # A first baseline shows no intent, unless its work is known to differ from the revision's.
        is_intended = bool(base_entries) or bool(result.comparison and result.comparison.is_work_changed)
        if not is_intended or codec.compute_digest(entry) in map(codec.compute_digest, base_entries):
            return result
        stored = self._compare_with_baseline().result
        if (
            not stored.comparison
            or stored.comparison.is_work_changed
            or stored.verdict not in ("unchanged", "improved")
        ):
            return add_note(
                result, "this change saves the baseline, but of other work than today's, so it was not accepted"
            )
        findings = [
            structs.replace(each, verdict="accepted", remedy="") if _is_acceptable(each) else each
            for each in result.findings
        ]
        note = "accepted, since this change also saves the baseline" + f": {entry.reason}" * bool(entry.reason)
        return add_note(replace_findings(result, findings), note)

    def _state_shared_models(self, result: Result, paths: list[str]) -> Result:
        if not paths:
            return result
        statement = f"git ignores {', '.join(paths)}, so both sides used the same file: a change to it was not compared"
        if self.revisions.settings.policy.is_strict:
            return add_finding(result, Finding("inconclusive", statement))
        return add_note(result, statement)

    def _state_upgrades(self, result: Result, outcome: Outcome, versions: dict[str, str]) -> Result:
        """Both sides shared one environment."""
        checkout = self.revisions.checkout
        if versions:
            releases = ", ".join(f"{name} {version}" for name, version in versions.items())
            text = (
                f"the revision's baseline has {releases}, but both sides used today's, so that upgrade was not measured"
            )
            return add_finding(result, Finding("inconclusive", text, remedy="upgrade"))
        if not (checkout and checkout.changed_lock_files):
            return result
        text = (
            f"{', '.join(checkout.changed_lock_files)} changed, but both sides share one interpreter, so that upgrade "
            "was not compared: see --bench-against-python"
        )
        uses_runtime = outcome.measured and not {"torch", "onnxruntime"}.isdisjoint(outcome.measured.entry.versions)
        is_relevant = checkout.has_runtime_upgrade and uses_runtime
        return add_finding(result, Finding("inconclusive", text)) if is_relevant else add_note(result, text)
