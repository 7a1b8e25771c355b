/* `reknit plan` stands in for a reducer just long enough to hear one worker declare its model. */
#include <inttypes.h>
#include <poll.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/pidfd.h>
#include <sys/wait.h>
#include <unistd.h>

#include "common/base/text.h"
#include "common/command/options.h"
#include "common/command/process.h"
#include "common/io/channel.h"
#include "common/io/clock.h"
#include "common/io/job_file.h"
#include "common/model/layout.h"
#include "services/cli/commands.h"
#include "services/cli/worker_process.h"

enum { LAST_WORDS_MS = 2000 };

struct plan_arguments {
    const char *job_file;
    struct texts overrides, command;
};

static error_t parse_option(int key, char *argument, struct argp_state *state) {
    struct plan_arguments *arguments = state->input;
    if (key != OPTION_SET)
        return parse_operand_and_command(key, argument, state, &arguments->job_file,
                                         &arguments->command);
    texts_add(&arguments->overrides, argument);
    return 0;
}

static const struct argp parser = {
    .options = (const struct argp_option[]){SET_OPTION, {0}},
    .parser = parse_option,
    .args_doc = "[JOB.yaml] [-- COMMAND...]",
    .doc = "Starts one worker, and prints the buckets that its model begins with, what is ignored, "
           "and each buffer's policy. Nothing is trained.",
};

/* False if the worker ends, or the time runs out, before the descriptor has something to read. */
static bool await_input(int descriptor, int worker, int timeout_ms) {
    struct pollfd sources[] = {{descriptor, POLLIN, 0}, {worker, POLLIN, 0}};
    return TEMP_FAILURE_RETRY(poll(sources, COUNT_OF(sources), timeout_ms)) > 0 &&
           sources[0].revents;
}

/* A trainer may meet before it declares its model, and here it does so alone. */
static void humour_guest(struct channel *channel, const Message *message) {
    const uint64_t generation = generation_make(1, 0);
    if (message->body_case == MESSAGE__BODY_ATTACH)
        channel_send(channel, WIRE(SWAP, swap, PART(Swap, swap, .model_digest = 0), generation, 0),
                     NULL, 0);
    if (message->body_case == MESSAGE__BODY_MOTION) {
        Motion *motion = message->motion;
        Minutes *minutes = PART(Minutes, minutes, .occasion = motion->occasion, .held_in = 1,
                                .motions = &motion, .n_motions = 1);
        channel_send(channel, WIRE(MINUTES, minutes, minutes, generation, 0), NULL, 0);
    }
    while (channel_flush(channel))
        sched_yield();
}

static Model *hear_model(int listener, int worker, uint64_t timeout_ms) {
    int descriptor = await_input(listener, worker, timeout_ms ? (int)timeout_ms : -1)
                         ? channel_accept(listener, &(pid_t){0})
                         : -1;
    if (descriptor < 0)
        return NULL;
    struct channel *channel = channel_new(descriptor);
    Model *model = NULL;
    struct delivery delivery;
    for (enum channel_state state = CHANNEL_EMPTY; !model && state != CHANNEL_CLOSED;) {
        if (state == CHANNEL_EMPTY && !await_input(descriptor, worker, -1))
            break;
        state = channel_receive(channel, &delivery);
        if (state != CHANNEL_DELIVERED)
            continue;
        delivery_close(&delivery);
        if (delivery.message->body_case == MESSAGE__BODY_ATTACH && delivery.message->attach->model)
            model = wire_copy(delivery.message->attach->model);
        else
            humour_guest(channel, delivery.message);
    }
    channel_free(channel);
    return model;
}

/* A worker that has hung up may have yet to say why. */
static bool blames_its_input(int worker) {
    siginfo_t end = {0};
    return await_input(worker, worker, LAST_WORDS_MS) &&
           waitid(P_PIDFD, (id_t)worker, &end, WEXITED | WNOWAIT) == 0 &&
           end.si_code == CLD_EXITED && end.si_status == EXIT_BAD_INPUT;
}

static Model *ask_worker(const struct settings *settings, const char *const *command,
                         bool *is_bad_input, struct error *error) {
    char channel_name[NAME_BYTES];
    snprintf(channel_name, sizeof channel_name, "reknit-plan-%016" PRIx64, random_id());
    int listener = channel_listen(channel_name, error);
    if (listener < 0)
        return NULL;
    const struct worker_recipe recipe = {.command = command,
                                         .settings = settings,
                                         .named = settings->named,
                                         .channel = channel_name,
                                         .name = "worker",
                                         .workers = 1,
                                         .host_worker_count = 1,
                                         .output = STDERR_FILENO};
    Model *model = NULL;
    struct process process;
    processes_prepare();
    if (worker_process_start(&process, &recipe, error)) {
        int worker = pidfd_open(process.pid, 0);
        model = hear_model(listener, worker, settings->workers.start_timeout_ms);
        *is_bad_input = !model && blames_its_input(worker);
        error_set(error, "%s did not get through reknit_start", command[0]);
        close(worker);
        processes_end_all();
    }
    close(listener);
    return model;
}

/* Names and rules are the user's text, and must not steer a terminal. */
static void print_text(const char *before, const char *text) {
    char *shown = copy_text(text);
    printf("%s%.*s", before, (int)text_make_printable(shown, strlen(shown)), shown);
    free(shown);
}

static void print_names(const Tensor *tensor) {
    for (size_t i = 0; i <= tensor->n_aliases; i++)
        print_text(i ? "=" : " ", i ? tensor->aliases[i - 1] : tensor->name);
}

static void print_buckets(const Model *model, const struct settings *settings) {
    const struct bucketing bucketing = bucketing_of(settings, NULL);
    struct layout *layout = layout_arrange(model, &bucketing);
    printf("%6s %12s  %-4s  %s\n", "bucket", "bytes", "type", "parameters");
    for (uint32_t i = 0; i < layout->bucket_count; i++) {
        const struct entry *entries = layout->entries + layout->buckets[i].first_entry;
        size_t bytes = 0;
        for (uint32_t j = 0; j < layout->buckets[i].entry_count; j++)
            bytes += tensor_bytes(model->tensors[entries[j].tensor]);
        printf("%6" PRIu32 " %12zu  %-4s ", i, bytes, dtype_name(layout->buckets[i].dtype));
        for (uint32_t j = 0; j < layout->buckets[i].entry_count; j++)
            print_names(model->tensors[entries[j].tensor]);
        putchar('\n');
    }
    layout_free(layout);
}

static void print_others(const Model *model, const struct settings *settings, Kind kind,
                         const char *heading) {
    bool any = false;
    for (size_t i = 0; i < model->n_tensors; i++) {
        const Tensor *tensor = model->tensors[i];
        if (tensor->kind != kind)
            continue;
        if (!any)
            printf("\n%s\n", heading);
        any = true;
        print_names(tensor);
        char rule[ERROR_TEXT_BYTES];
        settings_describe_rule(settings, tensor_rule(settings, tensor), rule, sizeof rule);
        if (kind == KIND__BUFFER)
            print_text(": ", rule);
        putchar('\n');
    }
}

int command_plan(int argc, char **argv) {
    struct plan_arguments arguments = {0};
    argp_parse(&parser, argc, argv, ARGP_IN_ORDER, NULL, &arguments);

    warn_of_deprecated_variables();
    struct settings settings;
    struct error error;
    char trainer[PATH_MAX];
    bool is_ready = job_file_load(&settings, arguments.job_file, arguments.overrides.items,
                                  arguments.overrides.count, &error) &&
                    (arguments.command.count || program_beside("reknit-trainer", trainer, &error));
    if (is_ready && !arguments.command.count)
        texts_add(&arguments.command, trainer);
    is_ready = is_ready && program_check(arguments.command.items[0], &error);
    bool is_bad_input = !is_ready;
    Model *model =
        is_ready ? ask_worker(&settings, arguments.command.items, &is_bad_input, &error) : NULL;
    free(arguments.overrides.items);
    free(arguments.command.items);
    if (!model || !model_check(model, &error)) {
        wire_free(model);
        return complain(is_bad_input ? EXIT_BAD_INPUT : EXIT_JOB_FAILED, &error);
    }
    print_buckets(model, &settings);
    print_others(model, &settings, KIND__BUFFER, "buffers");
    print_others(model, &settings, KIND__IGNORED, "ignored");
    wire_free(model);
    return finish_output();
}
