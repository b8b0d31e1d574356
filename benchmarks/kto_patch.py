"""How much of the patch that added KTO to PaddleNLP the built-in cases cover, and compare.

It puts the installed paddlenlp in a git repository whose last commit adds the patch's three files, and runs
``multigpu gate`` there. Arguments go to pytest.

python benchmarks/kto_patch.py [kto] [-n 2]
"""

import importlib.util
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

PATCH = [
    "paddlenlp/transformers/kto_criterion.py",
    "paddlenlp/transformers/tensor_parallel_utils.py",
    "paddlenlp/trl/kto_trainer.py",
]
TARGET = 90


def make_repository(root):
    def git(*arguments):
        identity = ["-c", "user.name=benchmark", "-c", "user.email=benchmark@example.invalid"]
        subprocess.run(["git", *identity, "-c", "commit.gpgsign=false", *arguments], cwd=root, check=True)

    shutil.copytree(Path(importlib.util.find_spec("paddlenlp").origin).parent, root / "paddlenlp")
    (root / ".gitignore").write_text("__pycache__/\n")
    (root / "codecov.yml").write_text(
        f"coverage: {{status: {{patch: {{default: {{target: {TARGET}%}}}}}}}}\n"
    )
    # The parallel status is reported here, and the check is that all which is covered is also compared.
    (root / "pytest.ini").write_text("[pytest]\nmultigpu_parallel_target = 0%\n")
    git("init", "--quiet")
    git("add", ".", *(f":!{path}" for path in PATCH))
    git("commit", "--quiet", "--message=PaddleNLP without KTO")
    git("add", *PATCH)
    git("commit", "--quiet", "--message=Add KTO")


def main():
    with tempfile.TemporaryDirectory(prefix="kto-patch-") as name:
        root, verdict = Path(name, "repository"), Path(name, "verdict.json")
        make_repository(root)
        gate = [sys.executable, "-m", "harness", "gate", "--base=HEAD~", "--source=paddlenlp"]
        status = subprocess.run([*gate, f"--json={verdict}", "--", *sys.argv[1:]], cwd=root).returncode
        if status:
            return status
        found = json.loads(verdict.read_text())

    rows = {}
    for path in PATCH:
        hits, misses = (set(found["files"][path][kind]) for kind in ("hits", "misses"))
        rows[path] = (len(hits | misses), len(hits), len(hits - set(found["uncompared"].get(path, ()))))
    _, covered, compared = total = tuple(map(sum, zip(*rows.values(), strict=True)))
    print()
    for label, row in {"": ("lines", "covered", "compared"), **rows, "patch": total}.items():
        print(f"{label:48}", *(f"{cell:>8}" for cell in row))
    print(f"patch coverage: {found['patch']['percent']}%")
    print(next(status["message"] for status in found["statuses"] if status["name"] == "parallel"))
    print("compared: run by a rank of a parallel job that matched its baseline")
    if compared < covered:
        print(f"FAILED: {covered - compared} covered lines end in no passing comparison")
    return int(compared < covered)


if __name__ == "__main__":
    sys.exit(main())
