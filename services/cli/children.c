#include <ctype.h>
#include <inttypes.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/io/clock.h"
#include "services/cli/supervision.h"

enum { HOSTNAME_SHOWN_BYTES = 32 };

static const char *const role_names[ROLE_COUNT] = {
    [ROLE_MEMBERSHIP] = "membership", [ROLE_BUFFERS] = "buffers", [ROLE_REDUCER] = "reducer",
    [ROLE_WORKER] = "worker",         [ROLE_RELOADER] = "reload",
};

static struct child *add_child(struct supervisor *s, enum role role, struct host *host) {
    struct child *child = allocate(1, sizeof *child);
    *child = (struct child){
        .role = role, .host = host, .life.output.log = -1, .life.standard_output.log = -1};
    SET_TEXT(child->name, role_names[role]);
    s->children = reserve(s->children, &s->child_capacity, s->child_count + 1, sizeof *s->children);
    s->children[s->child_count++] = child;
    return child;
}

struct child *child_want(struct child *child) {
    child->wanted = true;
    if (child->state == CHILD_IDLE) {
        child->state = CHILD_DUE;
        child->due_ms = 0;
    }
    return child;
}

static void add_worker(struct supervisor *s, struct host *host) {
    struct child *worker = add_child(s, ROLE_WORKER, host);
    snprintf(worker->name, sizeof worker->name, "worker-%s-%zu", host->label, host->worker_count);
    worker->ordinal = s->next_ordinal++;
    host->workers = reserve(host->workers, &host->worker_capacity, host->worker_count + 1,
                            sizeof *host->workers);
    host->workers[host->worker_count++] = worker;
}

/* Names must differ from those of every other supervisor, on this machine too. */
static void make_joiner_prefix(char prefix[NAME_BYTES]) {
    char hostname[HOST_NAME_MAX + 1] = "";
    gethostname(hostname, sizeof hostname - 1);
    int length = 0;
    while (length < HOSTNAME_SHOWN_BYTES && (isalnum((unsigned char)hostname[length]) ||
                                             hostname[length] == '-' || hostname[length] == '_'))
        length++;
    snprintf(prefix, NAME_BYTES, "%.*s%s%08" PRIx32 "-", length, hostname, length ? "-" : "",
             (uint32_t)random_id());
}

static void add_hosts(struct supervisor *s, size_t count) {
    char prefix[NAME_BYTES] = "";
    if (s->launch->join)
        make_joiner_prefix(prefix);
    s->host_count = count;
    s->hosts = allocate(count, sizeof *s->hosts);
    for (size_t i = 0; i < count; i++) {
        struct host *host = &s->hosts[i];
        snprintf(host->label, sizeof host->label, "%s%zu", prefix, i);
        if (s->launch->options && *s->launch->options->host_label)
            SET_TEXT(host->label, s->launch->options->host_label);
        snprintf(host->channel, sizeof host->channel, "reknit-%016" PRIx64, random_id());
        host->reducer = child_want(add_child(s, ROLE_REDUCER, host));
        snprintf(host->reducer->name, NAME_BYTES, "host-%s", host->label);
    }
}

void children_create(struct supervisor *s) {
    enum portion portion = s->launch->portion;
    if (!s->launch->join) {
        s->membership = child_want(add_child(s, ROLE_MEMBERSHIP, NULL));
        s->reloader = add_child(s, ROLE_RELOADER, NULL);
    }
    if (portion == ONLY_BUFFERS || (portion == WHOLE_RUN && !s->launch->join))
        s->buffers = child_want(add_child(s, ROLE_BUFFERS, NULL));
    if (portion != ONLY_BUFFERS)
        add_hosts(s, portion == WHOLE_RUN ? s->settings.hosts : 1);
    /* Checkpoints are written by a reducer, and only this machine need have the run directory. */
    if (portion == ONLY_MEMBERSHIP)
        SET_TEXT(s->hosts->reducer->name, "keeper");
    children_resize(s, s->settings.workers.count);
    for (size_t i = 0; i < s->child_count; i++)
        s->children[i]->founder = true;
}

void children_free(struct supervisor *s) {
    for (size_t i = 0; i < s->child_count; i++) {
        struct child *child = s->children[i];
        lifeline_close(child);
        output_close(&child->life.output);
        output_close(&child->life.standard_output);
        wire_free(child->end);
        free(child);
    }
    for (size_t i = 0; i < s->host_count; i++)
        free(s->hosts[i].workers);
    free(s->children);
    free(s->hosts);
}

void child_retire(struct child *child) {
    child->wanted = false;
    if (child->state == CHILD_DUE)
        child->state = CHILD_IDLE;
}

void child_kill(struct child *child) {
    if (child->state != CHILD_RUNNING || child->life.doomed)
        return;
    child->life.doomed = true;
    process_kill(&child->life.process);
}

/* To the leader alone: a trainer's helpers, such as data loaders, are needed for its last step. */
void child_ask_to_go(struct supervisor *s, struct child *child) {
    if (child->state != CHILD_RUNNING || child->life.asked_to_go)
        return;
    child->life.asked_to_go = true;
    child->life.asked_ms = s->now_ms;
    kill(child->life.process.pid, SIGTERM);
}

static void dismiss_surplus(struct supervisor *s, struct child *worker) {
    child_retire(worker);
    /* With no commit in its life it has nothing to hand over, and may not be listening yet. */
    if (worker->life.at_start.commits == s->headway.commits)
        child_kill(worker);
    else
        child_ask_to_go(s, worker);
}

void children_resize(struct supervisor *s, size_t workers_per_host) {
    if (s->launch->portion == ONLY_MEMBERSHIP)
        return;
    s->workers_per_host = workers_per_host;
    for (struct host *host = s->hosts; host < s->hosts + s->host_count; host++) {
        if (host_is_ending(s, host))
            continue;
        while (host->worker_count < workers_per_host)
            add_worker(s, host);
        for (size_t i = 0; i < host->worker_count; i++) {
            if (i < workers_per_host)
                child_want(host->workers[i]);
            else
                dismiss_surplus(s, host->workers[i]);
        }
    }
}

bool host_is_empty(const struct host *host) {
    for (size_t i = 0; i < host->worker_count; i++)
        if (host->workers[i]->state != CHILD_IDLE)
            return false;
    return true;
}

void children_publish(struct supervisor *s) {
    json_t *processes = json_array();
    for (size_t i = 0; i < s->child_count; i++) {
        const struct child *child = s->children[i];
        if (child->state == CHILD_RUNNING && child->role != ROLE_RELOADER)
            json_array_append_new(processes,
                                  json_pack("{ss ss si}", "role", role_names[child->role], "name",
                                            child->name, "pid", child->life.process.pid));
    }
    struct error error;
    if (!run_file_store(s->directory.path, PROCESSES_FILE, processes, &error))
        display_line(&s->display, "%s", error.text);
    json_decref(processes);
    s->processes_changed = false;
}
