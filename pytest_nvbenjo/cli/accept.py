"""`nvbenjo-bench accept`."""

from argparse import Namespace

from ..baselines.entry import Entry
from ..baselines.store import Store
from ..errors import BenchError
from ..report import review
from ..report import run as runs
from ..terminal import escape_line
from .selection import compile_matcher


def _describe_refusal(update: review.Update) -> str | None:
    entry = update.measured.entry
    if newer := update.find_newer_entry():
        return f"{entry.id} is from {entry.saved_at}, but its baseline on {newer.machine} is newer ({newer.saved_at})"
    return f"{entry.id} leaks memory" if update.has_new_leak else None


def run_command(arguments: Namespace) -> int:
    matches, run, store = compile_matcher(arguments.k), runs.read_run(arguments.run), Store(arguments.directory)

    def is_selected(entry: Entry) -> bool:
        names = {entry.id, entry.test, entry.test.partition("[")[0], entry.file}
        return matches(entry.id) and not (arguments.tests and names.isdisjoint(arguments.tests))

    if not (updates := review.plan_updates(run, store, is_selected)):
        selection = " and ".join(map(repr, filter(None, [*arguments.tests, arguments.k])))
        raise BenchError(f"{arguments.run} has no result to accept{f' that matches {selection}' * bool(selection)}")
    print(*map(escape_line, review.describe_updates(updates)), sep="\n")
    if not arguments.force and (refusals := list(filter(None, map(_describe_refusal, updates)))):
        raise BenchError(f"{'; '.join(refusals)}. Nothing was written: leave such tests out with -k, or pass --force")
    if arguments.dry_run:
        print("nothing was written, since this is a dry run")
        return 0
    review.apply_updates(updates, store, arguments.reason)
    for line in review.describe_totals(updates, store):
        print(escape_line(line))
    return 0
