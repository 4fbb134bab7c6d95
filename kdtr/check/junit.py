"""A report as JUnit XML: a suite for each op, and one for what is wrong with the run itself."""

from xml.etree.ElementTree import Element, SubElement, indent, tostring

from kdtr.check.formatting import describe_result, printable
from kdtr.check.report import FAILED, Report
from kdtr.check.runner import Result
from kdtr.fixtures.verdict import Grade

_COUNTED = {"tests": "testcase", "failures": "failure", "errors": "error", "skipped": "skipped"}


def to_junit(report: Report) -> bytes:
    root = Element("testsuites", name="kdtr")
    for op in dict.fromkeys(result.op for result in report.results):
        suite = _add(root, "testsuite", name=op)
        for result in report.results:
            if result.op == op:
                _add_result(_add(suite, "testcase", classname=op, name=result.case), report, result)
    if problems := report.problems:
        suite = _add(root, "testsuite", name="kdtr")
        for status, name, message in problems:
            case = _add(suite, "testcase", classname="kdtr", name=name)
            _add(case, "failure" if status == FAILED else "error", message=message)
    for element in (root, *root):
        for attribute, tag in _COUNTED.items():
            element.set(attribute, str(sum(1 for _ in element.iter(tag))))
    indent(root)
    xml: bytes = tostring(root, "utf-8", xml_declaration=True)
    return xml + b"\n"


def _add(parent: Element, tag: str, text: str = "", **attributes: str) -> Element:
    """No character that XML forbids is printable."""
    element = SubElement(parent, tag, {key: printable(each) for key, each in attributes.items()})
    element.text = printable(text) or None
    return element


def _add_result(case: Element, report: Report, result: Result) -> None:
    text = describe_result(result)
    if result.grade is Grade.SKIPPED:
        _add(case, "skipped", message=result.detail)
    elif not report.settings.fails(result):
        gaps = {"unchecked": result.unchecked, "unknown": result.unknown, "untried": result.untried}
        lines = [f"{kind}: {', '.join(found)}" for kind, found in gaps.items() if found]
        _add(case, "system-out", "\n".join([text, *lines]))
    elif report.is_expected(result):
        _add(case, "skipped", text, type="xfail", message=f"expected failure: {result.detail}")
    else:
        tag = "error" if result.grade is Grade.ERROR else "failure"
        _add(case, tag, text, type=result.grade, message=result.detail)
