/* reknit-reducer: assembles the shell around the core, and runs its loop. */
#include <signal.h>

#include "common/io/clock.h"
#include "common/io/fault_point.h"
#include "common/io/shared_memory.h"
#include "services/reducer/archive.h"
#include "services/reducer/shell.h"

static void tell_supervisor(void *context, const Message *message) {
    struct shell *shell = context;
    if (message->body_case == MESSAGE__BODY_PROGRESS && shell->archive) {
        message->progress->has_storage_blocked_ms = true;
        message->progress->storage_blocked_ms = archive_get_blocked_ms(shell->archive);
    }
    service_tell_supervisor(&shell->service, message);
}

static struct block *new_image(void *context, size_t bytes, struct error *error) {
    (void)context;
    return shared_memory_new("reknit-image", bytes, error);
}

static void load_checkpoint(void *context, struct stamp stamp) {
    struct shell *shell = context;
    archive_load(shell->archive, stamp);
}

static void on_loaded(void *context, struct stamp stamp, struct block *image, const char *failure) {
    struct shell *shell = context;
    reducer_loaded(shell->core, stamp, image, failure);
}

static void save_checkpoint(void *context, struct block *image, struct stamp stamp) {
    struct shell *shell = context;
    archive_save(shell->archive, image, stamp);
}

static void on_saved(void *context, struct stamp stamp, const char *failure) {
    struct shell *shell = context;
    fault_point(POINT_CHECKPOINT, stamp.step, 0);
    reducer_saved(shell->core, stamp, failure);
}

static void on_terminate(void *context, int signal) {
    struct shell *shell = context;
    (void)signal;
    reducer_drain(shell->core);
}

static void on_supervisor_message(void *context, const Message *message) {
    struct shell *shell = context;
    if (message->body_case == MESSAGE__BODY_SURVIVORS)
        reducer_expect_survivors(shell->core, message->survivors, clock_ms());
    else if (message->body_case == MESSAGE__BODY_END)
        reducer_fail_job(shell->core, message->end->reason);
}

static bool open_shell(struct shell *shell, char address[ADDRESS_BYTES], struct error *error) {
    struct service *service = &shell->service;
    if (service->directory) {
        const struct archive_events events = {on_saved, on_loaded, shell};
        shell->archive = archive_new(service->loop, service->directory, &events, error);
        if (!shell->archive)
            return false;
    }
    return desk_open(shell, error) && peers_open(shell, address, error);
}

static struct reducer *make_core(struct shell *shell, const char *address, struct queue *queue) {
    struct reducer_ports ports = {.context = shell,
                                  .tell_supervisor = tell_supervisor,
                                  .new_image = new_image,
                                  .extend_image = shared_memory_populate_more,
                                  .load_checkpoint = load_checkpoint,
                                  .save_checkpoint = save_checkpoint};
    peers_fill_ports(&ports);
    desk_fill_ports(&ports);
    gpu_fill_ports(&ports);
    const struct reducer_setup setup = {.id = random_id(),
                                        .name = shell->service.name,
                                        .address = address,
                                        .token = listener_token(shell->listener),
                                        .keeps_checkpoints = shell->archive != NULL,
                                        .only_keeps = shell->service.only_keeps,
                                        .settings = &shell->service.settings,
                                        .host_queue = queue};
    return reducer_new(&ports, &setup, clock_ms());
}

int main(int argc, char **argv) {
    static struct shell shell;
    struct service *service = &shell.service;
    service_start(service, argc, argv, "Reduces the gradients of one host's workers.");
    loop_signal(service->loop, SIGTERM, on_terminate, &shell);

    char address[ADDRESS_BYTES];
    struct error error;
    struct device *host = device_open_host(service->settings.reducer.threads);
    struct queue *queue = host->ops->queue_new(host, &error);
    if (!queue || !open_shell(&shell, address, &error))
        service_give_up(service, OUTCOME__FAILED, &error);
    shell.core = make_core(&shell, address, queue);
    service->on_message = on_supervisor_message;
    service->message_context = &shell;

    for (bool running = true; running;) {
        uint64_t deadline_ms = reducer_tick(shell.core, clock_ms());
        running = service_wait(service, reducer_work(shell.core) ? 0 : deadline_ms);
        if (shell.archive)
            archive_tick(shell.archive, reducer_get_settings(shell.core)->membership.stall_ms);
    }

    service_log_dropped(service, reducer_dropped(shell.core));
    reducer_free(shell.core);
    archive_free(shell.archive);
    gpu_close(&shell);
    desk_close(&shell);
    peers_close(&shell);
    service_finish(service);
    queue->ops->free(queue);
    host->ops->close(host);
    return EXIT_OK;
}
