/* Turns the reports of a swap into its plan, records it, and sends it out. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

#include "services/membership/internal.h"

enum { MAX_FRUITLESS_GROUPS = 3 };

static bool next_member(const struct membership *m, struct worker_cursor *cursor) {
    while (roster_next_worker(m, cursor))
        if (!cursor->host->benched)
            return true;
    return false;
}

struct gpu_survey {
    uint32_t on_gpus, with_nccl, hosts;
    bool one_gpu, distinct_gpus;
    bool same_group; /* all can go on with the last plan's communicator */
    uint64_t roster_hash;
};

static int compare_text(const void *a, const void *b) {
    return strcmp(*(const char *const *)a, *(const char *const *)b);
}

static struct gpu_survey survey_gpus(const struct membership *m) {
    struct gpu_survey survey = {.same_group = m->group != 0};
    const char **gpus = allocate(m->members, sizeof *gpus);
    const Report *first = NULL;
    const struct peer *last_host = NULL;
    for (struct worker_cursor at = {0}; next_member(m, &at); last_host = at.host) {
        first = first ? first : at.worker;
        if (*at.worker->gpu)
            gpus[survey.on_gpus++] = at.worker->gpu;
        survey.with_nccl += at.worker->has_nccl;
        survey.hosts += at.host != last_host;
        survey.same_group &= at.worker->group == m->group && at.worker->launches == first->launches;
        survey.roster_hash =
            XXH3_64bits_withSeed(&at.worker->id, sizeof at.worker->id, survey.roster_hash);
    }
    qsort(gpus, survey.on_gpus, sizeof *gpus, compare_text);
    uint32_t repeats = 0;
    for (uint32_t i = 1; i < survey.on_gpus; i++)
        repeats += strcmp(gpus[i - 1], gpus[i]) == 0;
    survey.one_gpu = repeats + 1 == survey.on_gpus;
    survey.distinct_gpus = !repeats;
    survey.same_group &= survey.roster_hash == m->roster_hash;
    free(gpus);
    return survey;
}

/* NULL if NCCL can be used. */
static const char *why_not_nccl(const struct membership *m, const struct gpu_survey *survey) {
    if (m->settings.gpu.path == GPU_PATH_SHARED)
        return "gpu.path is shared, but the workers are not all on one GPU of one host";
    if (survey->with_nccl < m->members)
        return "some workers have no NCCL";
    if (survey->hosts > 1 && m->settings.network.encrypt_tensors)
        return "NCCL cannot encrypt, and network.encrypt_tensors is on";
    if (!survey->distinct_gpus && m->settings.gpu.path != GPU_PATH_NCCL)
        return "NCCL needs a GPU for each worker";
    if (m->fruitless_groups >= MAX_FRUITLESS_GROUPS)
        return "NCCL keeps failing for these workers";
    return NULL;
}

static Path choose_path(const struct membership *m, const struct gpu_survey *survey,
                        const char **why) {
    int wish = m->settings.gpu.path;
    if (survey->on_gpus < m->members) {
        *why = survey->on_gpus ? "some workers have no GPU" : "the workers use no GPU";
        return PATH__HOST_MEMORY;
    }
    if (wish == GPU_PATH_STAGED) {
        *why = "gpu.path is staged";
        return PATH__HOST_MEMORY;
    }
    /* The last worker of an NCCL group stays on that path: the shared one would have its reducer
     * take device memory in the middle of a recovery. */
    bool prefers_nccl = wish == GPU_PATH_NCCL || (m->group && m->members == 1);
    if (survey->one_gpu && survey->hosts == 1 && !prefers_nccl) {
        *why = "all workers are on one GPU";
        return PATH__SHARED_GPU;
    }
    *why = why_not_nccl(m, survey);
    if (*why)
        return PATH__HOST_MEMORY;
    *why = wish == GPU_PATH_NCCL ? "gpu.path is nccl" : "each worker has a GPU of its own";
    return PATH__NCCL;
}

static void plan_transport(struct membership *m, Plan *plan, json_t *record) {
    struct gpu_survey survey = survey_gpus(m);
    if (survey.roster_hash != m->roster_hash)
        m->fruitless_groups = 0;
    m->roster_hash = survey.roster_hash;
    const char *why = NULL;
    plan->path = choose_path(m, &survey, &why);
    if (plan->path != PATH__NCCL)
        m->group = 0;
    else if (!survey.same_group)
        m->group = m->generation;
    m->fruitless_groups += m->group == m->generation && !plan->order->rest;
    plan->group = m->group;

    const char *names[] = {survey.on_gpus ? "staged" : "host", "shared", "nccl"};
    json_object_set_new(record, "path", json_string(names[plan->path]));
    json_object_set_new(record, "path_reason", json_string(why));
    if (plan->path == PATH__NCCL)
        json_object_set_new(record, "communicator",
                            json_integer((json_int_t)generation_number(m->group)));
    if (survey.on_gpus && why != m->path_reason)
        membership_notify(m, "gradients take the %s path: %s", names[plan->path], why);
    m->path_reason = why;
}

/* The deputy makes images. It is best on the host that saves them, and should hold the state. */
static uint32_t appoint(struct membership *m, const struct winner *winner) {
    m->keeper = m->deputy = 0;
    uint32_t holders = 0;
    int best_merit = -1;
    for (struct worker_cursor at = {0}; next_member(m, &at);) {
        bool holds = winner_held_by(winner, at.worker);
        int merit = 2 * holds + at.host->card->keeps_checkpoints;
        holders += holds;
        if (merit > best_merit) {
            best_merit = merit;
            m->deputy = at.worker->id;
            m->keeper = at.host->card->keeps_checkpoints ? at.host->card->id : 0;
        }
    }
    for (size_t i = 0; i < m->peer_count && !m->keeper; i++)
        if (m->peers[i]->card->keeps_checkpoints && !m->peers[i]->benched)
            m->keeper = m->peers[i]->card->id;
    return holders;
}

static Host *describe_peer(struct peer *peer) {
    Host *host = allocate(1, sizeof *host);
    *host =
        *PART(Host, host, .id = peer->card->id, .name = peer->card->name,
              .address = peer->card->address, .token = peer->card->token, .benched = peer->benched,
              .has_only_keeps = true, .only_keeps = peer->card->only_keeps);
    peer->planned = true;
    return host;
}

static void append_name(json_t *record, const char *list, const char *name) {
    json_array_append_new(json_object_get(record, list), json_string(name));
}

static void list_hosts(struct membership *m, Plan *plan, const struct winner *winner,
                       json_t *record) {
    plan->hosts = allocate(m->peer_count, sizeof *plan->hosts);
    for (size_t i = 0; i < m->peer_count; i++) {
        struct peer *peer = m->peers[i];
        if (!peer->report)
            continue;
        Host *host = plan->hosts[plan->n_hosts++] = describe_peer(peer);
        append_name(record, peer->benched ? "benched" : "hosts", host->name);
        host->n_members = peer->benched ? 0 : peer->report->n_workers;
        host->members = allocate(host->n_members, sizeof *host->members);
        for (size_t j = 0; j < host->n_members; j++) {
            const Report *worker = peer->report->workers[j];
            Member *member = host->members[j] = allocate(1, sizeof *member);
            *member = *PART(Member, member, .id = worker->id, .name = worker->name,
                            .joiner = !winner_held_by(winner, worker));
            append_name(record, "workers", member->name);
            if (member->joiner)
                append_name(record, "joiners", member->name);
        }
    }
    struct peer *buffers = roster_buffers(m);
    if (buffers && model_has_values(m->model))
        plan->buffers = describe_peer(buffers);
}

static void release_plan(Plan *plan) {
    for (size_t i = 0; i < plan->n_hosts; i++) {
        for (size_t j = 0; j < plan->hosts[i]->n_members; j++)
            free(plan->hosts[i]->members[j]);
        free(plan->hosts[i]->members);
        free(plan->hosts[i]);
    }
    free(plan->hosts);
    free(plan->buffers);
    free(plan->settings);
}

void planner_move_to(struct membership *m, struct stamp start) {
    if (stamp_equal(start, m->position))
        return;
    uint64_t lost = m->position.step > start.step ? m->position.step - start.step : 0;
    m->ports.record_resume(m->ports.context, start, lost);
    m->position = start;
    if (checkpoint_is_enabled(m))
        membership_notify(m, "resuming after step %" PRIu64 ", with %" PRIu64 " steps to do again",
                          start.step, lost);
}

void planner_announce(struct membership *m, const struct winner *winner, bool rest) {
    if (!m->has_planned && !winner->holder && winner->in_checkpoint &&
        stamp_equal(winner->stamp, m->position))
        membership_notify(m, "resuming from the checkpoint of step %" PRIu64, m->position.step);
    planner_move_to(m, winner->stamp);
    if (admission_defer_joiners(m, winner))
        swap_request(m, URGENCY__AT_BOUNDARY, "joiners have waited for the end of the step");
    uint32_t holders = appoint(m, winner);
    Order order = safekeeping_order(m, rest, holders);
    m->image_was_checkpoint = !holders;
    m->joiners_await_export = holders && holders < m->members;
    order.export |= m->joiners_await_export;

    Plan *plan =
        PART(Plan, plan, .start = STAMP_PART(m->position),
             .settings = settings_log_dump_for_plan(m), .keeper = m->keeper, .order = &order,
             .model_digest = m->model_digest, .ordinal = ++m->plans, .ready_order = m->ready_order,
             .initial_hash = winner->holder ? winner->holder->initial_hash : 0);
    json_t *record = json_pack(
        "{sI sI s[] s[] s[] s[]}", "generation", (json_int_t)generation_number(m->generation),
        "after_step", (json_int_t)m->position.step, "hosts", "workers", "joiners", "benched");
    list_hosts(m, plan, winner, record);
    plan_transport(m, plan, record);
    m->ports.record(m->ports.context, "plan", record);

    absent_hosts_handle_plan(m);
    m->has_planned = true;
    m->pause.text[0] = '\0';
    m->phase = rest ? RESTING : RUNNING;
    commit_await_step(m);
    for (size_t i = 0; i < m->peer_count; i++) {
        const HostReport *report = m->peers[i]->report;
        if (!report)
            continue;
        plan->model = report->model_digest == m->model_digest ? NULL : m->model;
        membership_send(m, m->peers[i],
                        WIRE(PLAN, plan, plan, m->generation, m->position.step + 1));
    }
    release_plan(plan);
}
