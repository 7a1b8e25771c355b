/* The history as membership's directory holds it, and as it really was. */
#include <inttypes.h>
#include <stdlib.h>

#include "tests/sim/sim.h"

static struct commit {
    struct stamp stamp;
    bool has_finish;
} commits[MAX_SIM_COMMITS];
static size_t commit_count, first_listed; /* those before it went with a lost directory */
static struct stamp position;
static uint64_t ceiling, announced;
static uint64_t generations[4096];
static size_t generation_count;
static struct reporter {
    uint64_t host, worker;
} reporters[MAX_HOSTS * 4]; /* the workers in the swap that is under way */
static size_t reporter_count;

void history_lose(void) {
    documents_clear();
    reloads_clear();
    first_listed = commit_count;
    position = (struct stamp){0};
    ceiling = announced = 0;
}

void history_clear(void) {
    commit_count = generation_count = reporter_count = 0;
    history_lose();
}

struct stamp history_now(void) {
    return position;
}

uint64_t history_ceiling(void) {
    return ceiling;
}

void history_claim(uint64_t number) {
    ceiling = MAX(ceiling, number);
}

void history_note_swap(uint64_t generation) {
    static const struct process *announcer;
    if (generation == announced && announcer == world.membership)
        return;
    uint64_t number = generation_number(generation);
    if (number > ceiling || number <= generation_number(announced))
        violation("generation %" PRIu64 " was announced unrecorded, or twice", number);
    const struct image_label *checkpoint = disk_best();
    if (checkpoint && generation <= checkpoint->stamp.generation)
        violation("generation %" PRIu64 " is not above a checkpoint's", number);
    for (size_t i = 0; i < generation_count; i++)
        if (generations[i] == generation)
            violation("two membership processes announced the same generation");
    if (generation_count == COUNT_OF(generations))
        violation("swaps go on for ever");
    generations[generation_count++] = announced = generation;
    announcer = world.membership;
    reporter_count = 0;
    world.swaps++;
}

static void note_reporters(const struct process *host, Report *const *workers, size_t count) {
    for (size_t i = 0; i < count && reporter_count < COUNT_OF(reporters); i++)
        reporters[reporter_count++] = (struct reporter){host->id, workers[i]->id};
}

void history_note_report(const struct process *host, const Message *message) {
    const HostReport *report = message->host_report;
    if (message->generation != announced)
        return;
    note_reporters(host, report->workers, report->n_workers);
    note_reporters(host, report->guests, report->n_guests);
}

void history_add_commit(struct stamp stamp) {
    if (stamp.step != position.step + 1 || stamp.generation != announced ||
        stamp.generation < position.generation || commit_count == COUNT_OF(commits))
        violation("step %" PRIu64 " was committed after step %" PRIu64, stamp.step, position.step);
    oracle_note_commit(position, stamp);
    /* Without extras, fixed ranks number their steps from 1 in each attempt. */
    if (!world.script.has_fixed_ranks || world.script.features & REKNIT_EXTRAS)
        reloads_check_commit(stamp.step);
    agendas_compare();
    faults_note_commit(stamp.step);
    commits[commit_count++] = (struct commit){.stamp = stamp};
    position = stamp;
}

bool history_is_in_swap(const struct process *worker) {
    for (size_t i = 0; i < reporter_count; i++)
        if (reporters[i].worker == worker->id)
            return true;
    return false;
}

void history_note_departure(const char *name) {
    for (size_t i = 0; i < world.process_count; i++) {
        const struct process *process = world.processes[i];
        if (strtoul(name, NULL, 10) != get_name_index(process))
            continue;
        for (size_t j = reporter_count; j-- > 0;)
            if (reporters[j].worker == process->id || reporters[j].host == process->id)
                reporters[j] = reporters[--reporter_count];
    }
}

void history_add_resume(struct stamp stamp, uint64_t steps_lost) {
    if (stamp.step && !history_ever_committed(stamp))
        violation("the job resumed from step %" PRIu64 ", which was never committed", stamp.step);
    if (disk_best() && stamp_before(stamp, disk_best()->stamp))
        violation("the job resumed from step %" PRIu64 ", though a checkpoint was better",
                  stamp.step);
    if (steps_lost != position.step - MIN(position.step, stamp.step))
        violation("the resume line miscounts the steps lost");
    if (stamp_before(stamp, position)) {
        /* With all its fixed ranks present, no other worker can have a better state. */
        if (!world.script.has_fixed_ranks &&
            now_ms() < world.membership->started_us / MS + LEASE_MS)
            violation("a restarted membership gave up steps without waiting a lease");
        for (size_t i = 0; i < world.process_count; i++) {
            const struct process *process = world.processes[i];
            if (process->role == WORKER && history_is_in_swap(process) &&
                trainer_holds(process, position))
                violation("step %" PRIu64 " was lost though a member held it", position.step);
        }
    }
    position = stamp;
}

static struct commit *find_commit(size_t first, struct stamp stamp) {
    for (size_t i = first; i < commit_count; i++)
        if (stamp_equal(commits[i].stamp, stamp))
            return &commits[i];
    return NULL;
}

bool history_lists(struct stamp stamp) {
    return find_commit(first_listed, stamp);
}

bool history_ever_committed(struct stamp stamp) {
    return find_commit(0, stamp);
}

void history_note_finish(struct stamp stamp) {
    struct commit *commit = find_commit(0, stamp);
    if (commit)
        commit->has_finish = true;
}

bool history_has_finish(struct stamp stamp) {
    const struct commit *commit = find_commit(0, stamp);
    return commit && commit->has_finish;
}
