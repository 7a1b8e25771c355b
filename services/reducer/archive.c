#include "services/reducer/archive.h"

#include <fcntl.h>
#include <inttypes.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/queue.h>
#include <unistd.h>

#include "common/base/thread.h"
#include "common/io/checkpoint_files.h"
#include "common/io/clock.h"
#include "common/io/files.h"
#include "common/io/log.h"
#include "common/io/shared_memory.h"

enum {
    /* A blocked system call cannot be cancelled, and each such save holds an image in memory. */
    MAX_TIMED_OUT_SAVES = 2,
    SLOW_LOAD_MS = 10000,
};

struct request {
    const struct archive *archive;
    bool is_load;
    enum { QUEUED, RUNNING, TIMED_OUT } state;
    struct stamp stamp;
    pthread_t thread;
    bool has_thread, is_logged_as_slow;
    _Atomic uint64_t last_progress_ms;

    /* The thread owns these two until it sets `is_done`. */
    struct block *image;
    struct error failure;
    atomic_bool is_done;
    TAILQ_ENTRY(request) link;
};

struct archive {
    char *directory;
    struct archive_events events;
    int wakeup;
    struct watch *watch;
    TAILQ_HEAD(, request) requests; /* only the loop's thread uses the list */
};

/* ---- On a request's thread */

static void write_image(const char *directory, struct request *save) {
    checkpoint_write_temporary(directory, save->stamp, save->image, &save->last_progress_ms,
                               &save->failure);
    /* Freeing a large image's pages is slow too. */
    block_drop(save->image);
    save->image = NULL;
}

static void read_image(const char *directory, struct request *load) {
    char *path = checkpoint_path(directory, load->stamp.step);
    int descriptor = open(path, O_RDONLY | O_CLOEXEC);
    if (descriptor < 0)
        error_set_errno(&load->failure, "cannot open %s", path);
    else if (!(load->image = shared_memory_view(descriptor, &load->failure)))
        error_prefix(&load->failure, "cannot read %s", path);
    else /* otherwise the loop would take the page faults when it sends the image to a peer */
        madvise(load->image->data, load->image->bytes, MADV_POPULATE_READ);
    free(path);
}

static void finish_request(struct request *request) {
    request->is_done = true;
    eventfd_write(request->archive->wakeup, 1);
}

static void *run_request(void *argument) {
    struct request *request = argument;
    (request->is_load ? read_image : write_image)(request->archive->directory, request);
    finish_request(request);
    return NULL;
}

/* ---- On the loop's thread */

static void start_request(struct request *request) {
    request->state = RUNNING;
    request->last_progress_ms = clock_ms();
    struct error error;
    request->has_thread = thread_start(&request->thread, run_request, request, &error);
    if (!request->has_thread)
        run_request(request);
}

static void start_next_save(struct archive *archive) {
    size_t timed_out_count = 0;
    struct request *save;
    TAILQ_FOREACH(save, &archive->requests, link) {
        if (!save->is_load && save->state != TIMED_OUT)
            break;
        timed_out_count += !save->is_load;
    }
    if (!save || save->state != QUEUED)
        return;
    if (timed_out_count < MAX_TIMED_OUT_SAVES) {
        start_request(save);
        return;
    }
    save->state = RUNNING;
    error_set(&save->failure, "%zu earlier writes to %s have timed out and are still blocked",
              timed_out_count, archive->directory);
    finish_request(save);
}

static void remove_request(struct archive *archive, struct request *request) {
    TAILQ_REMOVE(&archive->requests, request, link);
    if (request->has_thread)
        pthread_join(request->thread, NULL);
    block_drop(request->image);
    free(request);
}

static void report_result(const struct archive *archive, const struct request *request) {
    const struct archive_events *events = &archive->events;
    if (request->is_load)
        events->loaded(events->context, request->stamp, request->image, request->failure.text);
    else if (request->state != TIMED_OUT)
        events->saved(events->context, request->stamp, request->failure.text);
}

static void check_progress(const struct archive *archive, struct request *request,
                           uint64_t timeout_ms) {
    uint64_t last_progress_ms = request->last_progress_ms;
    uint64_t idle_ms = clock_ms() - last_progress_ms;
    if (request->is_load && !request->is_logged_as_slow && idle_ms >= SLOW_LOAD_MS) {
        request->is_logged_as_slow = true;
        log_line("still reading the checkpoint of step %" PRIu64 " from %s", request->stamp.step,
                 archive->directory);
    } else if (!request->is_load && idle_ms >= timeout_ms) {
        request->state = TIMED_OUT;
        struct error failure;
        error_set(&failure, "the write to %s timed out: no progress for %g s (membership.stall)",
                  archive->directory, (double)timeout_ms / 1e3);
        archive->events.saved(archive->events.context, request->stamp, failure.text);
    }
}

uint64_t archive_get_blocked_ms(const struct archive *archive) {
    const struct request *request;
    TAILQ_FOREACH(request, &archive->requests, link) {
        uint64_t last_progress_ms = request->last_progress_ms;
        if (!request->is_load && request->state == RUNNING && !request->is_done)
            return clock_ms() - last_progress_ms;
    }
    return 0;
}

void archive_tick(struct archive *archive, uint64_t timeout_ms) {
    for (struct request *request = TAILQ_FIRST(&archive->requests), *next; request;
         request = next) {
        next = TAILQ_NEXT(request, link);
        if (request->is_done) {
            report_result(archive, request);
            remove_request(archive, request);
        } else if (request->state == RUNNING) {
            check_progress(archive, request, timeout_ms);
        }
    }
    start_next_save(archive);
}

static void clear_wakeup(void *context) {
    const struct archive *archive = context;
    eventfd_read(archive->wakeup, &(eventfd_t){0});
}

struct archive *archive_new(struct loop *loop, const char *run_directory,
                            const struct archive_events *events, struct error *error) {
    int wakeup = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    if (wakeup < 0) {
        error_set_errno(error, "cannot make an event descriptor");
        return NULL;
    }
    struct archive *archive = allocate(1, sizeof *archive);
    *archive = (struct archive){.directory = file_path(run_directory, CHECKPOINT_FOLDER),
                                .events = *events,
                                .wakeup = wakeup,
                                .watch = loop_watch(loop, wakeup, clear_wakeup, archive)};
    TAILQ_INIT(&archive->requests);
    return archive;
}

void archive_free(struct archive *archive) {
    if (!archive)
        return;
    for (struct request *request = TAILQ_FIRST(&archive->requests), *next; request;
         request = next) {
        next = TAILQ_NEXT(request, link);
        remove_request(archive, request);
    }
    watch_end(archive->watch);
    close(archive->wakeup);
    free(archive->directory);
    free(archive);
}

static struct request *add_request(struct archive *archive, struct stamp stamp, bool is_load) {
    struct request *request = allocate(1, sizeof *request);
    *request = (struct request){.archive = archive, .is_load = is_load, .stamp = stamp};
    TAILQ_INSERT_TAIL(&archive->requests, request, link);
    return request;
}

void archive_save(struct archive *archive, struct block *image, struct stamp stamp) {
    add_request(archive, stamp, false)->image = block_hold(image);
    start_next_save(archive);
}

void archive_load(struct archive *archive, struct stamp stamp) {
    const struct request *request;
    TAILQ_FOREACH(request, &archive->requests, link) {
        if (request->is_load && stamp_equal(request->stamp, stamp))
            return;
    }
    start_request(add_request(archive, stamp, true));
}
