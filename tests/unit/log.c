#include <criterion/criterion.h>
#include <errno.h>
#include <limits.h>
#include <regex.h>
#include <signal.h>

#include "common/io/log.h"
#include "tests/support/process_probes.h"

TestSuite(log, .timeout = 30, .init = capture_log);

Test(log, a_line_has_the_time_and_cannot_be_forged) {
    log_line("worker %s left", "é\nforged\r\x1b[0m\x9b");
    regex_t pattern;
    regcomp(&pattern, "^[0-9-]{10}T[0-9:]{8}\\.[0-9]{3}Z worker é\\?forged\\?\\? left\n$",
            REG_EXTENDED);
    cr_assert_eq(regexec(&pattern, captured_log(), 0, NULL, 0), 0, "%s", captured_log());
    regfree(&pattern);
}

Test(log, a_long_line_is_cut_to_one_write) {
    log_line("%*s", 3 * PIPE_BUF, "end");
    cr_assert_eq(strlen(captured_log()), PIPE_BUF);
    cr_assert_eq(captured_log()[PIPE_BUF - 1], '\n');
}

Test(log, a_json_line_is_whole_whatever_the_message) {
    char message[PIPE_BUF] = "\xff";
    memset(message + 1, '"', sizeof message - 2);
    log_configure(LOG_JSON, "host-\"0");
    log_line("%s", message);
    cr_assert_leq(strlen(captured_log()), PIPE_BUF);
    json_t *line = json_loads(captured_log(), 0, NULL);
    const char *time, *source, *text;
    cr_assert_eq(
        json_unpack(line, "{ss ss ss !}", "time", &time, "source", &source, "message", &text), 0);
    cr_assert_str_eq(source, "host-\"0");
    cr_assert_eq(strncmp(text, "?\"\"", 3), 0);
    json_decref(line);
}

Test(log, a_closed_pipe_changes_nothing_in_the_caller) {
    int ends[2];
    cr_assert_eq(pipe(ends), 0);
    close(ends[0]);
    dup2(ends[1], STDERR_FILENO);
    signal(SIGPIPE, SIG_DFL);
    errno = EDOM;
    log_line("nobody is listening");
    cr_assert_eq(errno, EDOM);
    sigset_t blocked;
    pthread_sigmask(SIG_BLOCK, NULL, &blocked);
    cr_assert_not(sigismember(&blocked, SIGPIPE));
}
