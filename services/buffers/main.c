/* reknit-buffers: gives the core its sockets and a clock. */
#include <signal.h>
#include <string.h>

#include "common/io/clock.h"
#include "common/io/service.h"
#include "services/buffers/core.h"
#include "services/buffers/plugin_host.h"
#include "services/buffers/plugins.h"

struct shell {
    struct service service;
    struct listener *listener;
    struct link *membership;
    struct buffers *core;
    struct plugins *plugins;
    bool has_heard_end; /* on this connection; membership repeats it for every heartbeat */
};

static void on_membership_message(void *context, struct parcel *parcel) {
    struct shell *shell = context;
    buffers_from_membership(shell->core, parcel->message, clock_ms());
    /* A supervisor that runs nothing else has no other way to learn of the lease and the end. */
    if (!shell->has_heard_end)
        service_tell_supervisor(&shell->service, parcel->message);
    shell->has_heard_end |= parcel->message->body_case == MESSAGE__BODY_END;
    parcel->release(parcel);
}

static void on_membership_connected(void *context) {
    struct shell *shell = context;
    shell->has_heard_end = false;
    buffers_membership_connected(shell->core);
}

static void on_membership_refused(void *context, const char *cause) {
    struct shell *shell = context;
    struct error error;
    error_set(&error, "membership refused the buffers service: %s", cause);
    service_give_up(&shell->service, OUTCOME__REFUSED, &error);
}

static void on_reducer_message(void *context, uint64_t route, struct parcel *parcel) {
    struct shell *shell = context;
    buffers_from_reducer(shell->core, route, parcel);
}

static void on_terminate(void *context, int signal) {
    struct shell *shell = context;
    (void)signal;
    shell->service.orphaned = true;
}

static void to_membership(void *context, const Message *message) {
    struct shell *shell = context;
    link_send(shell->membership, message, NULL);
}

static void redial_membership(void *context) {
    struct shell *shell = context;
    const struct link_events events = {.received = on_membership_message,
                                       .connected = on_membership_connected,
                                       .refused = on_membership_refused,
                                       .context = shell};
    service_redial_membership(&shell->service, &shell->membership, &events);
}

static void to_reducer(void *context, uint64_t route, const Message *message) {
    struct shell *shell = context;
    listener_send(shell->listener, route, message);
}

static void tell_supervisor(void *context, const Message *message) {
    struct shell *shell = context;
    service_tell_supervisor(&shell->service, message);
}

static const Values *call_plugin(void *context, const struct plugin_call *call,
                                 struct error *error) {
    struct shell *shell = context;
    return plugins_call(shell->plugins, call, error);
}

int main(int argc, char **argv) {
    if (argc == 4 && strcmp(argv[1], PLUGIN_HOST_OPTION) == 0)
        return plugin_host_run(argv[2], argv[3]);

    static struct shell shell;
    struct service *service = &shell.service;
    service_start(service, argc, argv, "Merges a job's buffers and metrics by policy.");
    loop_signal(service->loop, SIGTERM, on_terminate, &shell);

    char address[ADDRESS_BYTES];
    struct error error;
    const struct listener_events events = {.received = on_reducer_message, .context = &shell};
    shell.listener = service_listen(service, BY_TOKEN_SEALED, &events, address, &error);
    if (!shell.listener)
        service_give_up(service, OUTCOME__FAILED, &error);
    redial_membership(&shell);

    const struct buffers_ports ports = {&shell,     to_membership,   redial_membership,
                                        to_reducer, tell_supervisor, call_plugin};
    const struct buffers_setup setup = {.id = random_id(),
                                        .lease_ms = service->settings.membership.lease_ms,
                                        .name = service->name,
                                        .address = address,
                                        .token = listener_token(shell.listener)};
    shell.plugins = plugins_new();
    shell.core = buffers_new(&ports, &setup, clock_ms());
    while (service_wait(service, buffers_tick(shell.core, clock_ms())))
        ;

    service_log_dropped(service, buffers_dropped(shell.core));
    buffers_free(shell.core);
    plugins_free(shell.plugins);
    link_close(shell.membership);
    listener_close(shell.listener);
    service_finish(service);
    return EXIT_OK;
}
