#include "services/cli/reload_request.h"

#include <stdlib.h>

#include "common/command/run_directory.h"
#include "common/io/clock.h"
#include "common/io/link.h"

/* The answer comes at the end of the step in progress. */
enum { PATIENCE_MS = 60000, RUN_CHECK_PERIOD_MS = 100 };

struct exchange {
    struct link *link;
    char *settings_text;
    bool settled;
    enum exit_status status;
    uint64_t first_step;
    struct error *error;
};

static void settle(struct exchange *exchange, enum exit_status status, const char *reason) {
    if (exchange->settled)
        return;
    exchange->settled = true;
    exchange->status = status;
    error_set(exchange->error, "%s%s", status == EXIT_BAD_INPUT ? "refused: " : "", reason);
}

/* On every connection, since a membership service that is replaced forgets the request. */
static void connected(void *context) {
    struct exchange *exchange = context;
    Reload *reload = PART(Reload, reload, .settings = exchange->settings_text);
    link_send(exchange->link, WIRE(RELOAD, reload, reload, 0, 0), NULL);
}

static void received(void *context, struct parcel *parcel) {
    struct exchange *exchange = context;
    const Message *message = parcel->message;
    if (message->body_case == MESSAGE__BODY_RELOADED) {
        const char *refusal = message->reloaded->refusal;
        exchange->first_step = message->step;
        settle(exchange, *refusal ? EXIT_BAD_INPUT : EXIT_OK, refusal);
    }
    parcel->release(parcel);
}

static void refused(void *context, const char *cause) {
    settle(context, EXIT_BAD_INPUT, cause);
}

static void await_answer(struct exchange *exchange, struct loop *loop, const char *directory) {
    uint64_t deadline_ms = clock_ms() + PATIENCE_MS;
    while (!exchange->settled) {
        loop_turn(loop, RUN_CHECK_PERIOD_MS);
        if (!run_is_live(directory))
            settle(exchange, EXIT_JOB_FAILED, "the job ended before it took the new settings");
        if (clock_ms() >= deadline_ms)
            settle(exchange, EXIT_JOB_FAILED,
                   "the job has not answered for a minute; it may still take the new settings "
                   "when its step ends");
    }
}

enum exit_status reload_request_send(const struct reload_request *request, uint64_t *first_step,
                                     struct error *error) {
    struct exchange exchange = {.settings_text = settings_dump(request->settings),
                                .status = EXIT_TOOL_FAILED,
                                .error = error};
    struct link_events events = {
        .received = received, .connected = connected, .refused = refused, .context = &exchange};
    struct loop *loop = loop_new(error);
    struct network *network =
        loop ? network_new(loop, &request->secret, request->job_name, error) : NULL;
    exchange.link = network ? link_dial(network, request->membership, "", &events, error) : NULL;
    if (exchange.link)
        await_answer(&exchange, loop, request->directory);

    link_close(exchange.link);
    network_free(network);
    loop_free(loop);
    free(exchange.settings_text);
    *first_step = exchange.first_step;
    return exchange.status;
}
