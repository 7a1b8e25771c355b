/* The thread that owns the communicator. A peer can die at any moment without NCCL noticing, so
 * every wait here is a poll that a halt ends. */
#include <assert.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>

#include "common/io/clock.h"
#include "common/io/loop.h"
#include "services/worker/lane_folds.h"
#include "services/worker/lane_private.h"

enum {
    /* A nap is a small part of the wait so far: short waits end promptly, and long ones are cheap.
     */
    NAPS_PER_WAIT = 64,
    SHORTEST_NAP_NS = 10000,
    LONGEST_NAP_NS = 1000000,
    TIMER_SLACK_NS = 1000,
    /* An abort takes longer for each NCCL kernel on the stream, as each spins for some 10 ms before
     * it looks at the abort flag. */
    MOST_QUEUED_PIECES = 4,
    /* A launch on a full stream blocks: behind a kernel that waits for a dead peer, for ever, and
     * in the one thread that can abort. Each tensor may need a fold of its own. */
    MOST_QUEUED_TENSORS = 2048,
};

/* One generation's work. Functions that take it return false once it has been halted or has failed.
 */
struct run {
    struct lane *lane;
    struct communicator **communicator;
    struct schedule *schedule;
    uint64_t halts;       /* the lane's count when it began */
    uint64_t deadline_ms; /* while its group forms; otherwise 0 */
    size_t queued_pieces, queued_tensors;
    struct error error;
};

static void lock(struct lane *lane) {
    pthread_mutex_lock(&lane->lock);
}

static void unlock(struct lane *lane) {
    pthread_mutex_unlock(&lane->lock);
}

static void unlock_and_wake(struct lane *lane) {
    bool closing = lane->closing;
    unlock(lane);
    if (!closing)
        lane->setup.wake(lane->setup.context);
}

/* Needs the lock, as does `nap`. */
static bool is_live(const struct run *run) {
    return run->halts == run->lane->halts;
}

static void nap(struct lane *lane, uint64_t waiting_since_ns) {
    uint64_t nap_ns = (clock_ns() - waiting_since_ns) / NAPS_PER_WAIT;
    struct timespec end = lane_time_after(MIN(MAX(nap_ns, SHORTEST_NAP_NS), LONGEST_NAP_NS));
    pthread_cond_clockwait(&lane->changed, &lane->lock, CLOCK_MONOTONIC, &end);
}

static bool still_live(struct run *run) {
    lock(run->lane);
    bool live = is_live(run);
    unlock(run->lane);
    return live;
}

static bool keep_waiting(struct run *run, uint64_t waiting_since_ns) {
    if (run->deadline_ms && clock_ms() >= run->deadline_ms)
        return fail(&run->error, "not every worker had joined after %llu ms",
                    (unsigned long long)run->lane->setup.timeout_ms);
    lock(run->lane);
    if (is_live(run))
        nap(run->lane, waiting_since_ns);
    unlock(run->lane);
    return still_live(run);
}

static void post(struct run *run, const struct lane_event *event) {
    lock(run->lane);
    if (is_live(run))
        lane_post(run->lane, event);
    unlock_and_wake(run->lane);
}

static enum collective_status status(struct run *run) {
    return run->lane->collectives->status(*run->communicator, &run->error);
}

/* Until the last call's work is on the queue. */
static bool await_issue(struct run *run) {
    uint64_t start_ns = clock_ns();
    enum collective_status found;
    while ((found = status(run)) == COLLECTIVE_BUSY)
        if (!keep_waiting(run, start_ns))
            return false;
    return found == COLLECTIVE_READY && still_live(run);
}

/* NCCL is asked after the queue, because a kernel that has given up looks like one that is done. */
static bool check_work(struct run *run, bool *finished) {
    struct queue *queue = run->lane->queue;
    *finished = queue->ops->idle(queue);
    if (*finished)
        run->queued_pieces = run->queued_tensors = 0;
    return status(run) != COLLECTIVE_FAILED && (!*finished || queue->ops->wait(queue, &run->error));
}

static bool await_work(struct run *run) {
    uint64_t start_ns = clock_ns();
    bool finished;
    while (check_work(run, &finished))
        if (finished || !keep_waiting(run, start_ns))
            return finished;
    return false;
}

static bool exchange(struct run *run, size_t transfer_count) {
    if (transfer_count)
        run->lane->collectives->exchange(*run->communicator, run->schedule->transfers,
                                         transfer_count);
    return await_issue(run);
}

static bool gather(struct run *run, void *slices, size_t slice_bytes) {
    run->lane->collectives->gather(*run->communicator, slices, slice_bytes);
    return await_issue(run);
}

static bool make_id(struct run *run) {
    struct lane_event event = {.kind = LANE_ID_MADE};
    if (!run->lane->collectives->make_id(run->lane->setup.device, event.id, &run->error))
        return false;
    post(run, &event);
    return true;
}

static bool join(struct run *run) {
    struct lane *lane = run->lane;
    struct lane_generation seen = {0};
    for (uint64_t start_ns = clock_ns(); !seen.id_given;) {
        if (!keep_waiting(run, start_ns))
            return false;
        lock(lane);
        if (is_live(run))
            seen = lane->generation;
        lane->busy = seen.id_given;
        unlock(lane);
    }
    *run->communicator =
        lane->collectives->join(lane->setup.device, lane->queue, seen.id, run->schedule->rank,
                                run->schedule->ranks, &run->error);
    return *run->communicator && await_issue(run);
}

/* Ranks connect on their first operation of each kind, which must happen under the timeout. */
static bool warm_up(struct run *run) {
    struct lane *lane = run->lane;
    struct schedule *schedule = run->schedule;
    char *scratch = lane->scratch->data;
    if (!schedule->any_order && !exchange(run, schedule_greetings(schedule, scratch)))
        return false;
    size_t bytes = sizeof *lane->machines;
    *lane->machines = lane->setup.pooled ? lane->collectives->machine() : 0;
    lane->queue->ops->copy(lane->queue, scratch + schedule->rank * bytes, lane->machines, bytes);
    if (!gather(run, scratch, bytes))
        return false;
    lane->queue->ops->copy(lane->queue, lane->machines, scratch, schedule->ranks * bytes);
    return await_work(run);
}

static bool register_block(struct run *run, const struct block *block) {
    run->lane->collectives->register_block(*run->communicator, block);
    return await_issue(run);
}

static bool register_memory(struct run *run) {
    const struct lane *lane = run->lane;
    return !schedule_may_register(run->schedule, lane->machines) ||
           (register_block(run, lane->setup.tensors) && register_block(run, lane->scratch));
}

static bool form_group(struct run *run) {
    struct lane *lane = run->lane;
    run->deadline_ms = clock_ms() + lane->setup.timeout_ms;
    if ((run->schedule->rank == 0 && !make_id(run)) || !join(run) || !warm_up(run) ||
        !register_memory(run))
        return fail_within(&run->error, "cannot form an NCCL group of %u", run->schedule->ranks);
    run->deadline_ms = 0;
    lock(lane);
    bool live = is_live(run);
    if (live) {
        lane->standing = (struct lane_standing){.group = run->schedule->group};
        lane->busy = false;
    }
    unlock(lane);
    return live;
}

static bool reduce_along_tree(struct run *run, struct piece_work *work) {
    struct schedule *schedule = run->schedule;
    const struct piece *piece = &work->piece;
    fold_subtrees(work);
    if (!exchange(run, schedule_scatter(schedule, piece, work->made, work->scratch)))
        return false;
    fold_slice(work);
    char *result = arena_result(work->arena, &piece->span);
    if (piece->span.elements == piece->slice_elements * schedule->ranks)
        return gather(run, result, piece->slice_elements * dtype_bytes(piece->span.bucket->dtype));
    return exchange(run, schedule_gather(schedule, piece, result));
}

static bool reduce_in_any_order(struct run *run, struct piece_work *work) {
    fold_hand(work);
    run->lane->collectives->sum(*run->communicator, work->made[0], work->piece.span.elements,
                                work->piece.node_dtype);
    if (!await_issue(run))
        return false;
    fold_quotient(work);
    return true;
}

static bool make_room(struct run *run, const struct piece *piece) {
    bool full = run->queued_pieces == MOST_QUEUED_PIECES ||
                run->queued_tensors + piece->span.entry_count > MOST_QUEUED_TENSORS;
    if (full && !await_work(run))
        return false;
    run->queued_pieces++;
    run->queued_tensors += piece->span.entry_count;
    return true;
}

static bool reduce_bucket(struct run *run, uint32_t bucket, double divisor) {
    struct piece_work work = {
        .schedule = run->schedule,
        .arena = &run->lane->setup.arena,
        .queue = run->lane->queue,
        .scratch = run->lane->scratch->data,
        .divisor = divisor,
    };
    for (size_t start = 0;; start += work.piece.span.elements) {
        work.piece = schedule_piece(run->schedule, bucket, start);
        if (!work.piece.span.elements)
            return true;
        const struct span *span = &work.piece.span;
        if (!memchr(arena_result_presence(work.arena) + span->first_entry, true, span->entry_count))
            continue;
        if (!make_room(run, &work.piece) ||
            !(run->schedule->any_order ? reduce_in_any_order : reduce_along_tree)(run, &work))
            return false;
    }
}

static bool is_news(const struct lane_launch *wanted, const struct lane_launch *issued) {
    return wanted->step != issued->step || wanted->buckets > issued->buckets;
}

/* Sleeps until there is something to issue, and issues it. */
static bool issue_buckets(struct run *run, struct lane_launch *issued) {
    struct lane *lane = run->lane;
    lock(lane);
    while (is_live(run) && !is_news(&lane->generation.launch, issued))
        pthread_cond_wait(&lane->changed, &lane->lock);
    bool live = is_live(run);
    uint32_t first = lane->generation.launch.step == issued->step ? issued->buckets : 0;
    if (live) {
        *issued = lane->generation.launch;
        lane->standing.launches += issued->buckets - first;
        lane->busy = true;
    }
    unlock(lane);
    if (live && issued->buckets > run->schedule->layout->bucket_count)
        return fail(&run->error, "%u buckets were launched, and there are %u", issued->buckets,
                    run->schedule->layout->bucket_count);
    for (uint32_t bucket = first; live && bucket < issued->buckets; bucket++)
        live = reduce_bucket(run, bucket, issued->divisor);
    return live;
}

/* Until the work has run, or there is more to issue. */
static bool watch_buckets(struct run *run, const struct lane_launch *issued) {
    struct lane *lane = run->lane;
    uint64_t start_ns = clock_ns();
    for (bool finished; check_work(run, &finished);) {
        lock(lane);
        bool live = is_live(run);
        bool more = is_news(&lane->generation.launch, issued);
        if (live && finished)
            lane->busy = false;
        else if (live && !more)
            nap(lane, start_ns);
        unlock(lane);
        if (live && finished && issued->buckets == run->schedule->layout->bucket_count)
            post(run, &(struct lane_event){.kind = LANE_REDUCED, .step = issued->step});
        if (!live || finished || more)
            return live;
    }
    return false;
}

static void serve(struct run *run) {
    struct lane_launch issued = {0};
    bool going = *run->communicator || form_group(run);
    while (going)
        going = issue_buckets(run, &issued) && watch_buckets(run, &issued);

    lock(run->lane);
    if (is_live(run)) {
        run->lane->standing = (struct lane_standing){0};
        lane_post(run->lane, &(struct lane_event){.kind = LANE_FAILED, .error = run->error});
    }
    unlock_and_wake(run->lane);
}

/* Takes the lock and leaves it taken. Our own folds may still be queued behind NCCL's kernels. */
static void abort_group(struct lane *lane, struct communicator *communicator) {
    lane_expect_abort(lane);
    unlock(lane);
    if (communicator)
        lane->collectives->abort(communicator);
    for (uint64_t start_ns = clock_ns(); !lane->queue->ops->idle(lane->queue);) {
        lock(lane);
        nap(lane, start_ns);
        unlock(lane);
    }
    lock(lane);
    lane->abort_deadline_ms = 0;
    lane->became_quiet |= lane->draining;
    lane->busy = lane->draining = false;
    unlock_and_wake(lane);
    lock(lane);
}

void *lane_thread(void *argument) {
    struct lane *lane = argument;
    struct communicator *communicator = NULL;
    prctl(PR_SET_NAME, "reknit-lane");
    prctl(PR_SET_TIMERSLACK, TIMER_SLACK_NS);
    lock(lane);
    for (;;) {
        if (!lane->standing.group && (communicator || lane->busy)) {
            abort_group(lane, communicator);
            communicator = NULL;
        } else if (lane->closing) {
            break;
        } else if (lane->generation.schedule) {
            struct run run = {lane, &communicator, lane->generation.schedule, .halts = lane->halts};
            lane->generation.schedule = NULL;
            unlock(lane);
            serve(&run);
            schedule_free(run.schedule);
            lock(lane);
        } else {
            pthread_cond_wait(&lane->changed, &lane->lock);
        }
    }
    lane->ended = true;
    pthread_cond_signal(&lane->changed);
    unlock(lane);
    return NULL;
}
