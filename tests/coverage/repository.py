"""A real git repository in which the real commands run."""

import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from textwrap import dedent
from xml.sax.saxutils import quoteattr

import pytest

from harness.cli import main
from harness.coverage.patch.source import project_at


def statements(count, name="x"):
    return "".join(f"{name}{number} = {number}\n" for number in range(1, count + 1))


def cobertura(files, sources=()):
    """`files` spells each file a character a line: h is a hit, m a miss, p a partial, a dot no statement."""
    forms = {"h": 'hits="1"', "m": 'hits="0"', "p": 'hits="1" branch="true" condition-coverage="50% (1/2)"'}
    classes = "".join(
        f"<class filename={quoteattr(path)}><lines>\n"
        + "".join(f'<line number="{n}" {forms[mark]}/>\n' for n, mark in enumerate(marks, 1) if mark != ".")
        + "</lines></class>\n"
        for path, marks in files.items()
    )
    listed = "".join(f"<source>{source}</source>" for source in sources)
    return (
        f'<?xml version="1.0" ?>\n<coverage><sources>{listed}</sources>'
        f"<packages><package><classes>\n{classes}</classes></package></packages></coverage>\n"
    )


@dataclass(frozen=True)
class Ran:
    status: int
    output: str
    json: dict
    comment: str

    @property
    def patch(self):
        return tuple(self.json["patch"][key] for key in ("hits", "misses", "partials", "percent"))

    @property
    def statuses(self):
        return {status["name"]: status["passed"] for status in self.json["statuses"]}


class Repository:
    """Starts on `main`. Reports and results go beside the checkout."""

    def __init__(self, root, capfd):
        self.root, self.beside, self.capfd = Path(root), Path(root).parent, capfd
        if not self.root.exists():
            self.root.mkdir()
            self.git("init", "--initial-branch=main")

    def git(self, *arguments):
        identity = ("-c", "user.name=Test", "-c", "user.email=test@example.invalid")
        command = ["git", *identity, *map(str, arguments)]
        return subprocess.run(
            command, cwd=self.root, check=True, capture_output=True, text=True
        ).stdout.strip()

    def write(self, files):
        """None deletes a file."""
        for name, text in files.items():
            file = self.root / name
            file.parent.mkdir(parents=True, exist_ok=True)
            if text is None:
                file.unlink()
            else:
                file.write_bytes(text if isinstance(text, bytes) else dedent(text).encode())

    def commit(self, files=None):
        self.write(files or {})
        self.git("add", "--all")
        self.git("commit", "--allow-empty", "--message=change")

    def pull_request(self, base, head):
        self.commit(
            {".gitignore": "__pycache__\n.coverage*\n!.coveragerc\n.multigpu\n.pytest_cache\n", **base}
        )
        self.git("switch", "--create", "feature")
        self.commit(head)

    def report(self, files, name="coverage.xml", sources=()):
        (self.beside / name).write_text(cobertura(files, sources))
        return self.beside / name

    def python(self, *arguments):
        return subprocess.run(
            [sys.executable, *map(str, arguments)], cwd=self.root, capture_output=True, text=True, timeout=300
        )

    def measure(self, script, *options, name="data"):
        """Run a script under coverage.py, and return its data file."""
        (self.beside / "script.py").write_text(f"import sys; sys.path.insert(0, '')\n{script}")
        data = self.beside / name
        done = self.python(
            "-m", "coverage", "run", f"--data-file={data}", *options, self.beside / "script.py"
        )
        assert done.returncode == 0, done.stderr
        return data

    def command(self, *arguments):
        project_at.cache_clear()
        self.capfd.readouterr()
        with pytest.MonkeyPatch.context() as patch:
            patch.chdir(self.root)
            status = main(list(map(os.fspath, arguments)))
        return status, "".join(self.capfd.readouterr())

    def verdict(self, command, *arguments, base="main"):
        result, comment = self.beside / "verdict.json", self.beside / "comment.md"
        status, output = self.command(
            command, "--base", base, "--json", result, "--markdown", comment, *arguments
        )
        assert "Traceback" not in output or command == "gate", output
        ran = Ran(status, output, json.loads(result.read_text()), comment.read_text())
        assert ran.json["passed"] is (status == 0)
        return ran

    def judge(self, report, *arguments, base="main"):
        """`report` is a file, or what `cobertura` takes."""
        file = self.report(report) if isinstance(report, dict) else report
        return self.verdict("coverage", *arguments, "--report", file, base=base)
