/* This host's workers: attaching, their leases, and their deaths. */
#include <stdlib.h>
#include <string.h>

#include "services/reducer/round.h"

static size_t index_of(const struct reducer *r, const void *handle) {
    size_t index = 0;
    while (index < r->worker_count && r->workers[index]->handle != handle)
        index++;
    return index;
}

struct worker *workers_find_id(const struct reducer *r, uint64_t id) {
    for (size_t i = 0; i < r->worker_count; i++)
        if (r->workers[i]->card && r->workers[i]->card->id == id && !r->workers[i]->dismissed)
            return r->workers[i];
    return NULL;
}

void workers_send(struct reducer *r, const struct worker *worker, const Message *message) {
    r->ports.to_worker(r->ports.context, worker->handle, message, NULL);
}

void workers_send_to_all(struct reducer *r, const Message *message) {
    for (size_t i = 0; i < r->worker_count; i++)
        if (r->workers[i]->asked)
            workers_send(r, r->workers[i], message);
}

void workers_end(struct reducer *r, struct worker *worker, Outcome outcome, const char *reason) {
    if (worker->dismissed)
        return;
    worker->dismissed = true;
    /* One that came too late does not hold the final state, and must not believe that it does. */
    if (outcome == OUTCOME__FINISHED && !worker_takes_part(worker))
        outcome = OUTCOME__STOPPED;
    End *end = PART(End, end, .outcome = outcome, .reason = (char *)reason);
    workers_send(r, worker, WIRE(END, end, end, r->generation, r->committed_step));
}

static void tell_lease(struct reducer *r, struct worker *worker) {
    worker->heard_ms = r->now_ms;
    workers_send(r, worker,
                 WIRE(PING, ping, PART(Ping, ping, .lease_ms = r->uplink.lease_ms), 0, 0));
}

void workers_tell_lease(struct reducer *r) {
    for (size_t i = 0; i < r->worker_count; i++)
        tell_lease(r, r->workers[i]);
}

void reducer_worker_connected(struct reducer *r, void *handle, uint64_t now_ms) {
    r->now_ms = now_ms;
    struct worker *worker = allocate(1, sizeof *worker);
    worker->handle = handle;
    r->workers = reserve(r->workers, &r->worker_capacity, r->worker_count + 1, sizeof *r->workers);
    r->workers[r->worker_count++] = worker;
    r->contacted++;
    tell_lease(r, worker);
    if (r->ended && !r->retains_workers)
        workers_end(r, worker, r->outcome, r->verdict.text);
}

static void note_crash(struct reducer *r, const struct worker *worker, const char *what_happened) {
    const struct arena_notes *notes =
        worker->control ? arena_notes(&(struct arena){.control = worker->control->data})
                        : &(struct arena_notes){0};
    bool held_state = worker->report && worker->report->stamp->step;
    if (r->crash_count < COUNT_OF(r->crashes))
        r->crashes[r->crash_count++] = wire_copy(
            PART(Crash, crash, .step = notes->computing_step, .share = notes->computing_share,
                 .name = worker->card->name, .reason = (char *)what_happened,
                 .has_was_unfinished = true, .was_unfinished = held_state && !worker->finishes));
}

void workers_forget_crashes(struct reducer *r) {
    while (r->crash_count)
        wire_free(r->crashes[--r->crash_count]);
}

/* Takes a worker out of this generation, however far that has come. */
static void exclude(struct reducer *r, struct worker *worker, const char *what_happened) {
    bool was_counted = worker->report && r->stage != REPORTING && !worker->dismissed;
    if ((worker->asked || worker->member) && !worker->dismissed)
        note_crash(r, worker, what_happened);
    if (worker->member)
        reducer_drop_round(r);
    if (was_counted)
        reducer_want_swap(r, URGENCY__AT_ONCE, "%s %s", worker->card->name, what_happened);
    wire_free(worker->report);
    worker->report = NULL;
    worker->asked = worker->member = false;
    report_if_complete(r);
}

static void unmap_arena(struct worker *worker) {
    arena_map_release(&worker->map);
    block_drop(worker->control);
    block_drop(worker->host_tensors);
    block_drop(worker->gpu_tensors);
    worker->control = worker->host_tensors = worker->gpu_tensors = NULL;
}

static void free_worker(struct worker *worker) {
    unmap_arena(worker);
    wire_free(worker->card);
    wire_free(worker->report);
    free(worker);
}

void reducer_worker_gone(struct reducer *r, void *handle) {
    size_t index = index_of(r, handle);
    if (index == r->worker_count)
        return;
    struct worker *worker = r->workers[index];
    exclude(r, worker, "has died");
    memmove(r->workers + index, r->workers + index + 1,
            (--r->worker_count - index) * sizeof *r->workers);
    free_worker(worker);
}

void workers_free(struct reducer *r) {
    for (size_t i = 0; i < r->worker_count; i++)
        free_worker(r->workers[i]);
    free(r->workers);
    workers_forget_crashes(r);
}

static bool is_active(const struct worker *worker) {
    return worker->card && !worker->evicted && !worker->dismissed;
}

void workers_describe_recovery(const struct reducer *r, Progress *progress, char **names) {
    progress->has_attempt = true;
    progress->attempt = r->attempt;
    progress->has_is_resize = progress->is_resize = r->is_resize;
    progress->unresponsive_workers = names;
    const Attach *example = NULL;
    for (size_t i = 0; i < r->worker_count; i++) {
        const struct worker *worker = r->workers[i];
        const Attach *card = worker->card;
        if (!card || worker->dismissed)
            continue;
        if (!example || (!example->model && card->model))
            example = card;
        if (card->fixed_rank && worker->evicted && r->now_ms >= worker->kill_deadline_ms)
            names[progress->n_unresponsive_workers++] = card->name;
    }
    progress->has_recovery_mode = example != NULL;
    if (example && example->fixed_rank)
        progress->recovery_mode = example->fixed_rank->has_extras
                                      ? RECOVERY_MODE__REPLACE_RANK
                                      : RECOVERY_MODE__RESTART_ALL_RANKS;
}

/* A fixed rank has `grace_ms` to come back, which costs no step, before it is replaced. */
static void evict(struct reducer *r, struct worker *worker, const char *what_happened,
                  uint64_t grace_ms) {
    worker->evicted = true;
    worker->kill_deadline_ms = r->now_ms + grace_ms;
    exclude(r, worker, what_happened);
}

uint64_t workers_expire_leases(struct reducer *r, bool overslept) {
    uint64_t next_ms = UINT64_MAX;
    for (size_t i = 0; i < r->worker_count; i++) {
        struct worker *worker = r->workers[i];
        if (overslept)
            worker->heard_ms = r->now_ms;
        if (!is_active(worker))
            continue;
        uint64_t expiry_ms = worker->heard_ms + r->uplink.lease_ms;
        if (r->now_ms >= expiry_ms)
            evict(r, worker, "was silent for a lease", r->settings.workers.start_timeout_ms);
        else
            next_ms = MIN(next_ms, expiry_ms);
    }
    return next_ms;
}

void workers_ask_for_reports(struct reducer *r, const Message *swap) {
    for (size_t i = 0; i < r->worker_count; i++) {
        struct worker *worker = r->workers[i];
        wire_free(worker->report);
        worker->report = NULL;
        worker->member = false;
        /* It would answer the new attempt's all-gathers with the results of its own. */
        const FixedRank *fixed = worker->card ? worker->card->fixed_rank : NULL;
        worker->dismissed |= fixed && fixed->attempt < r->attempt;
        worker->asked = is_active(worker);
        if (worker->asked)
            workers_send(r, worker, swap);
    }
}

static bool has_room(const struct reducer *r, struct error *error) {
    size_t active = 0;
    for (size_t i = 0; i < r->worker_count; i++)
        active += r->workers[i]->card && !r->workers[i]->dismissed;
    return active < MAX_WORKERS_PER_HOST ||
           fail(error, "its host already has %d workers", MAX_WORKERS_PER_HOST);
}

static bool check_attach(const Attach *card, struct block *const blocks[2], struct error *error) {
    if (!blocks[0] || !blocks[1] || !card->max_shares || card->max_shares > MAX_SHARES)
        return fail(error, "its reducer could not map its memory");
    const ReadyOrder *order = card->ready_order;
    return model_check(card->model, error) &&
           (!order || ready_order_fits(card->model, order->tensors, order->n_tensors) ||
            fail(error, "its ready order is not of its model"));
}

static bool map_arena(struct worker *worker, const Attach *card, struct block *const blocks[2],
                      struct error *error) {
    const ReadyOrder *order = card->ready_order;
    const struct bucketing bucketing = {.cap = SIZE_MAX,
                                        .ready_order = order ? order->tensors : NULL,
                                        .ready_order_length = order ? order->n_tensors : 0};
    struct layout *layout = layout_arrange(card->model, &bucketing);
    arena_map_init(&worker->map, card->model, layout, card->max_shares);
    layout_free(layout);
    if (blocks[0]->bytes < worker->map.control_bytes ||
        blocks[1]->bytes < worker->map.tensor_bytes ||
        (*card->gpu && card->device_bytes < worker->map.tensor_bytes))
        return fail(error, "its memory is smaller than its model needs");
    worker->control = block_hold(blocks[0]);
    worker->host_tensors = block_hold(blocks[1]);
    return true;
}

static void take_attach(struct reducer *r, struct worker *worker, const Message *message,
                        struct block *const blocks[2]) {
    const Attach *card = message->attach;
    struct error error;
    if ((!worker->card && !has_room(r, &error)) ||
        (card->model &&
         (!check_attach(card, blocks, &error) || !map_arena(worker, card, blocks, &error)))) {
        workers_end(r, worker, OUTCOME__REFUSED, error.text);
        return;
    }
    wire_free(worker->card);
    worker->card = wire_copy(card);
    worker->model_digest = card->model ? model_digest(card->model) : 0;
    /* A worker that has outlived its reducer may know a later generation than we do. */
    r->highest_generation = MAX(r->highest_generation, message->generation);
    bool is_ahead = message->generation > r->generation && r->generation;
    reducer_want_swap(r, is_ahead ? URGENCY__AT_ONCE : URGENCY__AT_BOUNDARY, "%s has joined",
                      card->name);
    reducer_send_progress(r, "");
}

/* The worker has allocated a larger arena, and the round may point into the old one. */
static void handle_reattach(struct reducer *r, struct worker *worker, const Attach *card,
                            struct block *const blocks[2]) {
    if (worker->member)
        reducer_drop_round(r);
    unmap_arena(worker);
    struct error error = {"it attached again with another model"};
    if (check_attach(card, blocks, &error) && model_digest(card->model) == worker->model_digest &&
        map_arena(worker, card, blocks, &error))
        worker->card->device_bytes = card->device_bytes;
    else
        workers_end(r, worker, OUTCOME__REFUSED, error.text);
    reducer_want_swap(r, URGENCY__AT_ONCE, "%s has allocated more gradient slots",
                      worker->card->name);
}

static void take_pulse(struct reducer *r, struct worker *worker, const Message *message) {
    const Pulse *pulse = message->pulse;
    const char *name = worker->card->name;
    bool is_stuck = pulse->busy_ms >= r->settings.membership.stall_ms;
    if (is_stuck && !worker->evicted) {
        evict(r, worker, "has made no progress for membership.stall", 0);
    } else if (!is_stuck && worker->evicted) {
        worker->evicted = false;
        reducer_want_swap(r, URGENCY__AT_BOUNDARY, "%s is back", name);
    }
    if (pulse->leaving && !worker->leaving)
        reducer_want_swap(r, URGENCY__AT_BOUNDARY, "%s is leaving", name);
    worker->leaving = pulse->leaving;
    if (*pulse->trouble && worker->report && message->generation == r->generation)
        reducer_want_swap(r, URGENCY__AT_ONCE, "%s: %s", name, pulse->trouble);
}

static bool take_from_attached(struct reducer *r, struct worker *worker, const Message *message,
                               struct block *image) {
    if (message->body_case == MESSAGE__BODY_PULSE) {
        take_pulse(r, worker, message);
        return true;
    }
    if (message->generation != r->generation)
        return false;
    if (message->body_case == MESSAGE__BODY_REPORT && worker->asked && !worker->report) {
        worker->report = wire_copy(message->report);
        worker->report->is_guest |= !worker->card->model;
        report_if_complete(r);
        return true;
    }
    bool is_motion = message->body_case == MESSAGE__BODY_MOTION;
    if ((is_motion || message->body_case == MESSAGE__BODY_MINUTES) && worker->report) {
        worker->finishes |= is_motion && message->motion->stance == STANCE__FINISHES;
        reducer_send_up(r, message);
        return true;
    }
    return r->round && worker->member && round_from_worker(r->round, worker, message, image);
}

void reducer_from_worker(struct reducer *r, void *handle, const Message *message,
                         struct block *const blocks[2], uint64_t now_ms) {
    r->now_ms = now_ms;
    size_t index = index_of(r, handle);
    if (index == r->worker_count || r->workers[index]->dismissed)
        return;
    struct worker *worker = r->workers[index];
    worker->heard_ms = now_ms;
    if (!worker->control && message->body_case == MESSAGE__BODY_ATTACH)
        take_attach(r, worker, message, blocks);
    else if (message->body_case == MESSAGE__BODY_ATTACH && message->attach->model &&
             message->attach->ready_order)
        handle_reattach(r, worker, message->attach, blocks);
    else if (!worker->card || !take_from_attached(r, worker, message, blocks[0]))
        r->dropped++;
}
