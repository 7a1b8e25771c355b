/* Runs seeds until one breaks an invariant, and says how to watch that one again. */
#include <argp.h>
#include <inttypes.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include "common/device/device.h"
#include "tests/sim/fixed_ranks.h"

/* Once faults have stopped and healed, the job must end within this. */
#define PATIENCE_US (15000 * MS)

enum { FIRST_WORKER = 3 }; /* after membership, buffers and a reducer */

struct world world;

struct options {
    uint64_t first, seeds, stride, hosts;
    bool verbose;
};

static struct options options = {.first = 1, .seeds = 1, .stride = 1};

void violation(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    printf("FAILED at %.3f ms: ", (double)world.now_us / MS);
    vprintf(format, arguments);
    va_end(arguments);
    printf("\nreplay: --seed %" PRIu64 " --hosts %" PRIu64 " --verbose\n", world.seed,
           options.hosts);
    fflush(stdout);
    _Exit(EXIT_JOB_FAILED);
}

/* Not safe in a signal handler, but the process is ending anyway, and the seed must be known. */
static void on_crash(int signal) {
    violation("signal %d", signal);
}

void trace(const char *format, ...) {
    if (!world.verbose)
        return;
    va_list arguments;
    va_start(arguments, format);
    printf("%10.3f  ", (double)world.now_us / MS);
    vprintf(format, arguments);
    va_end(arguments);
    putchar('\n');
}

static void choose_script(struct settings *settings) {
    struct script *script = &world.script;
    *script =
        (struct script){.meets = true, .is_per_worker = one_in(2), .features = (unsigned)draw(8)};
    if (script->is_per_worker) {
        settings->batch.mode = BATCH_PER_WORKER;
        script->features |= one_in(2) ? REKNIT_EXTRAS : 0;
    }
    script->saves_faults = world.seed % 6 == 0;
    if (script->saves_faults && one_in(2))
        script->features |= REKNIT_EPILOGUE;
    if (one_in(script->saves_faults ? 2 : 3)) {
        script->finish_step = 1 + draw(settings->steps);
        script->finishes_in_share =
            script->is_per_worker && script->finish_step < settings->steps && one_in(2);
    }
    if (one_in(4)) {
        script->quirk = 1 + draw(FINISHES_ALONE);
        script->quirky = FIRST_WORKER + (uint32_t)draw(settings->workers.count);
    }
    trace("features %u, finish after step %" PRIu64 "%s, quirk %d of process %" PRIu32,
          script->features, script->finish_step, script->finishes_in_share ? " in a share" : "",
          script->quirk, script->quirky);
}

static void choose_job(const struct settings *defaults) {
    struct settings *settings = &world.settings;
    *settings = *defaults;
    settings->seed = world.seed;
    settings->steps = 2 + draw(options.hosts ? 2 : MAX_SIM_STEPS - 3);
    settings->hosts = options.hosts ? options.hosts : 1 + draw(3);
    settings->workers.count = 1 + draw(one_in(4) ? 3 : 2);
    settings->workers.min = settings->hosts * settings->workers.count > 1 && one_in(4) ? 2 : 1;
    settings->batch.shares = 1 + draw(options.hosts ? MAX_SHARES : one_in(8) ? 13 : 5);
    settings->batch.size = settings->batch.shares;
    settings->reducer.bucket_bytes = one_in(2) ? MIB : draw(400);
    /* The largest hold the whole model, which two hosts then exchange in one trip. */
    settings->reducer.chunk_bytes = (world.seed % 5 ? 128 : 2048) << draw(2);
    settings->reducer.budget_bytes = settings->reducer.chunk_bytes * (1 + draw(4));
    settings->reducer.compression = one_in(6);
    settings->checkpoint.every = draw(4);
    settings->checkpoint.interval_ms = world.seed % 7 ? 0 : 1 + world.seed % 50;
    settings->checkpoint.keep = 1 + draw(2);
    if (world.seed % 9 == 8)
        fixed_ranks_choose_job(settings);
    else if (world.seed % 2 == 0)
        choose_script(settings);
    world.settings_text = settings_dump(settings);
    world.fault_mode = world.seed % 22 == 4                     ? SERVICE_FAULTS
                       : world.seed % 11 == 5                   ? LATE_SURVIVORS
                       : world.seed % 22 == 1 && !options.hosts ? STORAGE_FAULTS
                                                                : ANY_FAULTS;
    world.turns_non_finite = world.seed % 22 == 3 && !world.script.has_fixed_ranks;
    if (world.seed % 63 == 8) /* which has fixed ranks */
        world.fault_mode = SERVICE_FAULTS;
    world.is_disk_full = world.seed % 252 == 8;
    world.has_values = !one_in(3);
    world.unseeded = one_in(6) && !world.script.has_fixed_ranks;
    world.has_echoes = one_in(4);
    world.membership_is_busy = one_in(4);
    world.faults_left = 1 + (uint32_t)draw(options.hosts ? 3 : 8);
    uint64_t workers = settings->hosts * settings->workers.count;
    uint64_t step_messages =
        (world.script.meets || world.script.has_fixed_ranks ? 16 : 4) * workers +
        8 * settings->hosts;
    uint64_t steps_apart = world.script.saves_faults ? 1 : settings->steps;
    world.fault_spacing = 1 + steps_apart * step_messages * (1 + draw(4)) / 4;
    world.messages_until_fault = world.script.saves_faults ? UINT64_MAX : draw(world.fault_spacing);
    trace("%s", world.settings_text);
}

static void start_job(void) {
    start_process(MEMBERSHIP, 0);
    start_process(BUFFERS, 0);
    for (world.machine_count = 1; world.machine_count <= world.settings.hosts;
         world.machine_count++) {
        world.machines[world.machine_count].keeps_checkpoints =
            world.machine_count == 1 || one_in(2);
        start_host(world.machine_count, world.settings.workers.count);
    }
}

static void run_seed(uint64_t seed, const struct settings *defaults, struct queue *queue) {
    world = (struct world){.seed = seed,
                           .random = seed,
                           .now_us = 1000 * MS,
                           .verbose = options.verbose,
                           .queue = queue};
    world.quiet_since_us = world.now_us;
    choose_job(defaults);
    oracle_prepare();
    start_job();
    while (!world.finished) {
        maybe_inject_fault();
        if (!run_next_event() || world.now_us > world.quiet_since_us + PATIENCE_US)
            violation("the job makes no progress, though the faults have stopped");
    }
    /* Long enough for workers to hear of it, and have their final state checked. */
    for (uint64_t end_us = world.now_us + MS; world.now_us < end_us && run_next_event();)
        ;
    clear_processes();
    clear_events();
    disk_remove_all(false);
    history_clear();
    free(world.settings_text);
}

static error_t parse_option(int key, char *argument, struct argp_state *state) {
    (void)state;
    uint64_t *number = key == 's'   ? &options.first
                       : key == 'n' ? &options.seeds
                       : key == 't' ? &options.stride
                       : key == 'h' ? &options.hosts
                                    : NULL;
    if (number)
        *number = strtoull(argument, NULL, 10);
    options.verbose |= key == 'v';
    return number || key == 'v' ? 0 : ARGP_ERR_UNKNOWN;
}

int main(int argc, char **argv) {
    static const struct argp_option known[] = {
        {"seed", 's', "N", 0, "The first seed", 0},
        {"seeds", 'n', "N", 0, "How many to run", 0},
        {"stride", 't', "N", 0,
         "From one seed to the next. Trainers meet in the even ones, and in multiples of 6 the "
         "faults wait for the end. Seeds 8, 17, 26 and so on have fixed ranks",
         0},
        {"hosts", 'h', "N", 0, "Hosts in every job; 0 lets the seed choose a few", 0},
        {"verbose", 'v', 0, 0, "Print every message and fault", 0},
        {0}};
    argp_parse(&(struct argp){.options = known, .parser = parse_option}, argc, argv, 0, NULL, NULL);
    const struct sigaction crash = {.sa_handler = on_crash};
    sigaction(SIGSEGV, &crash, NULL);
    sigaction(SIGABRT, &crash, NULL);

    static struct settings defaults;
    struct error error;
    char text[512];
    snprintf(
        text, sizeof text,
        "{membership: {lease: %dms, stall: %dms}, workers: {start_timeout: 3s, crash_limit: 100},"
        " buffers: [{match: mean, policy: mean}, {match: seen, policy: delta},"
        " {match: count, policy: first, when: before_forward}]}",
        LEASE_MS, STALL_MS);
    if (!settings_parse(&defaults, text, &error))
        violation("%s", error.text);
    struct device *host = device_open_host(1);
    struct queue *queue = host->ops->queue_new(host, &error);

    uint64_t messages = 0;
    uint64_t faults = 0;
    uint64_t swaps = 0;
    for (uint64_t i = 0; i < options.seeds; i++) {
        run_seed(options.first + i * options.stride, &defaults, queue);
        messages += world.messages;
        faults += world.faults;
        swaps += world.swaps;
    }
    printf("simulated %" PRIu64 " faults, %" PRIu64 " swaps and %" PRIu64 " messages\n", faults,
           swaps, messages);
    printf("seeds: %" PRIu64 " passed, 0 failed\n", options.seeds);
    queue->ops->free(queue);
    host->ops->close(host);
    return EXIT_OK;
}
