#include "services/membership/monitor/site.h"

#include <microhttpd.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "common/base/basics.h"
#include "common/io/clock.h"
#include "common/report/report.h"
#include "services/membership/monitor/metrics.h"

/* However often it is asked for, drawing the page takes at most a tenth of one processor. */
enum { PAGE_REST_FACTOR = 9 };

struct site {
    char *run_directory;

    pthread_mutex_t lock;
    json_t *status;
    uint64_t valid_until_ms;

    char *page;
    size_t page_bytes;
    unsigned page_code;
    uint64_t page_due_ms;
};

struct site *site_new(const char *run_directory) {
    struct site *site = allocate(1, sizeof *site);
    *site =
        (struct site){.run_directory = copy_text(run_directory), .lock = PTHREAD_MUTEX_INITIALIZER};
    return site;
}

void site_free(struct site *site) {
    if (!site)
        return;
    json_decref(site->status);
    free(site->page);
    free(site->run_directory);
    free(site);
}

void site_publish(struct site *site, json_t *status, uint64_t valid_ms) {
    if (pthread_mutex_trylock(&site->lock) != 0)
        return;
    json_t *old = site->status;
    site->status = json_incref(status);
    site->valid_until_ms = clock_ms() + valid_ms;
    pthread_mutex_unlock(&site->lock);
    json_decref(old);
}

static json_t *hold_status(struct site *site) {
    pthread_mutex_lock(&site->lock);
    json_t *status = json_incref(site->status);
    pthread_mutex_unlock(&site->lock);
    return status;
}

static bool is_stuck(struct site *site) {
    pthread_mutex_lock(&site->lock);
    bool stuck = clock_ms() > site->valid_until_ms;
    pthread_mutex_unlock(&site->lock);
    return stuck;
}

static unsigned answer_health(struct site *site, FILE *out) {
    bool stuck = is_stuck(site);
    fputs(stuck ? "stuck\n" : "ok\n", out);
    return stuck ? MHD_HTTP_SERVICE_UNAVAILABLE : MHD_HTTP_OK;
}

/* A swap takes milliseconds, and becomes a pause if it cannot finish. */
static unsigned answer_readiness(struct site *site, FILE *out) {
    json_t *status = hold_status(site);
    const char *state =
        is_stuck(site) ? "stuck" : json_string_value(json_object_get(status, "state"));
    bool is_ready = strcmp(state, "training") == 0 || strcmp(state, "swapping") == 0 ||
                    strcmp(state, "finishing") == 0;
    fprintf(out, "%s\n", state);
    json_decref(status);
    return is_ready ? MHD_HTTP_OK : MHD_HTTP_SERVICE_UNAVAILABLE;
}

static unsigned answer_metrics(struct site *site, FILE *out) {
    json_t *status = hold_status(site);
    metrics_print(out, status);
    json_decref(status);
    return MHD_HTTP_OK;
}

static unsigned answer_status(struct site *site, FILE *out) {
    json_t *status = hold_status(site);
    json_dumpf(status, out, JSON_INDENT(2));
    fputc('\n', out);
    json_decref(status);
    return MHD_HTTP_OK;
}

static void draw_page(struct site *site) {
    uint64_t start_ms = clock_ms();
    free(site->page);
    site->page = NULL;
    site->page_bytes = 0;
    site->page_code = MHD_HTTP_INTERNAL_SERVER_ERROR;
    FILE *out = open_memstream(&site->page, &site->page_bytes);
    if (!out)
        return;
    struct error error;
    bool drawn = report_print_live(out, site->run_directory, &error);
    if (!drawn)
        fprintf(out, "%s\n", error.text);
    if (fclose(out) == 0 && drawn)
        site->page_code = MHD_HTTP_OK;
    uint64_t end_ms = clock_ms();
    site->page_due_ms = end_ms + PAGE_REST_FACTOR * (end_ms - start_ms + 1);
}

static unsigned answer_page(struct site *site, FILE *out) {
    if (clock_ms() >= site->page_due_ms)
        draw_page(site);
    if (site->page)
        fwrite(site->page, 1, site->page_bytes, out);
    return site->page_code;
}

const struct route *site_route(const char *path) {
    static const struct route routes[] = {
        {"/", "text/html; charset=utf-8", answer_page, .is_slow = true},
        {"/healthz", PLAIN_TEXT, answer_health, .is_probe = true},
        {"/readyz", PLAIN_TEXT, answer_readiness, .is_probe = true},
        {"/metrics", METRICS_TYPE, .answer = answer_metrics},
        {"/status", "application/json", .answer = answer_status},
    };
    for (size_t i = 0; i < COUNT_OF(routes); i++)
        if (strcmp(path, routes[i].path) == 0)
            return &routes[i];
    return NULL;
}
