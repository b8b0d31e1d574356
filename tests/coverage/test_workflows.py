"""The workflows: what keeps forks harmless, and the reusable gate's own shell steps."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from tests.coverage.project import open_pull_request

ROOT = Path(__file__).parents[2]
WORKFLOWS = [*ROOT.glob("ci/*.yml"), *ROOT.glob(".github/workflows/*.yml")]
ON = True  # YAML reads the key `on` as a boolean.


@pytest.mark.parametrize("file", WORKFLOWS, ids=lambda file: str(file.relative_to(ROOT)))
def test_a_fork_gets_no_write_token_no_shell_and_no_gpu_runner(file):
    workflow = yaml.safe_load(file.read_text())
    assert "pull_request_target" not in workflow[ON]
    assert "write" not in workflow["permissions"].values() or "comment" in file.name
    for job in workflow["jobs"].values():
        if "self-hosted" in str(job):
            assert "head.repo.full_name == github.repository" in job["if"]
        for step in job.get("steps", ()):
            assert "${{" not in step.get("run", "")
            if "actions/cache" in step.get("uses", "") and "/restore" not in step["uses"]:
                assert "github.event_name == 'push'" in step["if"]
            if "checkout" in step.get("uses", ""):
                assert step["with"]["persist-credentials"] is False
                assert "ref" not in step["with"] or "comment" not in file.name


def test_the_steps_run_a_shard_and_judge_it(repository):
    open_pull_request(repository, head={"pkg/more.py": "a = 1\nb = 2\n"})
    (repository.root / ".venv").symlink_to(sys.prefix)
    (repository.beside / "reports/coverage-unit").mkdir(parents=True)
    repository.report({"pkg/more.py": "hh"}, "reports/coverage-unit/coverage.xml")
    jobs = yaml.safe_load((ROOT / "ci/multigpu-gate.yml").read_text())["jobs"]
    scripts = {step.get("name"): step.get("run") for job in jobs.values() for step in job["steps"]}
    variables = {"BASE": "main", "OPTIONS": "--source pkg", "VENV": ".venv", "SHARD": "1/1"}
    variables |= {
        "XDG_CACHE_HOME": os.devnull,
        "PYTEST_ARGUMENTS": "tests",
        "RUNNER_TEMP": str(repository.beside),
        "GITHUB_RUN_ATTEMPT": "2",
    }

    def step(name):
        command = ["bash", "-eo", "pipefail", "-c", scripts[name]]
        return subprocess.check_output(command, cwd=repository.root, env=os.environ | variables, text=True)

    assert "result: passed (shard 1/1" in step("Run the cases")
    saved = next(step for step in jobs["cases"]["steps"] if "cache/save" in step.get("uses", ""))
    assert any(Path(saved["with"]["path"].replace("${{ runner.temp }}", str(repository.beside))).iterdir())
    (repository.beside / "multigpu").rename(repository.beside / "shards")
    assert "patch: passed: 100.00% of diff hit" in step("Judge")
