#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "common/command/options.h"
#include "common/command/run_directory.h"
#include "common/io/channel.h"
#include "common/io/clock.h"
#include "common/io/files.h"
#include "common/settings/settings.h"
#include "services/drill/backstage.h"

#define JOB_FILE "job.yaml"
#define OUTPUT_FILE "output.log"

enum {
    TICK_MS = 5,
    FAREWELL_MS = 5000, /* for a host that joined to follow the job's end */
};

/* ---- Processes */

static void add_words(struct texts *texts, const char *const *words) {
    for (; words && *words; words++)
        texts_add(texts, *words);
}

static void start(struct stage *stage, struct process *process, const char *const *arguments) {
    const struct process_recipe recipe = {
        .arguments = arguments,
        .variables = (const char *[]){ENV_DRILL, stage->production->directory, NULL},
        .output = stage->output.log,
    };
    if (!process_start(process, &recipe, &stage->error))
        stage->has_failed = true;
}

/* REKNIT_* variables win over the job file, so what the drill has decided is given again. */
static void start_run(struct stage *stage, struct process *process, uint64_t hosts,
                      uint64_t workers, const char *const *options) {
    char sizes[3][NAME_BYTES];
    snprintf(sizes[0], NAME_BYTES, "--set=hosts=%" PRIu64, hosts);
    snprintf(sizes[1], NAME_BYTES, "--set=workers.count=%" PRIu64, workers);
    snprintf(sizes[2], NAME_BYTES, "--set=workers.min=%" PRIu64, stage->scenario->job.workers.min);
    struct texts arguments = {0};
    add_words(&arguments,
              (const char *[]){stage->reknit, "run", stage->job_file, sizes[0], sizes[1], sizes[2],
                               "--set=network.listen=127.0.0.1", "--set=network.port=0",
                               "--set=network.advertise=", "--set=network.secret_file=",
                               "--set=http.listen=127.0.0.1", "--set=http.port=0",
                               "--set=log.format=text", "--set=history.max_size=1024GiB", NULL});
    add_words(&arguments, options);
    texts_add(&arguments, "--");
    add_words(&arguments, stage->production->command);
    start(stage, process, arguments.items);
    free(arguments.items);
}

void stage_start_run(struct stage *stage) {
    const struct settings *job = &stage->scenario->job;
    start_run(stage, &stage->run, job->hosts, job->workers.count,
              (const char *[]){"--dir", stage->production->directory, NULL});
}

void stage_start_joiner(struct stage *stage, struct process *process) {
    const char *run = stage->production->directory;
    json_t *record = run_record_load(run, &stage->error);
    const char *address = json_string_value(json_object_get(record, "membership"));
    char directory[PATH_MAX], secret[PATH_MAX];
    snprintf(directory, sizeof directory, "%s/joined-%zu", run, stage->performance->strike_count);
    snprintf(secret, sizeof secret, "network.secret_file=%s/secret", run);
    if (address)
        start_run(stage, process, 1, 1,
                  (const char *[]){"--join", address, "--dir", directory, "--set", secret, NULL});
    json_decref(record);
}

void stage_start_reload(struct stage *stage, struct process *process, const char *assignment) {
    start(stage, process,
          (const char *[]){stage->reknit, "reload", stage->production->directory, "--set",
                           assignment, NULL});
}

static void note_exit(struct stage *stage, pid_t pid, int wait_status) {
    if (pid != stage->run.pid) {
        strikes_note_exit(stage, pid, wait_status);
        return;
    }
    process_release(&stage->run);
    stage->run.pid = 0;
    stage->performance->wait_status = wait_status;
    output_last_line(&stage->output, stage->performance->last_line);
}

void stage_kill_everything(struct stage *stage) {
    processes_end_all();
    if (stage->run.pid)
        note_exit(stage, stage->run.pid, SIGKILL);
    for (size_t i = 0; i < stage->performance->strike_count; i++)
        if (stage->performance->strikes[i].helper.pid)
            note_exit(stage, stage->performance->strikes[i].helper.pid, SIGKILL);
}

/* False once no descendant is left: as a subreaper, this process inherits every orphan. */
static bool reap(struct stage *stage) {
    int wait_status;
    pid_t pid;
    while ((pid = waitpid(-1, &wait_status, WNOHANG)) > 0)
        note_exit(stage, pid, wait_status);
    return pid == 0;
}

/* ---- Callers */

static void on_call(void *context) {
    struct caller *caller = context;
    struct point_call *call = &caller->call;
    ssize_t count = recv(caller->socket, call, sizeof *call, 0);
    if (count < 0 && errno == EAGAIN)
        return;
    watch_end(caller->watch);
    caller->watch = NULL;
    call->name[NAME_BYTES - 1] = '\0';
    if (count == sizeof *call && call->point < POINT_COUNT)
        cues_hear(caller->stage, caller);
}

static void on_knock(void *context) {
    struct stage *stage = context;
    pid_t pid = 0;
    int socket = channel_accept(stage->desk, &pid);
    if (socket < 0)
        return;
    struct caller *caller = allocate(1, sizeof *caller);
    *caller = (struct caller){.stage = stage, .socket = socket, .pid = pid};
    caller->watch = loop_watch(stage->loop, socket, on_call, caller);
    LIST_INSERT_HEAD(&stage->callers, caller, entry);
}

static void answer_callers(struct stage *stage, uint64_t now_ms) {
    for (struct caller *caller = LIST_FIRST(&stage->callers), *next; caller; caller = next) {
        next = LIST_NEXT(caller, entry);
        if (now_ms < (caller->watch ? UINT64_MAX : caller->answer_ms))
            continue;
        send(caller->socket, &caller->answer, sizeof caller->answer, MSG_NOSIGNAL);
        watch_end(caller->watch);
        close(caller->socket);
        LIST_REMOVE(caller, entry);
        free(caller);
    }
}

/* ---- The performance */

static void show_progress(struct stage *stage) {
    const struct board *board = stage->board;
    struct display *display = stage->production->display;
    if (board->workers)
        display_progress(display, board->step,
                         PART(Progress, progress,
                              .steps = board->steps < MAX_STEPS ? board->steps : 0,
                              .workers = (uint32_t)board->workers));
}

static void take_turn(struct stage *stage) {
    uint64_t now_ms = clock_ms();
    cues_tick(stage, now_ms);
    answer_callers(stage, now_ms);
    uint64_t wake_ms = stage->relay ? relay_pump(stage->relay, now_ms) : UINT64_MAX;
    show_progress(stage);
    loop_turn(stage->loop, (int)MIN(wake_ms - now_ms, TICK_MS));
}

/* A host or a reload that came too late would wait for a job that is gone. Returns how long the
 * drill's own helpers may take to end. */
static uint64_t dismiss_helpers(const struct performance *performance) {
    uint64_t patience_ms = 0;
    for (size_t i = 0; i < performance->strike_count; i++) {
        const struct strike *strike = &performance->strikes[i];
        if (strike->helper.pid)
            patience_ms = FAREWELL_MS;
        if (strike->helper.pid && strike->is_void)
            process_kill(&strike->helper);
    }
    return patience_ms;
}

static void see_through(struct stage *stage) {
    struct performance *performance = stage->performance;
    cues_begin(stage);
    stage_start_run(stage);
    while (!stage->has_failed && reap(stage) && stage->run.pid && !performance->timed_out) {
        take_turn(stage);
        performance->timed_out = clock_ms() >= stage->production->deadline_ms;
    }
    if (!stage->run.pid) {
        uint64_t end_ms = clock_ms() + dismiss_helpers(performance);
        end_ms = MIN(end_ms, stage->production->deadline_ms);
        while ((performance->left_processes = reap(stage)) && clock_ms() < end_ms)
            take_turn(stage);
    }
    stage_kill_everything(stage);
    struct display *display = stage->production->display;
    display_clear(display);
    *display = (struct display){.style = display->style};
}

static bool write_job_file(struct stage *stage, struct error *error) {
    snprintf(stage->job_file, sizeof stage->job_file, "%s/" JOB_FILE, stage->production->directory);
    char *text = settings_dump_as_given(&stage->scenario->job);
    bool written = file_replace(stage->job_file, text, strlen(text), error);
    free(text);
    return written;
}

static bool open_output(struct stage *stage, struct error *error) {
    char *path = file_path(stage->production->directory, OUTPUT_FILE);
    stage->output =
        output_open(open(path, O_RDWR | O_CREAT | O_APPEND | O_CLOEXEC, PRIVATE_FILE_MODE));
    bool opened = stage->output.log >= 0 || fail_errno(error, "cannot open %s", path);
    free(path);
    return opened;
}

static bool set_up(struct stage *stage, struct error *error) {
    const char *directory = stage->production->directory;
    if (!program_beside("reknit", stage->reknit, error) || !directory_make(directory, error) ||
        !write_job_file(stage, error) || !open_output(stage, error))
        return false;
    stage->loop = loop_new(error);
    stage->board = stage->loop ? board_map(directory, true, error) : NULL;
    if (!stage->board)
        return false;
    stage->board->pace_ms = stage->scenario->pace_ms;
    snprintf(stage->board->channel, NAME_BYTES, "reknit-drill-%016" PRIx64, random_id());
    stage->desk = channel_listen(stage->board->channel, error);
    if (stage->desk < 0)
        return false;
    stage->desk_watch = loop_watch(stage->loop, stage->desk, on_knock, stage);
    for (size_t i = 0; i < stage->scenario->fault_count && !stage->relay; i++)
        if (action_is_on_links(stage->scenario->faults[i].action))
            stage->relay = relay_new(stage->loop);
    return true;
}

static void take_down(struct stage *stage) {
    answer_callers(stage, UINT64_MAX);
    relay_free(stage->relay);
    cast_release(&stage->cast);
    watch_end(stage->desk_watch);
    close_if_open(stage->desk);
    if (stage->board)
        munmap(stage->board, sizeof *stage->board);
    loop_free(stage->loop);
    output_close(&stage->output);
}

bool stage_perform(const struct production *production, struct performance *performance,
                   struct error *error) {
    *performance = (struct performance){0};
    struct stage stage = {.production = production,
                          .scenario = production->scenario,
                          .performance = performance,
                          .desk = -1,
                          .output.log = -1};
    stage.has_failed = !set_up(&stage, &stage.error);
    if (!stage.has_failed)
        see_through(&stage);
    take_down(&stage);
    *error = stage.error;
    return !stage.has_failed;
}
