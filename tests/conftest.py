import pytest

pytest.register_assert_rewrite("harness", "lab", "random_models", "scripted")

from lab import Lab  # noqa: E402


@pytest.fixture(scope="session")
def references(tmp_path_factory):
    with Lab(tmp_path_factory.mktemp("references")) as lab:
        yield lab


@pytest.fixture
def lab(tmp_path):
    with Lab(tmp_path) as lab:
        yield lab
    assert not lab.violations()
    for job in lab.jobs:
        # Where gcc links both sanitizers, UBSan ignores log_path.
        for log in [job.folder / "stderr", *job.directory.glob("logs/*")]:
            assert "runtime error:" not in log.read_text(errors="replace"), log


@pytest.fixture
def finish(lab, references):
    """Lets a job run to its end, which must be that of an undisturbed one."""

    def judge(job, *, each_step_once=True):
        lab.release()
        job.wait().assert_no_crash()
        job.assert_same_state(references.reference(job.settings, job.command))
        if each_step_once:
            job.assert_each_step_once(job.summary["steps"])

    return judge


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.failed and "lab" in item.funcargs:
        latest = {job.folder: job for job in item.funcargs["lab"].jobs}
        report.sections += [("job", job.describe()) for job in latest.values()]
    return report
