"""Times a model against the same test in another revision, each in processes of its own."""

import math

from msgspec import structs

from ..analysis.decision import decide_latency, should_stop
from ..analysis.diff_python import diff_python
from ..analysis.evidence import Assessment
from ..analysis.noise_model import REVISION_NOISE, Z_SUSPICIOUS
from ..analysis.stored_ratio import compare_pair
from ..analysis.summary import summarize_trials
from ..baselines.entry import Entry
from ..errors import BenchError
from ..measure.loop import MODEL, TWIN, Trial
from .case import Revision, RunConfig
from .compare_baseline import LatencyComparison
from .diff_work import diff_lines
from .record_trace import TracedModel
from .run_trial import Timer

_TRIAL_COUNTS_BY_PAIR = (1, 1, 2, 4)
"""Opening a pair runs the test's fixtures in two processes, which takes longer than a trial."""
_MAX_SAME_WORK_CHANGE = 0.02
_CERTAIN_CHANGE = math.log(3)
"""No machine alone has slowed a call this much."""
_TRIAL_SECONDS = 0.6


def compare_with_revision(timer: Timer, traced: TracedModel, old: Entry, revision: Revision) -> LatencyComparison:
    """On a GPU only one pair is alive at a time, since each process holds a context and a model there."""
    is_exclusive, trace = traced.device != "cpu", traced.trace
    python = diff_lines(old, traced)
    is_work_changed = python.is_changed or (old.fingerprint, old.settings) != (trace.fingerprint, trace.settings)
    trials: list[Trial] = []
    trial_count, timer.gpu = 0, None
    for index, pair_trial_count in enumerate(_TRIAL_COUNTS_BY_PAIR):
        with revision.open_pair(index, is_exclusive) as (ours, theirs):
            # The rounds of one pair are correlated, so they form one sample.
            trials.append(timer.run_trial({MODEL: ours, TWIN: theirs}, _TRIAL_SECONDS, pair_trial_count))
        trial_count += pair_trial_count
        timing = summarize_trials(trials, timer.block_size, REVISION_NOISE)
        assessment = structs.replace(compare_pair(timing), is_work_changed=is_work_changed)
        decision = decide_latency(assessment, timer.options.latency_tolerance)
        if should_stop(decision, trial_count) or timer.is_expired:
            break
    return LatencyComparison(assessment, timing)


def _is_undecided(assessment: Assessment, traced: TracedModel, old: Entry) -> bool:
    """Changed code can slow unchanged lines, which only a paired run shows."""
    python, tolerance = diff_lines(old, traced), traced.model.case.options.latency_tolerance
    decision = decide_latency(assessment, tolerance)
    if decision.verdict == "regressed":
        is_measured = decision.evidence is assessment.differential and python.added_fraction < tolerance
        if is_measured or decision.evidence.change > _CERTAIN_CHANGE:
            return False
    return (python.is_code_changed or python.has_cost) and python.total_fraction > tolerance


def compare_with_saved_commit(
    assessment: Assessment, timer: Timer, traced: TracedModel, old: Entry, config: RunConfig
) -> Assessment:
    """Where changed Python code is undecided, return a paired run against the commit that last changed the entry."""
    options, notes = traced.model.case.options, traced.model.notes
    if config.save or not (config.find_revision and options.fresh_process and _is_undecided(assessment, traced, old)):
        return assessment
    config.progress("timing the baseline's commit")
    try:
        revision = config.find_revision(old)
        other = revision.load_baseline()
        # A shallow clone's first commit has changed every file, and a save may have preceded further edits.
        if not other or other.entry.fingerprint != old.fingerprint or _has_other_code(old, other.entry):
            raise BenchError(f"{revision.name}, the last commit to change the baseline, has other code than it records")
        timer.elapsed_seconds = 0.0
        paired = compare_with_revision(timer, traced, other.entry, revision).assessment
    except BenchError as error:
        notes.append(f"the changed code was not timed against the baseline's: {getattr(error, 'summary', error)}")
        return assessment
    decision, earlier = (decide_latency(each, options.latency_tolerance) for each in (paired, assessment))
    is_suspicious = decision.evidence.change > Z_SUSPICIOUS * decision.evidence.standard_error
    if (
        decision.verdict == "inconclusive"
        and not is_suspicious
        and (earlier.verdict == "unchanged" or decision.is_unbounded)
    ):
        notes.append(f"a paired run against commit {revision.name} was too noisy to say more")
        return assessment
    notes.append(f"Python code changed, so it was timed against commit {revision.name}. A save ends that")
    return structs.replace(paired, contributions=assessment.contributions)


def _has_other_code(old: Entry, other: Entry) -> bool:
    python = diff_python(old, other, other.latency.median_s)
    return python.is_code_changed or max(abs(python.repeated_fraction), python.resized_fraction) > _MAX_SAME_WORK_CHANGE
