#include <criterion/criterion.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/io/secret.h"

static char folder[] = "/tmp/reknit-secret-XXXXXX", path[64];
static struct error error;

static void start(void) {
    cr_assert_not_null(mkdtemp(folder));
    snprintf(path, sizeof path, "%s/secret", folder);
}

static void stop(void) {
    unlink(path);
    rmdir(folder);
}

TestSuite(secret, .timeout = 30, .init = start, .fini = stop);

static bool read_text(struct secret *secret, const char *text) {
    FILE *file = fopen(path, "w");
    fputs(text, file);
    fclose(file);
    return secret_read(secret, path, &error);
}

Test(secret, what_an_editor_adds_makes_no_difference) {
    struct secret bare, edited, other;
    cr_assert(read_text(&bare, "sixteen  letters"));
    cr_assert(read_text(&edited, "\xef\xbb\xbf \tsixteen  letters\r\n\n"));
    cr_assert(read_text(&other, "sixteen  lettert"));
    cr_assert_arr_eq(&bare, &edited, sizeof bare);
    cr_assert_arr_neq(&bare, &other, sizeof bare);
}

Test(secret, bad_files_are_refused_without_showing_their_text) {
    struct secret secret;
    cr_assert_not(secret_read(&secret, path, &error));
    cr_assert(strstr(error.text, path) && strstr(error.text, "No such file"));
    cr_assert_not(secret_read(&secret, folder, &error));
    cr_assert(strstr(error.text, "Is a directory"));
    cr_assert_not(secret_read(&secret, "/dev/zero", &error));
    cr_assert(strstr(error.text, "longer than"));
    cr_assert_not(read_text(&secret, ""));
    cr_assert_not(read_text(&secret, "   fifteen letters   \n"));
    cr_assert(strstr(error.text, "too short") && !strstr(error.text, "fifteen"));
}

Test(secret, a_new_one_is_private_random_and_never_replaced) {
    struct secret first, again, second;
    struct stat status;
    umask(0);
    cr_assert(secret_create(path, &error) && secret_read(&first, path, &error));
    cr_assert(stat(path, &status) == 0 && (status.st_mode & 0777) == 0600);
    cr_assert(secret_create(path, &error) && secret_read(&again, path, &error));
    cr_assert_arr_eq(&first, &again, sizeof first);
    unlink(path);
    cr_assert(secret_create(path, &error) && secret_read(&second, path, &error));
    cr_assert_arr_neq(&first, &second, sizeof first);

    stop();
    cr_assert_not(secret_create(path, &error));
    cr_assert(strstr(error.text, path));
}
