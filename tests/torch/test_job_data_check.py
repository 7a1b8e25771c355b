"""The sample of its data set that reknit.Job compares on a join and on a resume."""

import subprocess

from job_lab import SCRIPTS

from harness import DEADLINE_S, ENDLESS


def test_the_fingerprint_follows_contents_and_ignores_seeded_augmentation(python):
    subprocess.run([*python, SCRIPTS / "fingerprints.py"], check=True, timeout=DEADLINE_S)


def test_other_labels_are_rejected_on_a_join_and_on_a_resume(lab, scripts):
    head = scripts.start("signed_labels.py", 2, ENDLESS | {"custom.sign": 1})
    head.wait_for_workers(2)
    guest = lab.join(head, {"custom.sign": -1, "workers.count": 1}).wait(2)
    assert "its data set has other contents than the job's" in guest.stderr
    head.stop()
    assert "trained on other data" in lab.resume(head, {"custom.sign": -1}).wait(2).stderr
