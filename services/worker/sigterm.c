#include "services/worker/sigterm.h"

#include <errno.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <unistd.h>

static atomic_bool is_disabled;
static reknit *_Atomic handled_job;
static _Atomic pid_t owner_pid;
static atomic_int running_handler_count;

static void handle_sigterm(int signal_number) {
    /* A forked child inherits the handler, but is not the worker. */
    if (getpid() != owner_pid) {
        (void)signal(signal_number, SIG_DFL);
        (void)raise(signal_number);
        return;
    }
    int saved_errno = errno;
    running_handler_count++;
    reknit_leave(handled_job);
    running_handler_count--;
    errno = saved_errno;
}

static bool has_handler(sighandler_t handler) {
    struct sigaction action;
    return sigaction(SIGTERM, NULL, &action) == 0 && action.sa_handler == handler;
}

void reknit_disable_sigterm_handler(void) {
    is_disabled = true;
}

void sigterm_install_handler(reknit *job) {
    if (is_disabled || !has_handler(SIG_DFL))
        return;
    owner_pid = getpid();
    handled_job = job;
    const struct sigaction action = {.sa_handler = handle_sigterm, .sa_flags = SA_RESTART};
    sigaction(SIGTERM, &action, NULL);
}

void sigterm_remove_handler(const reknit *job) {
    if (handled_job != job)
        return;
    if (has_handler(handle_sigterm))
        (void)signal(SIGTERM, SIG_DFL);
    handled_job = NULL;
    while (running_handler_count) /* in another thread */
        sched_yield();
}
