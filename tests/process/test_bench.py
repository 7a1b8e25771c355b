"""`reknit bench allreduce`."""

import json

import pytest

from harness import reknit


def bench(options):
    return reknit("bench", "allreduce", *options.split())


@pytest.mark.parametrize(
    "case",
    [
        {"workers": 2, "bytes": 65540, "tensors": 1000},
        {"workers": 2, "bytes": 2**21 + 2, "shares": 3, "dtype": "bf16"},
        {"workers": 1, "hosts": 2, "bytes": 65540, "tensors": 7, "shares": 2},
        {"workers": 2, "bytes": 9 * 2**20 + 2, "tensors": 3, "shares": 3, "dtype": "bf16"},
    ],
)
def test_sums_are_verified_and_steps_timed(case):
    options = " ".join(f"--{name}={value}" for name, value in case.items())
    result = bench(f"{options} --set steps=12 --json")
    assert result.returncode == 0, result.stderr
    figures = json.loads(result.stdout)
    assert figures.items() >= (case | {"verified": True, "steps": 5}).items()
    assert figures["median_ms"] > 0


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ("--bytes 6", "a multiple of 4"),
        ("--bytes 7 --dtype bf16", "a multiple of 2"),
        ("--bytes 8 --dtype int8", "f32 or bf16"),
        ("--bytes 8 --tensors 3", "--tensors needs at least 4"),
        ("--bytes 8 --tensors 0", "--tensors"),
        ("--bytes 8 --shares 513", "at most 1024"),
    ],
)
def test_a_bad_case_is_refused(options, complaint):
    result = bench(f"--workers 2 {options}")
    assert (result.returncode, result.stdout) == (2, "")
    assert complaint in result.stderr.splitlines()[0]
