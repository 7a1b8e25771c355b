/* Distinguishes a SIGHUP that requests a reload from one that reports a closed terminal.
 *
 * The sender does not identify the cause: a shell whose terminal closes calls kill() on its jobs,
 * exactly as its `kill -HUP` does. A hangup also detaches the controlling terminal, just before or
 * just after the signal, so a SIGHUP is a request only if no detachment is close to it in time. */
#ifndef REKNIT_CLI_HANGUP_H
#define REKNIT_CLI_HANGUP_H

#include <stdbool.h>
#include <stdint.h>

struct hangup_filter {
    bool has_terminal;
    bool is_signal_pending;
    uint64_t signal_ms;       /* when the pending SIGHUP arrived */
    uint64_t ignore_until_ms; /* signals before this time belong to the hangup */
};

bool has_controlling_terminal(void);
void hangup_filter_record_signal(struct hangup_filter *filter, uint64_t now_ms);
/* Call periodically. Returns true once for each SIGHUP that is a reload request. */
bool hangup_filter_poll(struct hangup_filter *filter, bool has_terminal, uint64_t now_ms);

#endif
