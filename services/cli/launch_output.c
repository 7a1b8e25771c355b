#include "services/cli/launch_output.h"

#include <fcntl.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/io/files.h"
#include "services/cli/supervision.h"
#include "services/cli/template.h"

#define DEFAULT_PREFIX_TEMPLATE "[${role_name}${local_rank}]:"
#define TEE_BUFFER_BYTES (64 * KIB)

void launch_output_open(struct supervisor *s) {
    const struct launch_options *options = s->launch->options;
    int descriptor = options && options->streams.is_plain
                         ? fcntl(STDOUT_FILENO, F_DUPFD_CLOEXEC, STDERR_FILENO + 1)
                         : -1;
    if (descriptor < 0)
        return;
    dup2(STDERR_FILENO, STDOUT_FILENO);
    s->launch_output.is_plain = true;
    s->launch_output.screen = (struct screen){.hurried = true, .terminal = descriptor};
}

void launch_output_close(struct supervisor *s) {
    if (!s->launch_output.is_plain)
        return;
    s->launch_output.screen.hurried = false;
    screen_flush(&s->launch_output.screen);
    close(s->launch_output.screen.terminal);
}

/* ---- Files */

static const struct stream_options *get_stream_options(const struct supervisor *s) {
    return &s->launch->options->streams;
}

static size_t get_stream_index(const struct supervisor *s, const struct child *worker) {
    return MIN(ranks_get_local_rank(s, worker), MAX_WORKERS_PER_HOST - 1);
}

static bool create_directory(struct supervisor *s, struct error *error) {
    const char *parent = get_stream_options(s)->log_directory;
    char path[PATH_MAX], run_id[NAME_BYTES];
    SET_TEXT(run_id, s->launch->options->run_id);
    for (char *slash; (slash = strchr(run_id, '/'));)
        *slash = '-';
    snprintf(path, sizeof path, "%s/%s_XXXXXX", parent ? parent : s->directory.path, run_id);
    if (parent && !directory_make(parent, error))
        return false;
    if (!mkdtemp(path))
        return fail_errno(error, "cannot create %s", path);
    SET_TEXT(s->launch_output.directory, path);
    return true;
}

/* In torchrun's layout. Returns -1 on failure. */
static int open_stream_file(struct supervisor *s, const struct child *worker, const char *name,
                            struct error *error) {
    const char *parent = get_stream_options(s)->log_directory;
    if (parent && strcmp(parent, "/dev/null") == 0)
        return open("/dev/null", O_RDWR | O_CLOEXEC);
    if (!*s->launch_output.directory && !create_directory(s, error))
        return -1;
    char directory[PATH_MAX];
    snprintf(directory, sizeof directory, "%s/attempt_%" PRIu64 "/%zu", s->launch_output.directory,
             s->ranks.attempt, ranks_get_local_rank(s, worker));
    if (!directory_make(directory, error))
        return -1;
    char *path = file_path(directory, name);
    int file = open(path, O_RDWR | O_APPEND | O_CREAT | O_CLOEXEC, PRIVATE_FILE_MODE);
    if (file < 0)
        error_set_errno(error, "cannot open %s", path);
    free(path);
    return file;
}

bool launch_output_open_streams(struct supervisor *s, struct child *worker, struct error *error) {
    const struct stream_options *options = get_stream_options(s);
    struct life *life = &worker->life;
    size_t index = get_stream_index(s, worker);
    unsigned to_files = options->redirected[index] | options->teed[index];
    if (to_files & STREAM_ERROR) {
        output_close(&life->output);
        life->output = output_open(open_stream_file(s, worker, "stderr.log", error));
        life->has_external_log = true;
    }
    error_set(error, "cannot open its standard output");
    life->standard_output = output_open(
        to_files & STREAM_OUTPUT    ? open_stream_file(s, worker, "stdout.log", error)
        : options->is_hidden[index] ? open("/dev/null", O_WRONLY | O_CLOEXEC)
                                    : fcntl(s->launch_output.screen.terminal, F_DUPFD_CLOEXEC, 0));
    return life->output.log >= 0 && life->standard_output.log >= 0;
}

/* ---- The console */

static bool is_teed(const struct supervisor *s, const struct child *worker,
                    enum standard_stream stream) {
    size_t index = get_stream_index(s, worker);
    return !get_stream_options(s)->is_hidden[index] && get_stream_options(s)->teed[index] & stream;
}

bool launch_output_is_verbatim(const struct supervisor *s, const struct child *worker) {
    return s->launch_output.is_plain && !worker->life.has_external_log &&
           !get_stream_options(s)->is_hidden[get_stream_index(s, worker)];
}

bool launch_output_shows_errors(const struct supervisor *s, const struct child *worker) {
    return launch_output_is_verbatim(s, worker) || is_teed(s, worker, STREAM_ERROR);
}

/* The caller frees it. */
static char *format_line_prefix(const struct supervisor *s, const struct child *worker) {
    const char *template = getenv("TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE");
    char rank[NAME_BYTES], local_rank[NAME_BYTES];
    snprintf(rank, sizeof rank, "%" PRIu64, ranks_get_rank(s, worker));
    snprintf(local_rank, sizeof local_rank, "%zu", ranks_get_local_rank(s, worker));
    return template_expand(template && *template ? template : DEFAULT_PREFIX_TEMPLATE,
                           (const char *[]){"role_name", s->launch->options->role, "rank", rank,
                                            "local_rank", local_rank, NULL});
}

static void show_prefixed_lines(const struct supervisor *s, struct screen *screen,
                                const struct child *worker, const char *text, size_t bytes) {
    char *prefix = format_line_prefix(s, worker);
    for (const char *end = text + bytes; text < end;) {
        const char *newline = memchr(text, '\n', end - text);
        screen_add_bytes(screen, prefix, strlen(prefix));
        screen_add_bytes(screen, text, (newline ? newline : end) - text);
        screen_add_bytes(screen, "\n", 1);
        text = newline ? newline + 1 : end;
    }
    free(prefix);
}

void launch_output_show_errors(struct supervisor *s, const struct child *worker, const char *text,
                               size_t bytes) {
    if (launch_output_is_verbatim(s, worker))
        screen_add_bytes(&s->display.screen, text, bytes);
    else
        show_prefixed_lines(s, &s->display.screen, worker, text, bytes);
}

void launch_output_forward_tee(struct supervisor *s, struct child *worker, bool has_ended) {
    static char buffer[TEE_BUFFER_BYTES];
    struct output *output = &worker->life.standard_output;
    struct screen *screen = &s->launch_output.screen;
    if (output->log < 0 || !is_teed(s, worker, STREAM_OUTPUT))
        return;
    off_t end = output_end(output);
    while (output->shown < end && (has_ended || !screen_is_behind(screen))) {
        size_t bytes = output_read(output, output->shown, buffer, sizeof buffer);
        const char *newline = memrchr(buffer, '\n', bytes);
        if (!bytes || (!newline && !has_ended && bytes < sizeof buffer))
            break;
        bytes = newline ? (size_t)(newline + 1 - buffer) : bytes;
        show_prefixed_lines(s, screen, worker, buffer, bytes);
        output->shown += (off_t)bytes;
        screen_flush(screen);
    }
    screen_flush(screen);
}
