#include "services/buffers/plugins.h"

#include <errno.h>
#include <inttypes.h>
#include <poll.h>
#include <signal.h>
#include <spawn.h>
#include <stdlib.h>
#include <string.h>
#include <sys/pidfd.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "common/io/channel.h"
#include "common/io/clock.h"
#include "common/io/files.h"
#include "common/io/log.h"
#include "services/buffers/plugin_host.h"

enum { CLOSING_MS = 100 };

struct child {
    pid_t pid; /* 0 if there is none */
    struct channel *channel;
    struct plugin_setting setting;
};

struct plugins {
    struct child children[MAX_PLUGINS];
    Value **chosen;
    size_t chosen_capacity;
};

struct plugins *plugins_new(void) {
    return allocate(1, sizeof(struct plugins));
}

/* By exec, because a fork of a process with threads may do almost nothing. */
static int spawn(struct child *child, int channel) {
    char *arguments[] = {"reknit-buffers", PLUGIN_HOST_OPTION, child->setting.path,
                         child->setting.argument, NULL};
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, channel, PLUGIN_HOST_CHANNEL);
    posix_spawn_file_actions_addclosefrom_np(&actions, PLUGIN_HOST_CHANNEL + 1);
    int failure = posix_spawn(&child->pid, "/proc/self/exe", &actions, NULL, arguments, environ);
    posix_spawn_file_actions_destroy(&actions);
    return failure;
}

static bool start(struct child *child, const Plugin *plugin, struct error *error) {
    SET_TEXT(child->setting.path, plugin->path);
    SET_TEXT(child->setting.argument, plugin->argument);
    int ends[2];
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0, ends) != 0)
        return fail_errno(error, "cannot make a channel to it");
    int failure = spawn(child, ends[1]);
    close(ends[1]);
    if (failure) {
        close(ends[0]);
        child->pid = 0;
        errno = failure;
        return fail_errno(error, "cannot make a process for it");
    }
    child->channel = channel_new(ends[0]);
    return true;
}

/* Returns the wait status, which is the child's own if it was ending anyway. */
static int kill_child(struct child *child) {
    int status = 0;
    kill(child->pid, SIGKILL);
    waitpid(child->pid, &status, 0);
    channel_free(child->channel);
    *child = (struct child){0};
    return status;
}

/* CHANNEL_EMPTY if the deadline passes. The channel is read before the clock, so that an answer
 * which came while this process was stopped still counts. */
static enum channel_state await_word(struct child *child, uint64_t deadline_ms,
                                     struct delivery *delivery) {
    for (;;) {
        bool is_sending = channel_flush(child->channel);
        enum channel_state state = channel_receive(child->channel, delivery);
        uint64_t now_ms = clock_ms();
        if (state != CHANNEL_EMPTY || now_ms >= deadline_ms)
            return state;
        struct pollfd wanted = {.fd = channel_descriptor(child->channel),
                                .events = is_sending ? POLLIN | POLLOUT : POLLIN};
        poll(&wanted, 1, (int)MIN(deadline_ms - now_ms, INT_MAX));
    }
}

/* Its channel ends before its `close` has run, so what is awaited is the end of the process. */
static void dismiss(struct child *child, uint64_t patience_ms) {
    if (!child->pid)
        return;
    struct pollfd process = {.fd = pidfd_open(child->pid, 0), .events = POLLIN};
    shutdown(channel_descriptor(child->channel), SHUT_WR);
    poll(&process, 1, (int)MIN(patience_ms, INT_MAX));
    close_if_open(process.fd);
    kill_child(child);
}

void plugins_free(struct plugins *plugins) {
    for (size_t i = 0; i < MAX_PLUGINS; i++)
        dismiss(&plugins->children[i], CLOSING_MS);
    free(plugins->chosen);
    free(plugins);
}

static void send_shares(struct plugins *plugins, struct child *child,
                        const struct plugin_call *call) {
    const struct poll *poll = call->poll;
    plugins->chosen = reserve(plugins->chosen, &plugins->chosen_capacity, poll->shares[0]->n_values,
                              sizeof(Value *));
    for (uint32_t share = 0; share < poll->share_count; share++) {
        const ShareValues *given = poll->shares[share];
        ShareValues *own = PART(ShareValues, share_values, .share = share, .shares = given->shares,
                                .weight = given->weight, .values = plugins->chosen);
        for (size_t i = 0; i < given->n_values; i++)
            if (lead_has_plugin(poll_find(poll, 0, given->values[i]->tensor), call->plugin))
                own->values[own->n_values++] = given->values[i];
        channel_send(child->channel, WIRE(SHARE_VALUES, share_values, own, 0, call->step), NULL, 0);
    }
}

static void explain_death(int status, struct error *error) {
    if (WIFSIGNALED(status))
        error_set(error, "it crashed: %s", strsignal(WTERMSIG(status)));
    else
        error_set(error, "it exited with status %d", WEXITSTATUS(status));
}

static const Values *await_answer(struct child *child, uint64_t deadline_ms, uint64_t limit_ms,
                                  struct error *error) {
    struct delivery delivery;
    enum channel_state state = await_word(child, deadline_ms, &delivery);
    const Message *word = state == CHANNEL_DELIVERED ? delivery.message : NULL;
    if (word && word->body_case == MESSAGE__BODY_VALUES)
        return word->values;
    if (word && word->body_case == MESSAGE__BODY_END) {
        error_set(error, "%s", word->end->reason);
        kill_child(child);
    } else if (state == CHANNEL_EMPTY) {
        error_set(error, "it did not answer within %" PRIu64 " ms, half of membership.lease",
                  limit_ms);
        kill_child(child);
    } else {
        explain_death(kill_child(child), error);
    }
    return NULL;
}

const Values *plugins_call(struct plugins *plugins, const struct plugin_call *call,
                           struct error *error) {
    const Plugin *plugin = call->poll->shares[0]->plugins[call->plugin];
    struct child *child = &plugins->children[call->plugin];
    uint64_t now_ms = clock_ms();
    if (strcmp(child->setting.path, plugin->path) != 0 ||
        strcmp(child->setting.argument, plugin->argument) != 0)
        dismiss(child, call->limit_ms / 2);

    const Values *answer = NULL;
    if (child->pid || start(child, plugin, error)) {
        send_shares(plugins, child, call);
        answer = await_answer(child, now_ms + call->limit_ms, call->limit_ms, error);
    }
    if (!answer)
        log_line("step %" PRIu64 ": plug-in %s: %s", call->step, plugin->path, error->text);
    return answer;
}
