"""Ways to put an answer before a judge or a diagnosis, for the tests of both."""

import numpy as np
from hypothesis import given, settings
from standard_goldens import quick_strategies

from kdtr.check.conform import judge_reply
from kdtr.check.diagnosis import Evidence
from kdtr.check.matching import Answer
from kdtr.check.ports import PortFunction
from kdtr.check.targets.memory import memory_for
from kdtr.fixtures.registry import OPS


def made(op, **inputs):
    return OPS[op].golden("", "", inputs)


def drawn(op, count, *strategies):
    """Goldens of `count` seeded examples of each of these strategies, or of each quick one."""
    for name in strategies or quick_strategies(op):
        examples = []

        @settings(max_examples=count, derandomize=True, deadline=None, database=None)
        @given(quick_strategies(op)[name])
        def collect(inputs):
            examples.append(inputs)  # noqa: B023

        collect()
        yield from (OPS[op].golden(name, "", inputs) for inputs in examples)


def size(golden):
    return sum(array.size for array in (golden.inputs | golden.outputs).values())


def judge(golden, outputs, padding=False):
    return golden.op.judge(golden, outputs, padding)


def tampered(golden, *edits, padding=True, without=()):
    """The verdict on the golden's own outputs after each (name, index, value) edit."""
    outputs = {name: a.copy() for name, a in golden.outputs.items() if name not in without}
    for name, index, value in edits:
        outputs[name][index] = value
    return judge(golden, outputs, padding)


def drafted(golden, tokens, parents, rule="ddtree", **more):
    """The verdict on one request's drafts and their parents. Other outputs include the root."""
    tokens = [*golden.inputs["root_token"], *tokens]
    tree = {"num_nodes": len(tokens), "tokens": tokens, "parents": [-1, *parents]} | more
    outputs = {name: np.full_like(golden.outputs[name], 77) for name in tree}
    for name, values in tree.items():
        outputs[name].flat[: np.size(values)] = values
    return judge(golden.under(rule), outputs)


def on_torch(function):
    """From a function of CPU tensors, one that gives a golden's conformed outputs."""

    def run(golden):
        port = PortFunction(golden.op, function, memory_for("torch-cpu"))
        return judge_reply(golden, port(golden.inputs), False)[1]

    return run


def weighed(run, cases):
    """The evidence of a port's answers to all `cases`, and the answers that can be diagnosed."""
    evidence, outputs = Evidence(), ((golden, run(golden)) for golden in cases)
    answers = []
    for golden, each in outputs:
        verdict = judge(golden, each)
        kin, symptom = verdict.grade == "optimal", (verdict.grade, verdict.cause)
        answer = Answer(golden, each, verdict.grade, kin, symptom, verdict.borderline)
        if answer not in evidence.add(answer) and answer.is_flawed:
            answers.append(answer)
    return evidence, answers


def diagnoses(run, *cases):
    """All that a port is told about these cases, the smallest first."""
    evidence, answers = weighed(run, cases)
    answers.sort(key=lambda answer: answer.size)
    return {text for answer in answers for text in evidence.diagnose(answer)}


def diagnose(golden, outputs):
    """The explanation of `outputs`, with no other answer to go by."""
    return list(diagnoses(lambda _: outputs, golden))
