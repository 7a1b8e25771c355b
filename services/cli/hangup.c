#include "services/cli/hangup.h"

#include <errno.h>
#include <fcntl.h>
#include <unistd.h>

enum {
    /* A terminal emulator may signal the shell before it closes the pseudoterminal. */
    DETACH_TIMEOUT_MS = 1000,
    /* The kernel, each nested shell and each wrapper sends a SIGHUP of its own. */
    HANGUP_DURATION_MS = 5000,
};

bool has_controlling_terminal(void) {
    int terminal = open("/dev/tty", O_RDONLY | O_NONBLOCK | O_NOCTTY | O_CLOEXEC);
    if (terminal < 0)
        return errno == EBUSY; /* it is in exclusive mode */
    close(terminal);
    return true;
}

void hangup_filter_record_signal(struct hangup_filter *filter, uint64_t now_ms) {
    filter->is_signal_pending = true;
    filter->signal_ms = now_ms;
}

bool hangup_filter_poll(struct hangup_filter *filter, bool has_terminal, uint64_t now_ms) {
    if (filter->has_terminal && !has_terminal)
        filter->ignore_until_ms = now_ms + HANGUP_DURATION_MS;
    filter->has_terminal = has_terminal;
    if (!filter->is_signal_pending ||
        (has_terminal && now_ms < filter->signal_ms + DETACH_TIMEOUT_MS))
        return false;
    filter->is_signal_pending = false;
    return filter->signal_ms >= filter->ignore_until_ms;
}
