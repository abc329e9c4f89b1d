"""Wall time and peak memory of whole commands, on small inputs and on inputs ten times the size.

python -m benchmarks.speed [--analyze PATH] [PART ...]

PATH is onnx-perf-test's analyze_onnx_profile, from an environment of its own.
"""

import argparse
import csv
import json
import os
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from msgspec import structs

from pytest_nvbenjo.baselines import codec
from pytest_nvbenjo.baselines.store import Store

COMMAND = str(Path(sys.executable).with_name("nvbenjo-bench"))
PYTEST = (sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider")
ENVIRONMENT = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "ORT_DISABLE_TELEMETRY": "1", "PYTHONDONTWRITEBYTECODE": ""}


def time_command(*command):
    """Seconds, and MiB of the largest process. What the command prints is left in out.txt."""
    with open("out.txt", "w") as out:
        start = time.perf_counter()
        process = subprocess.Popen(command, env=os.environ | ENVIRONMENT, stdout=out, stderr=out)
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{command} failed:\n{Path('out.txt').read_text()[-3000:]}")
    return time.perf_counter() - start, usage.ru_maxrss >> 10


@contextmanager
def enter_temporary_directory():
    with tempfile.TemporaryDirectory() as directory:
        os.chdir(directory)
        yield
        os.chdir(tempfile.gettempdir())


def print_time(label, *command):
    print("{}: {:.2f} s, {} MiB".format(label, *time_command(*command)), flush=True)


def time_start_up(arguments):
    Path("test_plain.py").write_text("def test_plain(): pass")
    for label, extra, pairs in (("pytest", (), 40), ("pytest -n 2", ("-p", "xdist", "-n2"), 12)):
        # Any -p makes pytest search the entry points, as every ordinary run does.
        ours, empty = ((*PYTEST, *extra, "-p", name) for name in ("nvbenjo", "colorsys"))
        added = [time_command(*ours)[0] - time_command(*empty)[0] for _ in range(pairs)]
        print(f"added to {label}, unused: {statistics.median(added) * 1e3:.0f} ms")
    print(f"--help: {statistics.median(time_command(COMMAND, '--help')[0] for _ in range(15)):.3f} s")


def write_profile(megabytes):
    import numpy as np
    import onnx
    import onnxruntime

    body = " ".join(f"x{n + 1} = {('Sin', 'Cos', 'Tanh', 'Erf')[n % 4]}(x{n})" for n in range(400))
    text = f'<ir_version: 9, opset_import: ["": 17]> chain (float[512] x0) => (float[512] x400) {{ {body} }}'
    settings = onnxruntime.SessionOptions()
    settings.enable_profiling = True
    session = onnxruntime.InferenceSession(onnx.parser.parse_model(text).SerializeToString(), settings)
    for _ in range(round(megabytes * 3.2)):
        session.run(None, {"x0": np.ones(512, np.float32)})
    return Path(session.end_profiling())


def time_profiles(arguments):
    for megabytes in (20, 200):
        with ProcessPoolExecutor(1) as executor:  # A child's peak memory starts at its parent's.
            path = executor.submit(write_profile, megabytes).result()
        size = f"{path.stat().st_size / 1e6:.0f} MB"
        print_time(f"profile, {size}", COMMAND, "profile", path, f"--output={megabytes}")
        if arguments.analyze:
            print_time(f"analyze_onnx_profile, {size}", arguments.analyze, path)
            theirs = dict(re.findall(r"^(\w+): ([\d.e-]+) ±", Path("out.txt").read_text(), re.MULTILINE))
            rows = csv.DictReader(next(Path(str(megabytes)).glob("*.operators.csv")).read_text().splitlines())
            worst = max(abs(float(row["mean_s"]) * 1e3 / float(theirs[row["name"]]) - 1) for row in rows)
            print(f"  the operators' totals differ by at most {worst:.4%}")


def time_store(arguments):
    shape = ("--shape=1x3x64x64", "--threads=1")
    time_command(COMMAND, "run", "torchvision:resnet18", *shape, "--save", "--baseline=one", "--json=one.json")
    one = json.loads(Path("one.json").read_text())
    for count in (200, 2000):
        ids = [f"test_many.py::test_many[{number}]" for number in range(count)]
        entries = [one["measured"][0]["entry"] | {"id": id, "test": id, "file": "test_many.py"} for id in ids]
        run = one | {
            "results": [one["results"][0] | {"id": id} for id in ids],
            "measured": [{"entry": entry, "adoptable": True} for entry in entries],
        }
        Path("run.json").write_text(json.dumps(run))
        print_time(f"accept, {count} cases", COMMAND, "accept", "run.json", f"--baseline={count}")
        print_time(f"compare, {count} cases", COMMAND, "compare", str(count), "run.json")
        print_time(
            f"report, {count} cases", COMMAND, "report", "run.json", "--html=a.html", "--csv=a.csv", "--markdown=a.md"
        )


def time_history(arguments):
    """200 tests in 500 commits, each of which saves `saved_count` of them."""
    time_command(COMMAND, "run", "torchvision:resnet18", "--shape=1x3x64x64", "--threads=1", "--save", "--baseline=one")
    (entry,) = Store(Path("one")).read_entries()
    for saved_count in (4, 40):
        stream, entries = [], {}
        for number in range(500):
            committer = f"committer test <test@localhost> {1_700_000_000 + number * 86400} +0000"
            stream.append(f"commit refs/heads/main\n{committer}\ndata 0\n".encode())
            for index in range(200) if number == 0 else random.Random(number).sample(range(200), saved_count):
                old = entries.get(index, structs.replace(entry, id=f"test_many.py::test_many[{index}]"))
                factor = old.latency_factor * random.Random(number * 200 + index).uniform(0.95, 1.07)
                entries[index] = new = structs.replace(
                    old, first_entry=old.lineage, latency_factor=factor, reason=f"change {number}"
                )
                path, data = Store(Path("bench_baselines")).get_entry_path(new), codec.encode_entry(new)
                stream.append(f"M 100644 inline {path}\ndata {len(data)}\n".encode() + data)
        with enter_temporary_directory():
            subprocess.run(["git", "init", "-q", "-b", "main"], check=True)
            subprocess.run(["git", "fast-import", "--quiet"], input=b"".join(stream), check=True)
            subprocess.run(["git", "reset", "-q", "--hard"], check=True)
            print_time(f"history, {saved_count} saves a commit", COMMAND, "history", "--html=history.html")


PARTS = {part.__name__.removeprefix("time_"): part for part in (time_start_up, time_profiles, time_store, time_history)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=", ".join(PARTS))
    parser.add_argument("--analyze", type=os.path.abspath)
    arguments = parser.parse_args()
    for name in arguments.parts or PARTS:
        with enter_temporary_directory():
            PARTS[name](arguments)
