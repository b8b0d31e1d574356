"""A gate's summary as JUnit XML. Statuses and problems are tests too, so a red gate never reads as green."""

from collections.abc import Mapping
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from harness.report.summary import Summary, printable

_MARKS = {"failed": "failure", "skipped": "skipped", "declared skip": "skipped", "known bug": "skipped"}


def junit(summary: Summary, seconds: Mapping[str, float]) -> str:
    suites = Element("testsuites")
    suite = SubElement(suites, "testsuite", name="multigpu")

    def add(group: str, name: str, mark: str | None, message: str, time: float = 0.0) -> None:
        test = SubElement(suite, "testcase", classname=printable(group), name=printable(name))
        test.set("time", f"{time:.3f}")
        if mark:
            # XML cannot hold control characters, even escaped.
            lines = [printable(line) for line in message.strip().split("\n")]
            SubElement(test, mark, message=lines[0]).text = "\n".join(lines)

    for case in summary.cases or ():
        file, _, name = case.id.partition("::")
        module = file.removesuffix(".py").replace("/", ".")
        add(module, name or file, _MARKS.get(case.outcome), case.message, seconds.get(case.id, 0.0))
    for status in summary.coverage.statuses if summary.coverage else ():
        mark = "skipped" if status.met is None else None if status.passed else "failure"
        add("coverage", status.rule.name, mark, status.message)
    for number, problem in enumerate(summary.problems, 1):
        add("gate", f"problem {number}", "error", problem)

    suite.set("tests", str(len(suite)))
    for mark, total in (("failure", "failures"), ("error", "errors"), ("skipped", "skipped")):
        suite.set(total, str(len(suite.findall(f"testcase/{mark}"))))
    indent(suites)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{tostring(suites, encoding="unicode")}\n'
