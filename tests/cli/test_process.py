"""The command as a process: signals, pipes and terminals."""

import os
import pty
import signal
import subprocess
import sys
from contextlib import suppress

import pytest
from small_suite import ENVIRONMENT, KDTR, allow_interrupts, eventually, is_gone, run, write_port

import kdtr


def start_check(folder, *flags, **options):
    command = [*KDTR, "check", "golden", "--impl", "port.py", *flags]
    environment = ENVIRONMENT | {"TERM": "xterm", "COLUMNS": "60"}
    return subprocess.Popen(command, cwd=folder, env=environment, stderr=subprocess.PIPE, **options)


def test_version(cli):
    assert cli("--version").output == f"kdtr {kdtr.__version__}\n"


def test_starting_loads_no_heavy_library(tmp_path):
    loaded = run([sys.executable, "-c", "import sys, kdtr.cli; print(*sys.modules)"], tmp_path)
    modules = set(loaded.stdout.split())
    assert "kdtr.cli" in modules
    assert not modules & {"cupy", "h5py", "hypothesis", "rich", "torch"}


@pytest.mark.parametrize("jobs", ["-j1", "-j2"])
@pytest.mark.parametrize(("signum", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_a_hung_port_and_its_children_die_with_the_command(suite, tmp_path, signum, status, jobs):
    body = """
        sleeper = subprocess.Popen(["sleep", "1000"])
        with open("draft", "w") as file:
            print(os.getpid(), sleeper.pid, file=file)
        os.rename("draft", "pids")
        sleeper.wait()
    """
    write_port(tmp_path, body, "import subprocess")
    with start_check(tmp_path, jobs, preexec_fn=allow_interrupts) as process:
        eventually((tmp_path / "pids").exists)
        process.send_signal(signum)
        assert (process.stderr.read(), process.wait()) == (b"", status)
    eventually(lambda: all(map(is_gone, (tmp_path / "pids").read_text().split())))


def test_a_closed_pipe_is_quiet(suite, tmp_path):
    write_port(tmp_path)
    with start_check(tmp_path, stdout=subprocess.PIPE) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 141)


def test_a_terminal_gets_progress_and_an_unbroken_replay_command(suite, tmp_path):
    write_port(tmp_path, r"assert budget == 1, '[/b] :smile: \x1b[9m'")
    ours, theirs = pty.openpty()
    shown = b""
    with start_check(tmp_path, stdout=theirs) as process, open(ours, "rb", 0) as terminal:
        os.close(theirs)
        with suppress(OSError):  # how Linux says that the other end has closed
            while data := terminal.read(4096):
                shown += data
    assert process.returncode == 1
    assert b"3/3" in shown
    assert rb"[/b] :smile: \x1b[9m" in shown
    assert b" -m kdtr check golden --case tree_build/three --impl port.py\r\n" in shown
