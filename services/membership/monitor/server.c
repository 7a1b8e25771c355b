#include "services/membership/monitor/server.h"

#include <microhttpd.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/base/thread.h"
#include "common/io/chores.h"
#include "common/io/clock.h"
#include "services/membership/monitor/visitors.h"

enum {
    MAX_CONNECTIONS = 64,
    MAX_SLOW_REQUESTS = 8,
    CONNECTION_LIFE_MS = 10000,
    TURN_MS = 100,
};

struct server {
    struct site *site;
    const struct settings *settings;
    bool is_on_loopback;
    struct MHD_Daemon *daemon;
    pthread_t thread;
    atomic_bool stopping;
    struct chores *chores; /* for slow routes, so that a probe never waits behind one */
    atomic_int slow_requests;

    struct visit {
        int descriptor;
        uint64_t end_ms; /* 0 if the place is free, or the visit has been cut off */
    } visits[MAX_CONNECTIONS];
};

struct request {
    struct server *server;
    struct MHD_Connection *connection;
    const struct route *route;
    unsigned code; /* 0 until there is an answer */
    char *body;
    size_t body_bytes;
};

/* ---- Connections. The library's own timeout counts only silence, so a trickle would outlast it.
 */

static int descriptor_of(struct MHD_Connection *connection) {
    return MHD_get_connection_info(connection, MHD_CONNECTION_INFO_CONNECTION_FD)->connect_fd;
}

static void cut_off(struct visit *visit) {
    if (visit->end_ms)
        shutdown(visit->descriptor, SHUT_RDWR);
    visit->end_ms = 0;
}

/* With no place free the oldest gives way, so that idle connections cannot lock a probe out. */
static void begin_visit(struct server *server, int descriptor) {
    struct visit *oldest = server->visits;
    for (struct visit *visit = oldest; visit < server->visits + MAX_CONNECTIONS; visit++)
        oldest = visit->end_ms < oldest->end_ms ? visit : oldest;
    cut_off(oldest);
    *oldest = (struct visit){descriptor, clock_ms() + CONNECTION_LIFE_MS};
}

static void on_connection(void *context, struct MHD_Connection *connection, void **unused,
                          enum MHD_ConnectionNotificationCode code) {
    (void)unused;
    struct server *server = context;
    int descriptor = descriptor_of(connection);
    for (size_t i = 0; i < MAX_CONNECTIONS; i++)
        if (server->visits[i].descriptor == descriptor)
            server->visits[i].end_ms = 0;
    if (code == MHD_CONNECTION_NOTIFY_STARTED)
        begin_visit(server, descriptor);
}

static void *serve(void *context) {
    struct server *server = context;
    while (!server->stopping && MHD_run_wait(server->daemon, TURN_MS) == MHD_YES) {
        uint64_t now_ms = clock_ms();
        for (size_t i = 0; i < MAX_CONNECTIONS; i++)
            if (now_ms >= server->visits[i].end_ms)
                cut_off(&server->visits[i]);
    }
    return NULL;
}

/* ---- Requests */

static void refuse(struct request *request, unsigned code, const char *reason) {
    request->code = code;
    request->body = copy_text(reason);
    request->body_bytes = strlen(reason);
}

static void screen_request(struct request *request, const char *method) {
    const struct server *server = request->server;
    const struct route *route = request->route;
    bool is_guarded = server->is_on_loopback && route && !route->is_probe;
    const char *host = MHD_lookup_connection_value(request->connection, MHD_HEADER_KIND, "Host");
    if (strcmp(method, "GET") != 0 && strcmp(method, "HEAD") != 0)
        refuse(request, MHD_HTTP_METHOD_NOT_ALLOWED, "This is read-only.\n");
    else if (!route)
        refuse(request, MHD_HTTP_NOT_FOUND,
               "There are /, /status, /metrics, /healthz and /readyz.\n");
    else if (is_guarded && !visitor_names_this_machine(host, server->settings->http.listen))
        refuse(request, MHD_HTTP_FORBIDDEN, "Ask for localhost, or for an address.\n");
    else if (is_guarded && !server->settings->http.other_users &&
             !visitor_is_owner(descriptor_of(request->connection)))
        refuse(request, MHD_HTTP_FORBIDDEN,
               "Only the job's user may read this, unless http.other_users is set.\n");
    else if (route->is_slow && server->slow_requests >= MAX_SLOW_REQUESTS)
        refuse(request, MHD_HTTP_SERVICE_UNAVAILABLE, "Too many are waiting for this page.\n");
}

static void answer(struct request *request) {
    FILE *out = open_memstream(&request->body, &request->body_bytes);
    unsigned code = out ? request->route->answer(request->server->site, out) : 0;
    request->code = out && fclose(out) == 0 ? code : MHD_HTTP_INTERNAL_SERVER_ERROR;
}

static void answer_and_resume(void *context) {
    struct request *request = context;
    answer(request);
    request->server->slow_requests--;
    MHD_resume_connection(request->connection);
}

static enum MHD_Result respond(const struct request *request) {
    const char *const headers[][2] = {
        {"Content-Type", request->code == MHD_HTTP_OK ? request->route->type : PLAIN_TEXT},
        {"Allow", "GET, HEAD"},
        {"Cache-Control", "no-store"},
        {"Connection", "close"},
        {"Cross-Origin-Resource-Policy", "same-origin"},
        {"X-Content-Type-Options", "nosniff"},
    };
    struct MHD_Response *response =
        MHD_create_response_from_buffer(request->body_bytes, request->body, MHD_RESPMEM_MUST_COPY);
    if (!response)
        return MHD_NO;
    for (size_t i = 0; i < COUNT_OF(headers); i++)
        MHD_add_response_header(response, headers[i][0], headers[i][1]);
    enum MHD_Result queued = MHD_queue_response(request->connection, request->code, response);
    MHD_destroy_response(response);
    return queued;
}

/* Called once the headers are in, and again when a connection is resumed. */
static enum MHD_Result on_request(void *context, struct MHD_Connection *connection,
                                  const char *path, const char *method, const char *version,
                                  const char *upload,
                                  size_t *upload_bytes, // NOLINT(readability-non-const-parameter)
                                  void **state) {
    (void)version, (void)upload, (void)upload_bytes;
    struct server *server = context;
    if (*state)
        return respond(*state);
    struct request *request = *state = allocate(1, sizeof *request);
    *request =
        (struct request){.server = server, .connection = connection, .route = site_route(path)};
    screen_request(request, method);
    if (!request->code && request->route->is_slow) {
        server->slow_requests++;
        MHD_suspend_connection(connection);
        chores_add(server->chores, answer_and_resume, request);
        return MHD_YES;
    }
    if (!request->code)
        answer(request);
    return respond(request);
}

static void on_completed(void *context, struct MHD_Connection *connection, void **state,
                         enum MHD_RequestTerminationCode code) {
    (void)context, (void)connection, (void)code;
    struct request *request = *state;
    if (request)
        free(request->body);
    free(request);
    *state = NULL;
}

/* ---- Starting and stopping */

/* Every connection is resumed first, as the library requires. */
static void free_server(struct server *server) {
    chores_free(server->chores);
    if (server->daemon)
        MHD_stop_daemon(server->daemon);
    free(server);
}

struct server *server_start(int listener, struct site *site, const struct settings *settings,
                            struct error *error) {
    struct server *server = allocate(1, sizeof *server);
    *server = (struct server){
        .site = site, .settings = settings, .is_on_loopback = socket_is_on_loopback(listener)};
    /* The limit leaves room for those that have been cut off and are yet to be closed. */
    server->daemon =
        MHD_start_daemon(MHD_USE_EPOLL | MHD_ALLOW_SUSPEND_RESUME, 0, NULL, NULL, on_request,
                         server, MHD_OPTION_LISTEN_SOCKET, listener, MHD_OPTION_CONNECTION_LIMIT,
                         2U * MAX_CONNECTIONS, MHD_OPTION_NOTIFY_CONNECTION, on_connection, server,
                         MHD_OPTION_NOTIFY_COMPLETED, on_completed, NULL, MHD_OPTION_END);
    bool started = (server->daemon || fail_errno(error, "cannot start the HTTP server")) &&
                   (server->chores = chores_new(error)) &&
                   thread_start(&server->thread, serve, server, error);
    if (started)
        return server;
    free_server(server);
    return NULL;
}

void server_stop(struct server *server) {
    if (!server)
        return;
    server->stopping = true;
    pthread_join(server->thread, NULL);
    free_server(server);
}
