"""`asv continuous` on two commits that differ in their extra work. Imported by asv, this is its benchmark too."""

import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import time
from pathlib import Path

from benchmarks.workloads import BY_NAME

JOB = json.loads(os.environ.get("BENCH_JOB", '{"workloads": []}'))
if any(BY_NAME[name].runtime == "torch" for name in JOB["workloads"]):
    import torch  # Here, so that asv's fork server pays for the import once.

AUTHOR = ("-c", "user.name=benchmark", "-c", "user.email=benchmark@localhost")
CONFIG = {
    "version": 1,
    "project": "workloads",
    "repo": ".",
    "branches": ["HEAD"],
    "benchmark_dir": "suite",
    "environment_type": "virtualenv",
    "build_command": [],
    "uninstall_command": [],
    "install_command": ['python -c "import shutil, sys; shutil.copy(*sys.argv[1:])" {build_dir}/extra.json {env_dir}'],
}


class Call:
    params = (JOB["workloads"],)

    def setup(self, name):
        workload, extra = BY_NAME[name], json.loads(Path(os.environ["ASV_ENV_DIR"], "extra.json").read_text())
        if workload.runtime == "torch":
            torch.set_num_threads(1)
        self.call = workload.to_callable(workload.create_unedited(Path(JOB["models"]), extra.get(name, 0)))
        self.call()

    def time_call(self, name):
        self.call()


def compare_revisions(directory, workloads, extra):
    """asv reports no time for a single case, so each gets an equal share of the run's."""
    project = directory / "asv"
    described = {"workloads": workloads, "models": str(directory / "models")}
    libraries = [str(Path(__file__).parents[1]), sysconfig.get_path("purelib")]
    environment = os.environ | {"BENCH_JOB": json.dumps(described), "HOME": str(project)}  # asv writes there.

    def run_asv(*command, check=True):
        return subprocess.run(command, cwd=project, env=environment, capture_output=True, text=True, check=check)

    asv = (sys.executable, "-m", "asv")
    if not (project / "env").exists():
        (project / "suite").mkdir(parents=True, exist_ok=True)
        (project / "suite" / "__init__.py").touch()
        shutil.copy(__file__, project / "suite" / "calls.py")
        (project / "asv.conf.json").write_text(json.dumps(CONFIG))
        run_asv("git", "init", "-q")
        run_asv(*asv, "machine", "--yes")
        run_asv(*asv, "setup", check=False)  # It exits with 1 when it succeeds.
        for packages in project.glob("env/*/lib/*/site-packages"):  # Saves installing torch once more.
            (packages / "libraries.pth").write_text("\n".join(libraries))
    for units in ({}, extra):
        (project / "extra.json").write_text(json.dumps(units))
        run_asv("git", "add", "extra.json")
        run_asv("git", *AUTHOR, "commit", "-qm", str(time.time()), "--allow-empty")
    start = time.monotonic()
    done = run_asv(*asv, "continuous", "--factor=1.02", "--interleave-rounds", "-e", "HEAD~1", "HEAD", check=False)
    seconds = (time.monotonic() - start) / len(workloads)
    if "BENCHMARKS" not in done.stdout or "failed" in done.stdout:
        raise SystemExit(f"asv did not run:\n{done.stdout}{done.stderr}")
    slower = re.findall(r"^\| \+ .*time_call\('(.+?)'\)", done.stdout, re.MULTILINE)
    tests = [
        {"tool": "asv", "workload": name, "seconds": seconds, "verdict": "regressed" if name in slower else "unchanged"}
        for name in workloads
    ]
    return {"exit_code": done.returncode, "tests": tests}
