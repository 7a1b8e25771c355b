"""`reknit plan`."""

from scripted import parameters


def test_plan_prints_buckets_buffers_and_what_is_ignored(calm):
    """Neither the frozen w2, the ignored w1 nor the buffer counts toward a bucket's size."""
    script = """
        param w0 F32 16
        param w1 F32 16
        buffer norm.mean F32 1000
        state w2 F32 16
        param half F16 3
        param w3 F32 16
        param w4 F32 16
        tie head w4
    """
    settings = {
        "reducer.bucket_size": [64, 128],
        "ignore": ["w1"],
        "buffers": [{"match": "*.mean", "policy": "mean"}],
    }
    result = calm.plan(script, settings)
    assert result.returncode == 0, result.stderr
    assert [line.split() for line in result.stdout.splitlines() if line] == [
        ["bucket", "bytes", "type", "parameters"],
        ["0", "64", "F32", "w4=head"],
        ["1", "6", "F16", "half"],
        ["2", "128", "F32", "w3", "w0"],
        ["buffers"],
        ["norm.mean:", "mean"],
        ["ignored"],
        ["w1"],
    ]


def test_plan_of_a_model_that_is_refused(calm):
    result = calm.plan(parameters(1), {"ignore": ["q*"]})
    assert (result.returncode, result.stdout) == (2, "")
    assert '"q*" matches no tensor' in result.stderr
