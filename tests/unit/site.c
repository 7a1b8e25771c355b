#include "services/membership/monitor/site.h"

#include <criterion/criterion.h>
#include <stdlib.h>

#include "common/io/clock.h"

enum { HOUR_MS = 3600000 };

static void expect_answer(struct site *site, const char *path, unsigned code, const char *body) {
    char *text = NULL;
    size_t bytes = 0;
    FILE *out = open_memstream(&text, &bytes);
    cr_assert_eq(site_route(path)->answer(site, out), code, "%s", path);
    fclose(out);
    cr_assert_str_eq(text, body);
    free(text);
}

Test(site, the_probes_fail_while_a_snapshot_is_overdue) {
    struct site *site = site_new("");
    json_t *status = json_pack("{ss}", "state", "training");
    site_publish(site, status, 0);
    for (uint64_t published_ms = clock_ms(); clock_ms() == published_ms;)
        continue;
    expect_answer(site, "/healthz", 503, "stuck\n");
    expect_answer(site, "/readyz", 503, "stuck\n");

    site_publish(site, status, HOUR_MS);
    expect_answer(site, "/healthz", 200, "ok\n");
    expect_answer(site, "/readyz", 200, "training\n");
    json_decref(status);
    site_free(site);
}
