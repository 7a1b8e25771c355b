#include <criterion/criterion.h>
#include <glob.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "common/io/job_file.h"

TestSuite(job_file, .timeout = 30);

static struct settings settings;
static struct error error;

Test(job_file, joins_the_file_the_environment_and_the_overrides) {
    char path[] = "/tmp/reknit-job-XXXXXX";
    int descriptor = mkstemp(path);
    cr_assert_geq(descriptor, 0);
    dprintf(descriptor, "seed: 1\nsteps: 1\nepochs: 1\ntrainer.data: idx\n");
    close(descriptor);
    setenv("REKNIT_STEPS", "2", true);
    cr_assert_eq(chdir("/usr"), 0);
    const char *overrides[] = {"epochs=3", "network.secret_file=key"};
    bool loaded = job_file_load(&settings, path, overrides, COUNT_OF(overrides), &error);
    unlink(path);
    cr_assert(loaded, "%s", error.text);
    cr_expect(settings.seed == 1 && settings.steps == 2 && settings.epochs == 3);
    cr_expect_str_eq(settings.trainer.data, "/tmp/idx");
    cr_expect_str_eq(settings.network.secret_file, "/usr/key");
}

Test(job_file, no_file_gives_the_defaults) {
    cr_assert(job_file_load(&settings, NULL, NULL, 0, &error), "%s", error.text);
    cr_expect_eq(settings.batch.size, 256);
}

Test(job_file, what_cannot_be_a_job_file_is_refused) {
    const char *cases[][2] = {{"/no/job.yaml", "/no/job.yaml: No such file or directory"},
                              {"/tmp", "/tmp: Is a directory"},
                              {"/dev/zero", "/dev/zero: larger than the limit of 256KiB"}};
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        cr_assert_not(job_file_load(&settings, cases[i][0], NULL, 0, &error));
        cr_expect_str_eq(error.text, cases[i][1]);
    }
}

Test(job_file, one_that_has_just_been_emptied_has_no_fingerprint) {
    char path[] = "/tmp/reknit-job-XXXXXX";
    int descriptor = mkstemp(path);
    cr_assert_geq(descriptor, 0);
    cr_expect_eq(job_file_fingerprint(path), 0);
    dprintf(descriptor, "steps: 1\n");
    cr_expect_neq(job_file_fingerprint(path), 0);
    close(descriptor);
    unlink(path);
}

Test(job_file, every_example_job_is_valid) {
    glob_t found;
    cr_assert_eq(glob("config/*.yaml", 0, NULL, &found), 0, "run this from the repository's root");
    for (size_t i = 0; i < found.gl_pathc; i++)
        cr_expect(job_file_load(&settings, found.gl_pathv[i], NULL, 0, &error), "%s", error.text);
    globfree(&found);
}
