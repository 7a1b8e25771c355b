#include "common/io/service.h"

#include <argp.h>
#include <fcntl.h>
#include <inttypes.h>
#include <signal.h>
#include <stdlib.h>
#include <unistd.h>

#include "common/io/channel.h"
#include "common/io/clock.h"
#include "common/io/fault_point.h"
#include "common/io/lifeline.h"
#include "common/io/log.h"
#include "common/io/log_writer.h"

enum { NAME = 256, MEMBERSHIP, SECRET, DIRECTORY, OWN_HOST, CHANNEL, KEEPER, LIFELINE };

static const struct argp_option options[] = {
    {"name", NAME, "NAME", 0, "For logs and the history", 0},
    {"membership", MEMBERSHIP, "HOST:PORT", 0, "Where membership listens", 0},
    {"secret", SECRET, "FILE", 0, "The job's secret", 0},
    {"dir", DIRECTORY, "DIR", 0, "The job's run directory", 0},
    {"from", OWN_HOST, "HOST", 0, "Without --dir: this machine's address towards membership", 0},
    {"channel", CHANNEL, "NAME", 0, "Where a reducer listens for workers", 0},
    {"keeper", KEEPER, NULL, 0, "A reducer that is only there to keep the checkpoints", 0},
    {"lifeline", LIFELINE, "FD", 0, "A channel to the supervisor", 0},
    {0},
};

static error_t parse_option(int key, char *argument, struct argp_state *state) {
    struct service *service = state->input;
    struct error error;
    switch (key) {
    case NAME:
        service->name = argument;
        return 0;
    case MEMBERSHIP:
        if (!address_parse(&service->membership, argument, &error))
            argp_error(state, "%s", error.text);
        return 0;
    case SECRET:
        service->secret_file = argument;
        return 0;
    case DIRECTORY:
        service->directory = argument;
        return 0;
    case OWN_HOST:
        service->own_host = argument;
        return 0;
    case CHANNEL:
        service->channel_name = argument;
        return 0;
    case KEEPER:
        service->only_keeps = true;
        return 0;
    case LIFELINE: {
        int descriptor = (int)strtol(argument, NULL, 10);
        if (descriptor <= STDERR_FILENO || fcntl(descriptor, F_SETFL, O_NONBLOCK) != 0)
            argp_error(state, "--lifeline %s is not an open descriptor", argument);
        service->lifeline = channel_new(descriptor);
        return 0;
    }
    case ARGP_KEY_END:
        if (!service->name || !service->membership.port || !service->secret_file ||
            !(service->directory || service->own_host) || !service->lifeline ||
            !getenv(ENV_SETTINGS))
            argp_error(state, "this service is started by `reknit run`");
        return 0;
    default:
        return ARGP_ERR_UNKNOWN;
    }
}

static void on_lifeline(void *context) {
    struct service *service = context;
    watch_writable(service->lifeline_watch, channel_flush(service->lifeline));
    struct delivery delivery;
    enum channel_state state;
    while ((state = channel_receive(service->lifeline, &delivery)) == CHANNEL_DELIVERED) {
        if (service->on_message)
            service->on_message(service->message_context, delivery.message);
        delivery_close(&delivery);
    }
    service->orphaned |= state == CHANNEL_CLOSED;
}

static bool open_service(struct service *service, struct error *error) {
    service->loop = loop_new(error);
    if (!service->loop)
        return false;
    service->lifeline_watch =
        loop_watch(service->loop, channel_descriptor(service->lifeline), on_lifeline, service);
    struct secret secret;
    if (!log_writer_start(error) || !fault_points_open(service->name, error) ||
        !settings_parse(&service->settings, getenv(ENV_SETTINGS), error) ||
        !secret_read(&secret, service->secret_file, error))
        return false;
    const char *explicit_mask = getenv(ENV_NAMED);
    service->settings.named = explicit_mask ? strtoull(explicit_mask, NULL, 10) : 0;
    log_configure(service->settings.log.format, service->name);
    service->network = network_new(service->loop, &secret, service->settings.name, error);
    return service->network;
}

void service_start(struct service *service, int argc, char **argv, const char *purpose) {
    /* Before any thread exists, so that it waits for whoever asks the loop for it. */
    sigset_t terminate;
    sigemptyset(&terminate);
    sigaddset(&terminate, SIGTERM);
    sigprocmask(SIG_BLOCK, &terminate, NULL);
    signal(SIGXFSZ, SIG_IGN); /* a file that is too large is an error like a full disk */

    argp_program_version = "reknit " REKNIT_RELEASE;
    argp_err_exit_status = EXIT_BAD_INPUT;
    argp_parse(&(struct argp){.options = options, .parser = parse_option, .doc = purpose}, argc,
               argv, 0, NULL, service);
    struct error error;
    if (!open_service(service, &error))
        service_give_up(service, OUTCOME__FAILED, &error);
}

void service_finish(struct service *service) {
    network_free(service->network);
    watch_end(service->lifeline_watch);
    channel_free(service->lifeline);
    loop_free(service->loop);
}

void service_give_up(struct service *service, Outcome outcome, const struct error *error) {
    End *end = PART(End, end, .outcome = outcome, .reason = (char *)error->text);
    service_tell_supervisor(service, WIRE(END, end, end, 0, 0));
    _exit(EXIT_TOOL_FAILED);
}

bool service_wait(struct service *service, uint64_t deadline_ms) {
    uint64_t now_ms = clock_ms();
    loop_turn(service->loop, deadline_ms > now_ms ? (int)MIN(deadline_ms - now_ms, INT_MAX) : 0);
    return !service->orphaned;
}

void service_tell_supervisor(struct service *service, const Message *message) {
    if (message->body_case == MESSAGE__BODY_END)
        log_line("%s", message->end->reason);
    if (message->body_case == MESSAGE__BODY_PROGRESS && *message->progress->notice)
        log_line("%s", message->progress->notice);
    channel_send(service->lifeline, message, NULL, 0);
    if (service->lifeline_watch)
        watch_writable(service->lifeline_watch, channel_flush(service->lifeline));
}

void service_log_dropped(const struct service *service, uint64_t stale_messages) {
    log_line("dropped %" PRIu64 " stale messages and %" PRIu64 " bad frames", stale_messages,
             network_dropped(service->network));
}

struct listener *service_listen(struct service *service, enum protection protection,
                                const struct listener_events *events,
                                char advertised[ADDRESS_BYTES], struct error *error) {
    /* Beside membership, listen as it does. Elsewhere, on the address that reaches it. */
    const char *wanted = service->settings.network.listen;
    struct address address = {0};
    SET_TEXT(address.host, service->directory ? wanted : service->own_host);
    struct listener *listener =
        listener_open(service->network, host_is_wildcard(wanted) ? wanted : address.host, 0,
                      protection, events, error);
    if (!listener)
        return NULL;

    bool is_beside_membership = service->directory || host_is_loopback(address.host);
    if (service->settings.network.advertise[0])
        SET_TEXT(address.host, service->settings.network.advertise);
    else if (is_beside_membership && host_is_wildcard(wanted))
        address.host[0] = '\0';
    address.port = listener_port(listener);
    fault_point(POINT_LISTEN, 0, address.port);
    address_format(&address, advertised);
    return listener;
}

static struct link *dial(struct service *service, struct address address, const char *token,
                         const struct link_events *events, struct error *error) {
    if (!address.host[0])
        SET_TEXT(address.host, service->membership.host);
    uint32_t relay_port = fault_point(POINT_DIAL, 0, address.port);
    if (relay_port)
        address.port = relay_port;
    char text[ADDRESS_BYTES];
    address_format(&address, text);
    return link_dial(service->network, text, token, events, error);
}

struct link *service_dial(struct service *service, const char *advertised, const char *token,
                          const struct link_events *events, struct error *error) {
    struct address address;
    return address_parse(&address, advertised, error) ? dial(service, address, token, events, error)
                                                      : NULL;
}

void service_redial_membership(struct service *service, struct link **link,
                               const struct link_events *events) {
    struct error error;
    link_close(*link);
    *link = dial(service, service->membership, "", events, &error);
    if (!*link)
        service_give_up(service, OUTCOME__FAILED, &error);
}
