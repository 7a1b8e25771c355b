#include "common/io/loop.h"

#include <assert.h>
#include <errno.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/queue.h>
#include <sys/signalfd.h>
#include <unistd.h>

#include "common/base/basics.h"
#include "common/io/log.h"

TAILQ_HEAD(watch_queue, watch);

struct watch {
    struct loop *loop;
    int descriptor;
    void (*ready)(void *);
    void *context;
    atomic_bool writable;
    struct watch_queue *queue; /* that it waits in, or NULL */
    TAILQ_ENTRY(watch) entry;
};

struct signal_handler {
    void (*arrived)(void *, int signal);
    void *context;
};

struct loop {
    int epoll;
    struct watch_queue due;   /* to be called in this turn */
    struct watch_queue again; /* and in the next */
    struct epoll_event *events;
    size_t event_capacity, watch_count;

    sigset_t signals;
    struct watch *signal_watch;
    struct signal_handler handlers[NSIG];
};

/* For calls that fail only by our mistake, or when the kernel has no memory left. */
static void require(bool succeeded, const char *call) {
    if (!succeeded) {
        log_line("%s: %s", call, strerror(errno));
        abort();
    }
}

static void enqueue(struct watch *watch, struct watch_queue *queue) {
    if (watch->queue)
        return;
    watch->queue = queue;
    TAILQ_INSERT_TAIL(queue, watch, entry);
}

static void dequeue(struct watch *watch) {
    if (!watch->queue)
        return;
    TAILQ_REMOVE(watch->queue, watch, entry);
    watch->queue = NULL;
}

static int control(struct watch *watch, int operation, bool writable) {
    struct epoll_event event = {.events = EPOLLIN | (writable ? EPOLLOUT : 0), .data.ptr = watch};
    return epoll_ctl(watch->loop->epoll, operation, watch->descriptor, &event);
}

struct watch *loop_watch(struct loop *loop, int descriptor, void (*ready)(void *), void *context) {
    struct watch *watch = allocate(1, sizeof *watch);
    *watch =
        (struct watch){.loop = loop, .descriptor = descriptor, .ready = ready, .context = context};
    require(control(watch, EPOLL_CTL_ADD, false) == 0, "epoll_ctl");
    loop->watch_count++;
    return watch;
}

void watch_writable(struct watch *watch, bool wanted) {
    if (atomic_exchange(&watch->writable, wanted) != wanted)
        require(control(watch, EPOLL_CTL_MOD, wanted) == 0, "epoll_ctl");
}

void watch_again(struct watch *watch) {
    enqueue(watch, &watch->loop->again);
}

void watch_end(struct watch *watch) {
    if (!watch)
        return;
    control(watch, EPOLL_CTL_DEL, false);
    dequeue(watch);
    watch->loop->watch_count--;
    free(watch);
}

static void deliver_signals(void *context) {
    struct loop *loop = context;
    struct signalfd_siginfo info;
    while (read(loop->signal_watch->descriptor, &info, sizeof info) == sizeof info) {
        const struct signal_handler *handler = &loop->handlers[info.ssi_signo];
        handler->arrived(handler->context, (int)info.ssi_signo);
    }
}

void loop_signal(struct loop *loop, int signal, void (*arrived)(void *, int signal),
                 void *context) {
    assert(signal > 0 && signal < NSIG);
    loop->handlers[signal] = (struct signal_handler){arrived, context};
    sigaddset(&loop->signals, signal);
    pthread_sigmask(SIG_BLOCK, &loop->signals, NULL);

    int descriptor = signalfd(loop->signal_watch ? loop->signal_watch->descriptor : -1,
                              &loop->signals, SFD_NONBLOCK | SFD_CLOEXEC);
    require(descriptor >= 0, "signalfd");
    if (!loop->signal_watch)
        loop->signal_watch = loop_watch(loop, descriptor, deliver_signals, loop);
}

struct loop *loop_new(struct error *error) {
    int epoll = epoll_create1(EPOLL_CLOEXEC);
    if (epoll < 0) {
        error_set_errno(error, "cannot make an event loop");
        return NULL;
    }
    struct loop *loop = allocate(1, sizeof *loop);
    loop->epoll = epoll;
    TAILQ_INIT(&loop->due);
    TAILQ_INIT(&loop->again);
    sigemptyset(&loop->signals);
    return loop;
}

void loop_free(struct loop *loop) {
    if (!loop)
        return;
    if (loop->signal_watch) {
        int descriptor = loop->signal_watch->descriptor;
        watch_end(loop->signal_watch);
        close(descriptor);
    }
    close(loop->epoll);
    free(loop->events);
    free(loop);
}

/* A process that was stopped is interrupted as it wakes, and then every deadline looks missed. It
 * must hear all that has arrived meanwhile before it judges anyone, so this asks again. */
static int wait_for_events(struct loop *loop, int timeout_ms) {
    loop->events =
        reserve(loop->events, &loop->event_capacity, loop->watch_count, sizeof *loop->events);
    int count;
    while ((count = epoll_wait(loop->epoll, loop->events, (int)loop->event_capacity, timeout_ms)) <
           0) {
        require(errno == EINTR, "epoll_wait");
        timeout_ms = 0;
    }
    return count;
}

void loop_turn(struct loop *loop, int timeout_ms) {
    struct watch *watch;
    while ((watch = TAILQ_FIRST(&loop->again))) {
        dequeue(watch);
        enqueue(watch, &loop->due);
    }

    int count = wait_for_events(loop, TAILQ_EMPTY(&loop->due) ? timeout_ms : 0);
    for (int i = 0; i < count; i++)
        enqueue(loop->events[i].data.ptr, &loop->due);

    while ((watch = TAILQ_FIRST(&loop->due))) {
        dequeue(watch);
        watch->ready(watch->context);
    }
}
