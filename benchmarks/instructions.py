"""The noise-free peer: instruction counts under callgrind, on the edits that `benchmarks.gate held-out` has sized.

python -m benchmarks.instructions [MODEL ...]
"""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tabulate import tabulate

from .calibrate import create_callable, load_calibration
from .edits import HARMLESS_EDITS, REAL_EDITS
from .workloads import BY_NAME

MODELS = Path(__file__).parent.resolve() / "runs" / "held-out" / "models"
TOLERANCE = 0.03


def count_calls(tests):
    """Runs under callgrind, which writes its counts at each call of getppid."""
    if any(BY_NAME[name].runtime == "torch" for name, _, _ in tests):  # The import takes minutes here.
        import torch

        torch.set_num_threads(1)
    calls = [create_callable(BY_NAME[name], MODELS, edit, amount, 1) for name, edit, amount in tests]
    for call in calls:
        call()
    subprocess.run(["callgrind_control", "--instr=on", str(os.getpid())], check=True, capture_output=True)
    for call in calls:
        os.getppid()
        call()
    os.getppid()


def main(names):
    edits = [(name, each.__name__, 2 * TOLERANCE) for name, each in REAL_EDITS["held-out"]]
    edits += [(name, each.__name__, 0) for name, each in HARMLESS_EDITS["held-out"]]
    edits = [edit for edit in edits if edit[0] in names or not names]
    sizes = {edit: load_calibration(MODELS, *edit, 1) for edit in edits}
    tests = [(name, None, 0) for name in dict.fromkeys(name for name, _, _ in edits)]
    tests += [(name, edit, sizes[name, edit, target]["amount"]) for name, edit, target in edits]
    with tempfile.TemporaryDirectory() as directory:
        options = ["--instr-atstart=no", "--dump-before=getppid", f"--callgrind-out-file={directory}/counts"]
        start = time.monotonic()
        subprocess.run(
            [
                "valgrind",
                "-q",
                "--tool=callgrind",
                *options,
                sys.executable,
                "-m",
                __spec__.name,
                "--count",
                json.dumps(tests),
            ],
            check=True,
        )
        seconds = (time.monotonic() - start) / len(tests)
        dumps = sorted(Path(directory).glob("counts.*"), key=lambda path: int(path.suffix[1:]))[-len(tests) :]
        totals = [int(re.search(r"^(?:summary|totals): (\d+)", path.read_text(), re.MULTILINE)[1]) for path in dumps]
    counts = {(name, edit): total for (name, edit, _), total in zip(tests, totals, strict=True)}
    rows = [
        (name, edit, sizes[name, edit, target]["true"], counts[name, edit] / counts[name, None] - 1)
        for name, edit, target in edits
    ]
    print(tabulate(rows, ["model", "edit", "paired run", "instructions"], "github", floatfmt="+.1%"))
    for label, is_real in (("real edits", True), ("harmless edits", False)):
        changes = [row[3] for row, edit in zip(rows, edits, strict=True) if bool(edit[2]) == is_real]
        print(f"{label} beyond {TOLERANCE:.0%}: {sum(change > TOLERANCE for change in changes)} of {len(changes)}")
    print(f"{seconds:.0f} s a model")


if __name__ == "__main__":
    count_calls(json.loads(sys.argv[2])) if sys.argv[1:2] == ["--count"] else main(sys.argv[1:])
