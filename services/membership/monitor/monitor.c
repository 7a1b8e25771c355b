#include "services/membership/monitor/monitor.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/io/chores.h"
#include "common/io/clock.h"
#include "common/io/files.h"
#include "common/io/log.h"
#include "common/io/status_file.h"
#include "services/membership/internal.h"
#include "services/membership/monitor/server.h"
#include "services/membership/monitor/snapshot.h"

enum {
    SNAPSHOT_PERIOD_MS = 100,
    /* In a job so large that a snapshot takes long, they take a hundredth of the loop's time. */
    SNAPSHOT_REST_FACTOR = 100,
    FILE_PERIOD_MS = 1000,
    LISTEN_PERIOD_MS = 1000,
    STUCK_MS = 10000,
    NS_PER_MS = 1000000,
};

struct monitor {
    const struct service *service;
    const struct tally *tally;
    uint64_t snapshot_due_ms, file_due_ms, listen_due_ms;

    unsigned former_port; /* of a predecessor, or 0 */
    int listener;         /* until the server has it, or -1 */
    char url[ADDRESS_BYTES + sizeof "http:///"];
    struct error hindrance; /* that the user has yet to hear of, or empty */
    struct site *site;
    struct server *server;
    json_t *last_status; /* or NULL */

    int file; /* or -1 */
    struct chores *writer;
    json_t *_Atomic unwritten; /* set by the loop, and cleared by the writer */
    bool cannot_write;
};

/* ---- The port */

static unsigned find_former_port(const char *run_directory) {
    json_t *status = status_file_load(run_directory);
    const char *url = json_string_value(json_object_get(status, "url"));
    const char *colon = url ? strrchr(url, ':') : NULL;
    unsigned port = colon ? (unsigned)strtoul(colon + 1, NULL, 10) : 0;
    json_decref(status);
    return port;
}

static bool listen_on(struct monitor *monitor, unsigned port, struct error *error) {
    struct address address = {.port = port};
    SET_TEXT(address.host, monitor->service->settings.http.listen);
    monitor->listener = address_listen(&address, error);
    if (monitor->listener < 0)
        return fail_within(error, "http.listen and http.port");
    if (host_is_wildcard(address.host))
        SET_TEXT(address.host, "localhost");
    char text[ADDRESS_BYTES];
    address_format(&address, text);
    snprintf(monitor->url, sizeof monitor->url, "http://%s/", text);
    return true;
}

/* With no port named, the former one keeps an open page and a scraper working. */
static bool take_port(struct monitor *monitor, struct error *error) {
    unsigned named = (unsigned)monitor->service->settings.http.port;
    monitor->listen_due_ms = clock_ms() + LISTEN_PERIOD_MS;
    return (!named && listen_on(monitor, monitor->former_port, error)) ||
           listen_on(monitor, named, error);
}

static void advance_server(struct monitor *monitor, struct membership *core) {
    const struct settings *settings = &monitor->service->settings;
    struct error ignored;
    if (monitor->listener >= 0) {
        monitor->server =
            server_start(monitor->listener, monitor->site, settings, &monitor->hindrance);
        monitor->listener = -1;
        if (monitor->server)
            membership_notify(core, "Live report and metrics: %s", monitor->url);
    } else if (settings->http.enabled && !*monitor->url && clock_ms() >= monitor->listen_due_ms) {
        take_port(monitor, &ignored);
    }
    if (monitor->hindrance.text[0])
        membership_notify(core, "The job runs without HTTP for now: %s", monitor->hindrance.text);
    monitor->hindrance.text[0] = '\0';
}

/* ---- The file */

static void write_file(void *context) {
    struct monitor *monitor = context;
    struct error error;
    bool written = status_file_write(monitor->file, monitor->unwritten, &error);
    if (!written && !monitor->cannot_write)
        log_line("%s", error.text);
    monitor->cannot_write = !written;
    json_decref(atomic_exchange(&monitor->unwritten, NULL));
}

/* A slow disk makes the file late, and nothing else. */
static void write_if_due(struct monitor *monitor, json_t *status, uint64_t now_ms) {
    if (monitor->file < 0 || monitor->unwritten || now_ms < monitor->file_due_ms)
        return;
    /* Until the job trains, what is worth reading changes quickly. */
    monitor->file_due_ms = monitor->tally->last.commits ? now_ms + FILE_PERIOD_MS : 0;
    monitor->unwritten = json_incref(status);
    chores_add(monitor->writer, write_file, monitor);
}

/* ---- The whole */

struct monitor *monitor_open(const struct service *service, const struct tally *tally,
                             struct error *error) {
    struct monitor *monitor = allocate(1, sizeof *monitor);
    *monitor = (struct monitor){.service = service,
                                .tally = tally,
                                .former_port = find_former_port(service->directory),
                                .listener = -1,
                                .site = site_new(service->directory),
                                .file = status_file_open(service->directory, error)};
    if (monitor->file < 0)
        log_line("%s", error->text);
    uint64_t named = service->settings.http.port;
    bool is_refused = false;
    if (service->settings.http.enabled && !take_port(monitor, error)) {
        is_refused = named && named != monitor->former_port;
        monitor->hindrance = *error;
    }
    if (!is_refused && (monitor->writer = chores_new(error)))
        return monitor;
    monitor_close(monitor);
    return NULL;
}

void monitor_close(struct monitor *monitor) {
    server_stop(monitor->server);
    chores_free(monitor->writer);
    json_decref(monitor->last_status);
    site_free(monitor->site);
    close_if_open(monitor->listener);
    close_if_open(monitor->file);
    free(monitor);
}

void monitor_tick(struct monitor *monitor, struct membership *core) {
    uint64_t start_ns = clock_ns(), now_ms = clock_ms();
    if (now_ms < monitor->snapshot_due_ms)
        return;
    json_t *status =
        snapshot_take(core, monitor->tally, monitor->url, now_ms, clock_unix_seconds());
    uint64_t rest_ms =
        MAX(SNAPSHOT_PERIOD_MS, SNAPSHOT_REST_FACTOR * (clock_ns() - start_ns) / NS_PER_MS);
    monitor->snapshot_due_ms = now_ms + rest_ms;
    site_publish(monitor->site, status, 2 * rest_ms + STUCK_MS);
    write_if_due(monitor, status, now_ms);
    json_decref(monitor->last_status);
    monitor->last_status = status;
    advance_server(monitor, core);
}

void monitor_report_stall(struct monitor *monitor, const char *reason) {
    if (!monitor->last_status)
        return;
    json_t *status = json_copy(monitor->last_status);
    json_object_update_new(status,
                           json_pack("{ss ss sf sf}", "state", "stalled", "reason", reason, "time",
                                     clock_unix_seconds(), "steps_per_second", 0.0));
    site_publish(monitor->site, status, STUCK_MS);
    write_if_due(monitor, status, clock_ms());
    json_decref(status);
}
