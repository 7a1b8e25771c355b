#include "services/cli/echo.h"

#include <stdlib.h>
#include <string.h>

#include "common/command/traceback.h"
#include "services/cli/supervision.h"

#define WINDOW_BYTES (256 * KIB) /* read at once; a longer line is broken there */
#define MAX_BACKLOG_BYTES (8 * MIB)

enum {
    TRACEBACK_PATIENCE_MS = 500,
    /* Of a longer traceback, the middle is left out. */
    TRACEBACK_HEAD_BYTES = 8192,
    TRACEBACK_TAIL_BYTES = 24576,
    CATCH_UP_MS = 5,
};

static char window[WINDOW_BYTES];

/* Into the window. */
static size_t read_tail(const struct output *output, off_t *from) {
    *from = MAX(output_first(output), output_end(output) - (off_t)WINDOW_BYTES);
    return output_read(output, *from, window, WINDOW_BYTES);
}

static void show_lines(struct supervisor *s, const struct child *worker, const char *text,
                       size_t bytes) {
    if (s->launch_output.is_plain) {
        launch_output_show_errors(s, worker, text, bytes);
        return;
    }
    for (const char *end = text + bytes; text < end;) {
        const char *newline = memchr(text, '\n', end - text);
        display_worker_line(&s->display, worker->name, text, (newline ? newline : end) - text);
        text = newline ? newline + 1 : end;
    }
}

static void show_gap(struct supervisor *s, const struct child *worker, off_t bytes) {
    display_line(&s->display, "[%lld bytes of logs/%s.log are left out here]", (long long)bytes,
                 worker->name);
}

/* The length of the text up to and with the last such byte, or 0. */
static size_t through_last(const char *text, size_t bytes, char byte) {
    const char *last = memrchr(text, byte, bytes);
    return last ? last + 1 - text : 0;
}

/* ---- Tracebacks */

/* A process that repeats itself is catching the exception, and that is its own output. One that was
 * killed in the middle of a traceback was most likely dying of what has been shown. */
static bool is_news(struct echo *echo, const struct traceback *traceback, pid_t pid) {
    if (!traceback->complete)
        return echo->traceback_count == 0;
    for (size_t i = 0; i < MIN(echo->traceback_count, REMEMBERED_TRACEBACKS); i++)
        if (echo->tracebacks[i].signature == traceback->signature)
            return echo->tracebacks[i].pid == pid;
    echo->tracebacks[echo->traceback_count++ % REMEMBERED_TRACEBACKS] =
        (struct shown_traceback){traceback->signature, pid};
    return true;
}

static void show_traceback(struct supervisor *s, const struct child *worker, const char *text,
                           size_t bytes) {
    if (bytes > TRACEBACK_HEAD_BYTES + TRACEBACK_TAIL_BYTES) {
        size_t head_bytes = through_last(text, TRACEBACK_HEAD_BYTES, '\n');
        const char *tail = text + bytes - TRACEBACK_TAIL_BYTES;
        const char *newline = memchr(tail, '\n', TRACEBACK_TAIL_BYTES / 2);
        size_t tail_start = (newline ? newline + 1 : tail) - text;
        show_lines(s, worker, text, head_bytes);
        show_gap(s, worker, (off_t)(tail_start - head_bytes));
        text += tail_start;
        bytes -= tail_start;
    }
    show_lines(s, worker, text, bytes);
}

/* Of a worker that was not speaking. A traceback is not why it ended unless it has crashed, or was
 * on its way out when it was killed. */
static void show_last_traceback(struct supervisor *s, const struct child *worker) {
    const struct life *life = &worker->life;
    off_t from;
    size_t bytes = read_tail(&life->output, &from);
    struct traceback last;
    if (traceback_find_last(window, bytes, &last) && (crashed(life) || last.closed) &&
        is_news(&s->echo, &last, life->process.pid))
        show_traceback(s, worker, window + last.start, bytes - last.start);
}

/* Whether it has been shown before is known only at its end, so it is held back until then. */
static size_t relay_traceback(struct supervisor *s, struct child *worker, const char *text,
                              const struct traceback *traceback, bool ended) {
    struct output *output = &worker->life.output;
    if (!output->held_until_ms)
        output->held_until_ms = s->now_ms + TRACEBACK_PATIENCE_MS;
    if (!ended && !traceback->closed && !deadline_passed(s, output->held_until_ms))
        return 0;
    if (is_news(&s->echo, traceback, worker->life.process.pid))
        show_traceback(s, worker, text, traceback->end);
    return traceback->end;
}

/* ---- A worker that speaks */

/* Returns how many of the bytes it has dealt with. */
static size_t relay_text(struct supervisor *s, struct child *worker, const char *text, size_t bytes,
                         bool ended) {
    bool is_all = bytes < WINDOW_BYTES;
    size_t whole_bytes = ended && is_all ? bytes : through_last(text, bytes, '\n');
    struct traceback traceback;
    if (traceback_find(text, whole_bytes, &traceback)) {
        if (traceback.start == 0)
            return relay_traceback(s, worker, text, &traceback, ended || !is_all);
        whole_bytes = traceback.start;
    }
    if (!whole_bytes && launch_output_is_verbatim(s, worker))
        whole_bytes = bytes;
    if (!whole_bytes) {
        /* All but the last version of a progress bar. A last return may be half of a CRLF. */
        size_t rewritten_bytes = bytes ? through_last(text, bytes - 1, '\r') : 0;
        if (rewritten_bytes || is_all) {
            if (!s->launch_output.is_plain)
                display_unfinished_line(&s->display, text, bytes);
            return rewritten_bytes;
        }
        whole_bytes = bytes;
    }
    show_lines(s, worker, text, whole_bytes);
    return whole_bytes;
}

/* Moves to the start of the line that holds the offset, if that is near. */
static void skip_to(struct output *output, off_t offset) {
    output->shown = MAX(output->shown, output_first(output));
    if (offset <= output->shown)
        return;
    off_t from = MAX(output->shown, offset - LAST_LINE_BYTES);
    size_t bytes = output_read(output, from, window, offset - from);
    output->shown = from + (off_t)through_last(window, bytes, '\n');
    output->held_until_ms = 0;
}

static void limit_backlog(struct supervisor *s, struct child *worker) {
    struct output *output = &worker->life.output;
    off_t before = output->shown, end = output_end(output);
    skip_to(output, end - before > (off_t)MAX_BACKLOG_BYTES ? end - (off_t)WINDOW_BYTES : before);
    if (output->shown > before)
        show_gap(s, worker, output->shown - before);
}

/* While the worker runs, a turn shows about one window, and only to a reader who keeps up. */
static void relay(struct supervisor *s, struct child *worker, bool ended) {
    struct output *output = &worker->life.output;
    if (!ended && screen_is_behind(&s->display.screen))
        return;
    limit_backlog(s, worker);
    off_t limit = ended ? output_end(output) + 1 : output->shown + (off_t)WINDOW_BYTES / 2;
    while (output->shown < limit) {
        size_t bytes = output_read(output, output->shown, window, WINDOW_BYTES);
        size_t used = relay_text(s, worker, window, bytes, ended);
        if (!used)
            return;
        output->shown += (off_t)used;
        output->held_until_ms = 0;
    }
    deadline_passed(s, s->now_ms + CATCH_UP_MS);
}

/* ---- Who speaks */

static bool is_unconcluded_worker(const struct child *child) {
    return child->role == ROLE_WORKER && child->life.output.log >= 0 &&
           !child->life.output.concluded;
}

static struct child *longest_running_worker(const struct supervisor *s) {
    struct child *longest = NULL;
    for (size_t i = 0; i < s->child_count; i++) {
        struct child *child = s->children[i];
        if (is_unconcluded_worker(child) &&
            (!longest || child->life.started_ms < longest->life.started_ms))
            longest = child;
    }
    return longest;
}

/* A worker may be in the middle of dying when its turn comes. */
static void return_to_traceback(struct output *output) {
    struct traceback last;
    off_t from;
    size_t bytes = read_tail(output, &from);
    if (traceback_find_last(window, bytes, &last) &&
        (last.closed || from + (off_t)last.end >= output->shown))
        output->shown = MIN(output->shown, from + (off_t)last.start);
}

/* One that has said all at the end of the job has no successor, who would only say it again. Which
 * kind of exit it was is known once the death has been considered. */
static void choose_speaker(struct supervisor *s) {
    struct child *speaker = s->echo.speaker;
    if (speaker && speaker->life.output.concluded && speaker->state != CHILD_EXITED) {
        bool has_said_all = speaker->life.wait_status == 0 && host_is_ending(s, speaker->host);
        if (!has_said_all)
            s->echo.speaker = NULL;
    } else if (speaker && speaker->life.process.pid != s->echo.speaker_pid) {
        s->echo.speaker = NULL;
    }
    if (s->echo.speaker || !(s->echo.speaker = longest_running_worker(s)))
        return;
    s->echo.speaker_pid = s->echo.speaker->life.process.pid;
    return_to_traceback(&s->echo.speaker->life.output);
}

static void attend_to_worker(struct supervisor *s, struct child *worker, bool ended) {
    struct output *output = &worker->life.output;
    const struct child *speaker = s->echo.speaker;
    if (s->launch_output.is_plain) {
        launch_output_forward_tee(s, worker, ended);
        if (launch_output_shows_errors(s, worker))
            relay(s, worker, ended);
    } else if (worker == speaker || s->settings.log.echo == ECHO_ALL) {
        relay(s, worker, ended);
    } else if (ended) {
        show_last_traceback(s, worker);
    } else if (speaker && speaker->state == CHILD_RUNNING) {
        skip_to(output, output_end(output)); /* where it would take over */
    }
    output->concluded = ended;
}

static void attend_to_workers(struct supervisor *s, bool all_ended) {
    for (size_t i = 0; i < s->child_count; i++) {
        struct child *child = s->children[i];
        if (is_unconcluded_worker(child))
            attend_to_worker(s, child, all_ended || child->state != CHILD_RUNNING);
    }
}

void echo_advance(struct supervisor *s) {
    if (s->launch->command && s->settings.log.echo == ECHO_ONE && !s->launch_output.is_plain)
        choose_speaker(s);
    attend_to_workers(s, false);
    screen_flush(&s->display.screen);
    for (size_t i = 0; i < s->child_count; i++)
        if (!s->children[i]->life.has_external_log)
            output_rotate(&s->children[i]->life.output, s->directory.path, s->children[i]->name,
                          (off_t)s->settings.log.max_bytes);
}

void echo_finish(struct supervisor *s) {
    display_clear(&s->display);
    attend_to_workers(s, true);
    display_clear(&s->display);
}
