"""`reknit launch` with scripts that do not import PyTorch: flags, streams, restarts and signals."""

import json
import os
import re
import signal
import subprocess
import sys
import textwrap

import pytest
from launchers import AS_LAUNCH

from harness import DEADLINE_S, reknit, wait_until

PRELUDE = """\
import json, os, signal, sys, time
from pathlib import Path
RANK, RESTARTS = (int(os.environ.get(n, 0)) for n in ("RANK", "TORCHELASTIC_RESTART_COUNT"))
DIRECTORY = Path(__file__).parent
def wait_for_file(name):
    while not (DIRECTORY / name).exists():
        time.sleep(0.005)
def print_line(text, descriptor=1):
    os.write(descriptor, f"{text}\\n".encode())
"""
PRINT_ENVIRONMENT = """
    report = {n: v for n, v in os.environ.items() if n != "REKNIT_RUN_SETTINGS"}
    (DIRECTORY / f"{RANK}.json").write_text(json.dumps(report | {"argv": sys.argv[1:]}))
"""
THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")


@pytest.fixture
def launch(lab, tmp_path, monkeypatch):
    """Starts `reknit launch FLAGS script.py ARGUMENTS`, for a script with this source."""
    monkeypatch.setenv("PYTHON_EXEC", sys.executable)
    for name in THREAD_VARIABLES:
        monkeypatch.delenv(name, raising=False)

    def start(source, *flags, arguments=(), settings=None, environment=None):
        script = tmp_path / "script.py"
        script.write_text(PRELUDE + textwrap.dedent(source))
        settings = {"membership.lease": "10m"} | (settings or {})
        options = {"wrapper": AS_LAUNCH, "flags": flags, "environment": environment}
        return lab.start(settings, [script, *arguments], **options)

    return start


def read_environments(directory):
    return [json.loads(path.read_text()) for path in sorted(directory.glob("[0-9].json"))]


def wait_for_files(directory, *names):
    wait_until(lambda: all((directory / name).exists() for name in names), f"the files {names}")


# ---- Flags and environment


def test_workers_get_the_environment_of_torchrun(launch, tmp_path):
    flags = ["--nproc_per_node", "2", "--role=trainer", "--rdzv_id", "my-job", "--max-restarts=7"]
    arguments = ["--nnodes=5", "--", "-m", "${local_rank}"]
    launch(PRINT_ENVIRONMENT, *flags, arguments=arguments).wait()
    environments = read_environments(tmp_path)
    assert len(environments) == 2
    for rank, actual in enumerate(environments):
        expected = dict.fromkeys(("RANK", "LOCAL_RANK", "ROLE_RANK"), str(rank))
        expected |= dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE", "ROLE_WORLD_SIZE"), "2")
        expected |= {"GROUP_RANK": "0", "GROUP_WORLD_SIZE": "1", "ROLE_NAME": "trainer"}
        expected |= {"TORCHELASTIC_RUN_ID": "my-job", "TORCHELASTIC_MAX_RESTARTS": "7"}
        expected |= {"TORCHELASTIC_RESTART_COUNT": "0", "MASTER_ADDR": "127.0.0.1"}
        expected |= {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": None, "OPENBLAS_NUM_THREADS": None}
        expected |= {"argv": [*arguments[:-1], str(rank)]}
        assert {name: actual.get(name) for name in expected} == expected
    assert environments[0]["MASTER_PORT"] == environments[1]["MASTER_PORT"] != "29500"


@pytest.mark.parametrize(
    "flags, variables, expected",
    [
        ([], {}, {"WORLD_SIZE": "1", "OMP_NUM_THREADS": None}),
        (["--nproc-per-node=2"], {"OMP_NUM_THREADS": "3"}, {"OMP_NUM_THREADS": "3"}),
        (["--set=workers.threads=2"], {}, dict.fromkeys(THREAD_VARIABLES, "2")),
        ([], {"PET_NPROC_PER_NODE": "2", "PET_ROLE": "a"}, {"WORLD_SIZE": "2", "ROLE_NAME": "a"}),
        (["--nproc-per-node=1"], {"PET_NPROC_PER_NODE": "gpu"}, {"WORLD_SIZE": "1"}),
        (["--set=hosts=2", "--set=workers.count=2"], {}, {"RANK": "3", "WORLD_SIZE": "4"}),
        (["--master_addr=localhost", "--master-port", "7"], {}, {"MASTER_PORT": "7"}),
        (["--standalone", "--nnodes=1:4", "--monitor-interval=5"], {}, {"WORLD_SIZE": "1"}),
        (
            ["--virtual-local-rank", "--nproc-per-node=2"],
            {"CUDA_VISIBLE_DEVICES": "4,6"},
            {"RANK": "1", "LOCAL_RANK": "0", "CUDA_VISIBLE_DEVICES": "6"},
        ),
    ],
)
def test_flags_and_variables_reach_the_last_rank(launch, tmp_path, flags, variables, expected):
    launch(PRINT_ENVIRONMENT, *flags, environment=variables).wait()
    actual = read_environments(tmp_path)[-1]
    assert {name: actual.get(name) for name in expected} == expected


def test_every_flag_of_torchrun_is_recognized(python):
    code = "from torch.distributed.run import get_args_parser as g; print(g().format_help())"
    output = subprocess.check_output([*python, "-u", "-c", code], text=True, timeout=DEADLINE_S)
    flags = set(re.findall(r"(?:^  |, )(--[\w-]+)", output, re.MULTILINE))
    assert {"--nproc-per-node", "--nproc_per_node", "--tee"} <= flags
    assert [flag for flag in flags if "unrecognized" in reknit("launch", flag).stderr] == []


def test_pytorch_counts_the_devices(launch, tmp_path, python_exec):
    environment = {"PYTHON_EXEC": python_exec}
    job = launch("", "--nproc-per-node=abacus", environment=environment).wait(2)
    assert "--nproc-per-node abacus: ValueError: Unsupported" in job.stderr
    cpu_count = len(os.sched_getaffinity(0))
    launch(PRINT_ENVIRONMENT, environment=environment | {"PET_NPROC_PER_NODE": "cpu"}).wait()
    assert read_environments(tmp_path)[0]["WORLD_SIZE"] in (str(cpu_count), str(os.cpu_count()))


@pytest.mark.parametrize(
    "flags, expected",
    [
        (["--nproc-per-node=0"], "--nproc-per-node 0"),
        (["--nnodes=3:2"], "--nnodes"),
        (["--nnodes=2", "--node-rank=2"], "--node-rank 2 is not below --nnodes 2"),
        (["--nnodes=2", "--standalone"], "--standalone runs one node"),
        (["--nnodes=2", "--master-port=0"], "a port other than 0"),
        (["--max-restarts=-1"], "--max-restarts"),
        (["--rdzv-backend=etcd"], "supports static and c10d, not 'etcd'"),
        (["--rdzv-conf=timeout"], "--rdzv-conf: 'timeout' is not KEY=VALUE"),
        (["--numa-binding=node"], "--numa-binding: reknit launch does not support"),
        (["--duplicate_stdout_filters=a"], "--duplicate-stdout-filters: reknit launch does not"),
        (["--tee=4"], "--tee"),
        (["--signals-to-handle=SIGKILL"], "'SIGKILL' is not a signal that can be passed on"),
        (["-m", "--no-python"], "--module and --no-python cannot be used together"),
        (["--set=workers.cuont=1"], "unknown key"),
        (["missing.py"], "cannot read the script missing.py"),
    ],
)
def test_bad_input_is_refused_before_anything_starts(tmp_path, flags, expected):
    result = reknit("launch", *flags, __file__, cwd=tmp_path)
    assert result.returncode == 2
    assert expected in result.stderr
    assert list(tmp_path.iterdir()) == []


# ---- The runner

MAIN_MODULE = """\
import multiprocessing, sys

def get_name():
    return __name__

if __name__ == "__main__":
    main = sys.modules["__main__"]
    print(sorted(globals()), vars(main) is globals(), __file__, __package__, sys.argv, sys.path)
    print(__spec__ and __spec__.name, "torch" in sys.modules, "numpy" in sys.modules)
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(pool.apply(get_name))
    raise KeyError("last")
"""


@pytest.mark.parametrize("target", [["package/main.py"], ["-m", "package.main"]])
def test_script_runs_as_under_python(tmp_path, target):
    (tmp_path / "package").mkdir()
    (tmp_path / "package" / "main.py").write_text(MAIN_MODULE)
    options = {"cwd": tmp_path, "capture_output": True, "text": True, "timeout": DEADLINE_S}
    expected = subprocess.run([sys.executable, "-u", *target, "a b"], **options)
    launcher = [sys.executable, "-m", "reknit", "launch", "--max-restarts=0"]
    environment = os.environ | {"PATH": "/nonexistent"}
    actual = subprocess.run([*launcher, *target, "a b"], env=environment, **options)
    assert expected.stdout.endswith("False False\n__mp_main__\n")
    assert actual.stdout == expected.stdout
    assert expected.stderr in actual.stderr
    assert actual.returncode == 1


def test_no_python_executes_the_command(tmp_path):
    command = ["sh", "-c", "echo $RANK/$WORLD_SIZE"]
    result = reknit("launch", "--no-python", "--nproc-per-node=2", *command, cwd=tmp_path)
    assert result.returncode == 0
    assert sorted(result.stdout.split()) == ["0/2", "1/2"]


# ---- Streams

PRINT_TO_BOTH = """
    print_line(f"out{RANK}")
    print_line(f"\\033[1merr{RANK}", 2)
"""


@pytest.mark.parametrize(
    "flags, expected_stdout, expected_stderr, expected_files",
    [
        ([], ["out0", "out1"], ["\033[1merr0", "\033[1merr1"], {}),
        (["--local-ranks-filter=1"], ["out1"], ["\033[1merr1"], {}),
        (
            ["-r", "0:1,1:2"],
            ["out1"],
            ["\033[1merr0"],
            {"0/stdout.log": "out0\n", "1/stderr.log": "\033[1merr1\n"},
        ),
        (
            ["--tee=1:3"],
            ["[default1]:out1", "out0"],
            ["\033[1merr0", "[default1]:\033[1merr1"],
            {"1/stdout.log": "out1\n", "1/stderr.log": "\033[1merr1\n"},
        ),
        (["--set=log.echo=none"], [], [], {}),
    ],
)
def test_streams_go_where_torchrun_sends_them(
    launch, tmp_path, flags, expected_stdout, expected_stderr, expected_files
):
    job = launch(PRINT_TO_BOTH, "--nproc-per-node=2", f"--log-dir={tmp_path}/logs", *flags).wait()
    assert sorted(re.findall(r".*out\d", job.stdout)) == expected_stdout
    assert sorted(re.findall(r".*err\d", job.stderr)) == expected_stderr
    files = tmp_path.glob("logs/*/attempt_0/*/*")
    assert {f"{f.parent.name}/{f.name}": f.read_text() for f in files} == expected_files


# ---- Restarts


def test_failure_restarts_all_ranks(launch):
    job = launch(
        """
        print_line(f"{RANK} {RESTARTS} {os.environ['REKNIT_RUN_ATTEMPT']}")
        (DIRECTORY / f"started-{RANK}-{RESTARTS}").touch()
        if RESTARTS < 2:
            wait_for_file(f"started-{1 - RANK}-{RESTARTS}")
            if RANK == RESTARTS:
                sys.exit("out of disk") if RANK else os.kill(os.getpid(), signal.SIGKILL)
            signal.pause()
        """,
        "--nproc-per-node=2",
    ).wait()
    assert sorted(job.stdout.splitlines()) == [f"{r} {n} {n}" for r in (0, 1) for n in (0, 1, 2)]
    assert re.findall(r"Restarted all ranks \((.*?)\), [\d.]+ s to start: (.*)", job.stderr) == [
        ("restart 1 of 3", "rank 0 (worker-0-0) was killed by SIGKILL"),
        ("restart 2 of 3", "rank 1 (worker-0-1) exited with status 1: out of disk"),
    ]
    assert job.stderr.endswith("Finished: every rank exited with status 0, after 2 restarts\n")


def test_rank_that_has_exited_is_restarted_with_the_others(launch):
    source = """
        print_line(f"{RANK} {RESTARTS}")
        if RANK == 0:
            (DIRECTORY / "pid.new").write_text(str(os.getpid()))
            (DIRECTORY / "pid.new").rename(DIRECTORY / "pid")
        elif RESTARTS == 0:
            wait_for_file("pid")
            while Path("/proc", (DIRECTORY / "pid").read_text()).exists():
                time.sleep(0.005)
            sys.exit(3)
    """
    job = launch(source, "--nproc-per-node=2").wait()
    assert sorted(job.stdout.splitlines()) == ["0 0", "0 1", "1 0", "1 1"]


@pytest.mark.parametrize(
    "flag, restart_count, reason",
    [
        ("--max-restarts=2", 2, "no restart is left (--max-restarts 2)"),
        ("--max-restarts=0", 0, "no restart is left (--max-restarts 0)"),
        ("--set=workers.restart=false", 0, "workers.restart is false"),
    ],
)
def test_repeated_failure_ends_the_run_with_one_traceback(launch, flag, restart_count, reason):
    source = "signal.pause() if RANK == 0 else print_line(RESTARTS) or 1 / 0"
    job = launch(source, "--nproc-per-node=2", flag).wait(1)
    assert job.stdout.split() == [str(count) for count in range(restart_count + 1)]
    assert job.stderr.count("Traceback") == 1
    assert job.stderr.count("Restarted all ranks") == restart_count
    cause = "rank 1 (worker-0-1) exited with status 1: ZeroDivisionError: division by zero"
    assert job.stderr.endswith(f"reknit: {reason}: {cause}\n")


def test_status_2_is_not_retried(launch):
    job = launch("print_line(RESTARTS) or sys.exit(2)", "--nproc-per-node=1").wait(1)
    assert job.stdout.split() == ["0"]
    assert "status 2 is not retried: rank 0" in job.stderr


def test_script_need_not_attach_within_the_start_timeout(launch):
    job = launch("time.sleep(0.8)", settings={"workers.start_timeout": "1ms"}).wait()
    assert "paused" not in job.stderr


# ---- Signals

HANDLE_SIGNAL = """
    def exit_with_status(number, _frame):
        print_line(signal.Signals(number).name)
        sys.exit(int(sys.argv[1 + RANK]))

    for number in signal.SIGTERM, signal.SIGINT, signal.SIGUSR1:
        signal.signal(number, exit_with_status)
    (DIRECTORY / f"ready-{RANK}").touch()
    while True:
        time.sleep(0.01)
"""


@pytest.mark.parametrize(
    "number, rank_statuses, expected_status, expected_line",
    [
        (signal.SIGTERM, "00", 0, "Ended: every rank exited with status 0 after SIGTERM"),
        (signal.SIGUSR1, "00", 0, "Ended: every rank exited with status 0 after SIGUSR1"),
        (signal.SIGTERM, "05", 1, "stopped by SIGTERM: rank 1 (worker-0-1) exited with status 5"),
        (signal.SIGINT, "50", -signal.SIGINT, "stopped by SIGINT: rank 0 (worker-0-0) exited with"),
    ],
)
def test_signal_is_passed_to_the_workers(
    launch, tmp_path, number, rank_statuses, expected_status, expected_line
):
    flags = ["--nproc-per-node=2", "--signals-to-handle=SIGUSR1"]
    job = launch(HANDLE_SIGNAL, *flags, arguments=rank_statuses)
    wait_for_files(tmp_path, "ready-0", "ready-1")
    job.process.send_signal(number)
    job.wait(expected_status)
    assert job.stdout.split() == [number.name] * 2
    assert expected_line in job.stderr
    assert "Restarted" not in job.stderr


@pytest.mark.parametrize(
    "number, expected",
    [
        (signal.SIGHUP, "stopped by SIGHUP: rank 0 (worker-0-0) was killed by SIGHUP"),
        (signal.SIGTERM, "stopped by SIGTERM, and the shutdown timeout passed: rank 0"),
    ],
)
def test_unhandled_signal_is_a_failure(launch, tmp_path, number, expected):
    source = """
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        (DIRECTORY / "ready").touch()
        signal.pause()
    """
    job = launch(source, f"--shutdown-timeout={0 if number == signal.SIGTERM else 600}")
    wait_for_files(tmp_path, "ready")
    job.process.send_signal(number)
    assert expected in job.wait(1).stderr
