"""kdtr.h's side of the protocol, from C and from C++, under the sanitizers."""

import subprocess
from pathlib import Path

import numpy as np
import pytest

from kdtr.container import decode, encode, framed_size

X = np.arange(6, dtype=np.float32).reshape(2, 3)
BY = np.array([2, -1], np.float32)


@pytest.fixture(scope="module", params=["gcc -std=c99", "g++ -std=c++11"])
def server(tools, request):
    source = Path(__file__).with_name("server.c")
    return tools.compile(*request.param.split(), *tools.strict, *tools.sanitized, source)


def request(op, **inputs):
    return encode({"meta/op": op, **{f"in/{name}": value for name, value in inputs.items()}})


def talk(command, *requests, status=0):
    """Everything on stdout, which must be whole bundles, and the text on stderr."""
    done = subprocess.run(command, input=b"".join(requests), capture_output=True)
    assert done.returncode == status, done.stderr
    assert b"Sanitizer" not in done.stderr
    messages, rest = [], done.stdout
    while rest:
        size = framed_size(rest)
        messages.append(decode(rest[:size]))
        rest = rest[size:]
    return messages, done.stderr.decode()


def test_the_hello(server):
    (hello,), _ = talk([server])
    assert encode({"protocol": hello["protocol"]}) == encode({"protocol": np.int32(1)})
    assert (hello["ops/scale_rows"], hello["ops/noisy"]) == ("one two", "")


def test_axes_are_bound_afresh_for_each_request(server):
    sizes = [2, 0, 1]
    requests = [request("scale_rows", x=X[:size], by=BY[:size]) for size in sizes]
    (_, *replies), _ = talk([server], *requests)
    expected = [encode({"out/y": (X * BY[:, None])[:size]}) for size in sizes]
    assert [encode(reply) for reply in replies] == expected


def test_stray_prints_and_reads_are_harmless(server):
    (_, *replies), log = talk([server], request("noisy"), request("noisy"))
    assert [list(reply) for reply in replies] == [["out/done"]] * 2
    assert log == "starting\n" + "stdin gives -1\n" * 2


def test_each_failure_is_a_reply_and_serving_goes_on(server):
    failures = {
        "x is missing": request("scale_rows"),
        "x holds float64, but should hold float32": request("scale_rows", x=X.astype(float)),
        "x has rank 1, but should have rank 2": request("scale_rows", x=BY, by=BY),
        "by has B = 1, but B is 2": request("scale_rows", x=X, by=BY[:1]),
        "axis Q has no size: no input has it, and it was not set": request("unsized"),
        '"A B C D E F G" has more than 6 axes': request("seven_axes", x=X),
        "entry 'out/note': invalid UTF-8 at byte 0": request("bad_text"),
        "in/x is missing": request("lookup"),
        "é" * 255 + "?": request("rambling"),
        "this port has no op absent": request("absent"),
        "bad request: meta/op is missing": encode({}),
    }
    requests = *failures.values(), request("picky"), request("faulty")
    (_, *replies, refusal, fault), _ = talk([server], *requests)
    assert refusal == {"unsupported": "N is over 128"}
    assert replies == [{"error": message} for message in failures]
    assert fault == {"fault": "wrote past y"}


@pytest.mark.parametrize("server", ["g++ -std=c++11"], indirect=True)
def test_exceptions_become_errors(server):
    codes = [{"code": np.int32(0)}, {"code": np.int32(1)}, {}]
    (_, *replies), _ = talk([server], *(request("throwing", **each) for each in codes))
    assert [reply["error"] for reply in replies] == [
        "thrown on purpose",
        "throwing threw something that is not a std::exception",
        "code is missing",
    ]


@pytest.mark.parametrize(
    ("sent", "cause"),
    [(request("noisy")[:-1], "truncated"), (b"x" * 64 + request("noisy"), "bad magic")],
    ids=["truncated", "junk"],
)
def test_an_unreadable_request_ends_it(server, sent, cause):
    (_, reply), _ = talk([server], sent, status=1)
    assert cause in reply["error"]


def test_refusing_to_start(server):
    messages, _ = talk([server, "100% no GPU"], status=1)
    assert messages == [{"error": "100% no GPU"}]
