#include "common/command/process.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "common/base/basics.h"

enum {
    WANTED_DESCRIPTORS = 65536,
    SHELL_SIGNAL_BASE = 128,
    PROC_PATH_BYTES = 64,
    STAT_LINE_BYTES = 1024
};

void processes_prepare(void) {
    prctl(PR_SET_CHILD_SUBREAPER, 1);
    (void)signal(SIGCHLD, SIG_DFL); /* if it is ignored, exit statuses are thrown away */
    struct rlimit limit;
    if (getrlimit(RLIMIT_NOFILE, &limit) == 0 && limit.rlim_cur < WANTED_DESCRIPTORS) {
        limit.rlim_cur = MIN(limit.rlim_max, WANTED_DESCRIPTORS);
        setrlimit(RLIMIT_NOFILE, &limit);
    }
}

/* The parent-death signal reaches one process only. So the group also holds the read end of a pipe
 * that is never written to, and asks for SIGKILL as its notice of input. That notice comes when the
 * write end closes, however its holder ends, and reaches grandchildren and stopped processes. */
bool process_arm_tether(int read_end, pid_t group) {
    return fcntl(read_end, F_SETOWN, -group) == 0 && fcntl(read_end, F_SETSIG, SIGKILL) == 0 &&
           fcntl(read_end, F_SETFL, O_ASYNC) == 0;
}

static bool tie_to_parent(int tether) {
    return setpgid(0, 0) == 0 && prctl(PR_SET_PDEATHSIG, SIGKILL) == 0 &&
           process_arm_tether(tether, getpid()) && fcntl(tether, F_SETFD, 0) == 0;
}

static bool arrange_descriptors(const struct process_recipe *recipe) {
    for (size_t i = 0; i < recipe->inherited_count; i++)
        if (fcntl(recipe->inherited[i], F_SETFD, 0) != 0)
            return false;
    int nothing = open("/dev/null", O_RDONLY | O_CLOEXEC);
    return nothing >= 0 && dup2(nothing, STDIN_FILENO) >= 0 &&
           dup2(recipe->standard_output ? recipe->standard_output : recipe->output,
                STDOUT_FILENO) >= 0 &&
           dup2(recipe->output, STDERR_FILENO) >= 0;
}

static void reset_signals(const struct process_recipe *recipe) {
    for (int number = 1; number < NSIG; number++)
        (void)signal(number, SIG_DFL);
    /* At logout systemd sends SIGHUP to every process of the session, straight after SIGTERM. */
    if (!recipe->receives_sighup)
        (void)signal(SIGHUP, SIG_IGN);
    sigset_t none;
    sigemptyset(&none);
    sigprocmask(SIG_SETMASK, &none, NULL);
}

static _Noreturn void become(const struct process_recipe *recipe, int tether) {
    if (tie_to_parent(tether) && arrange_descriptors(recipe)) {
        for (const char *const *pair = recipe->variables; pair && *pair; pair += 2)
            setenv(pair[0], pair[1], 1);
        reset_signals(recipe);
        execvp(recipe->arguments[0], (char *const *)recipe->arguments);
    }
    dprintf(recipe->output, "cannot run %s: %s\n", recipe->arguments[0], strerror(errno));
    _exit(EXIT_BAD_INPUT);
}

bool process_start(struct process *process, const struct process_recipe *recipe,
                   struct error *error) {
    int tether[2];
    if (pipe2(tether, O_CLOEXEC) != 0)
        return fail_errno(error, "cannot make a pipe");
    pid_t pid = fork();
    if (pid == 0)
        become(recipe, tether[0]);
    if (pid < 0) {
        error_set_errno(error, "cannot make a process");
        close(tether[1]);
    } else {
        setpgid(pid, pid); /* so that the group exists whichever of the two runs first */
        *process = (struct process){.pid = pid, .tether = tether[1]};
    }
    close(tether[0]);
    return pid > 0;
}

void process_kill(const struct process *process) {
    kill(-process->pid, SIGKILL);
}

void process_release(struct process *process) {
    if (!process_is_gone(process))
        process_kill(process);
    close(process->tether);
    process->tether = -1;
}

/* As a subreaper, this process inherits a dead member's children before it learns of the death. */
bool process_is_gone(const struct process *process) {
    siginfo_t unused;
    return waitid(P_PGID, process->pid, &unused, WEXITED | WNOHANG | WNOWAIT) != 0;
}

/* True if `visit` is for any child. */
static bool any_child(pid_t parent, bool (*visit)(pid_t child)) {
    char path[PROC_PATH_BYTES];
    snprintf(path, sizeof path, "/proc/%d/task/%d/children", parent, parent);
    FILE *list = fopen(path, "re");
    if (!list)
        return false;
    bool any = false;
    for (pid_t child; fscanf(list, "%d", &child) == 1;)
        any |= visit(child);
    fclose(list);
    return any;
}

/* Reads /proc/PID/stat into `line`. Returns the field with this number in proc(5), which is 3 or
 * more, and the rest of the line; or an empty string. */
static const char *read_stat_field(pid_t pid, int field_number, char line[STAT_LINE_BYTES]) {
    char path[PROC_PATH_BYTES];
    snprintf(path, sizeof path, "/proc/%d/stat", pid);
    FILE *status = fopen(path, "re");
    if (!status)
        return "";
    const char *field = fgets(line, STAT_LINE_BYTES, status) ? strrchr(line, ')') : NULL;
    fclose(status);
    for (int number = 2; field && number < field_number; number++)
        field = strchr(field + 1, ' ');
    return field ? field + 1 : "";
}

bool process_is_exiting(const struct process *process) {
    enum { FLAGS_FIELD = 9, PENDING_SIGNALS_FIELD = 31, PF_EXITING = 0x4, PF_SIGNALED = 0x400 };
    char line[STAT_LINE_BYTES];
    unsigned long pending =
        strtoul(read_stat_field(process->pid, PENDING_SIGNALS_FIELD, line), NULL, 10);
    unsigned long flags = strtoul(read_stat_field(process->pid, FLAGS_FIELD, line), NULL, 10);
    return pending & 1UL << (SIGKILL - 1) || flags & (PF_EXITING | PF_SIGNALED);
}

static bool tree_is_stopped(pid_t pid) {
    enum { STATE_FIELD = 3 };
    char line[STAT_LINE_BYTES];
    return *read_stat_field(pid, STATE_FIELD, line) == 'T' || any_child(pid, tree_is_stopped);
}

bool process_is_stopped(const struct process *process) {
    return tree_is_stopped(process->pid);
}

static bool kill_one(pid_t pid) {
    return kill(pid, SIGKILL) == 0;
}

void processes_end_all(void) {
    while (any_child(getpid(), kill_one) && wait(NULL) > 0)
        while (waitpid(-1, NULL, WNOHANG) > 0)
            continue;
}

static bool is_there(pid_t pid) {
    return pid > 0;
}

static _Noreturn void stand_in_for(pid_t child, const sigset_t *signals) {
    int status = 0;
    while (waitpid(child, &status, WNOHANG) != child) {
        int arrived = sigwaitinfo(signals, NULL);
        if (arrived > 0 && arrived != SIGCHLD)
            kill(child, arrived);
    }
    if (WIFSIGNALED(status)) {
        (void)signal(WTERMSIG(status), SIG_DFL);
        sigprocmask(SIG_UNBLOCK, signals, NULL);
        (void)raise(WTERMSIG(status));
    }
    _exit(WIFEXITED(status) ? WEXITSTATUS(status) : EXIT_TOOL_FAILED);
}

bool processes_leave_strangers(struct error *error) {
    if (!any_child(getpid(), is_there))
        return true;
    static const int passed_on[] = {SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGUSR1, SIGUSR2, SIGCHLD};
    sigset_t signals, before;
    sigemptyset(&signals);
    for (size_t i = 0; i < COUNT_OF(passed_on); i++)
        sigaddset(&signals, passed_on[i]);
    (void)signal(SIGCHLD, SIG_DFL);
    sigprocmask(SIG_BLOCK, &signals, &before);
    pid_t parent = getpid(), child = fork();
    if (child > 0)
        stand_in_for(child, &signals);
    sigprocmask(SIG_SETMASK, &before, NULL);
    return (child == 0 && prctl(PR_SET_PDEATHSIG, SIGKILL) == 0 && getppid() == parent) ||
           fail_errno(error, "cannot make a process");
}

int wait_status_signal(int wait_status) {
    if (WIFSIGNALED(wait_status))
        return WTERMSIG(wait_status);
    int reported = WEXITSTATUS(wait_status) - SHELL_SIGNAL_BASE;
    return reported > 0 && reported <= SIGSYS ? reported : 0;
}

void wait_status_describe(int wait_status, char *text, size_t text_bytes) {
    if (!WIFSIGNALED(wait_status))
        snprintf(text, text_bytes, "exited with status %d", WEXITSTATUS(wait_status));
    else if (sigabbrev_np(WTERMSIG(wait_status)))
        snprintf(text, text_bytes, "was killed by SIG%s", sigabbrev_np(WTERMSIG(wait_status)));
    else
        snprintf(text, text_bytes, "was killed by signal %d", WTERMSIG(wait_status));
}

static bool is_executable(const char *path) {
    struct stat status;
    if (stat(path, &status) != 0)
        return false;
    errno = EISDIR;
    return !S_ISDIR(status.st_mode) && access(path, X_OK) == 0;
}

bool program_check(const char *name, struct error *error) {
    char path[PATH_MAX];
    return program_find(name, path, error);
}

bool program_find(const char *name, char path[PATH_MAX], struct error *error) {
    set_text(path, PATH_MAX, name);
    if (strchr(name, '/'))
        return is_executable(name) || fail_errno(error, "cannot run %s", name);
    const char *search = getenv("PATH");
    char *directories = copy_text(search ? search : "/bin:/usr/bin");
    bool found = false;
    for (char *rest = directories, *directory; !found && (directory = strsep(&rest, ":"));) {
        snprintf(path, PATH_MAX, "%s/%s", *directory ? directory : ".", name);
        found = is_executable(path);
    }
    free(directories);
    return found || fail(error, "cannot run %s: no such command in PATH", name);
}

bool program_beside(const char *name, char path[PATH_MAX], struct error *error) {
    char own[PATH_MAX];
    if (!realpath("/proc/self/exe", own))
        return fail_errno(error, "cannot find where reknit is installed");
    snprintf(path, PATH_MAX, "%.*s/%s", (int)(strrchr(own, '/') - own), own, name);
    return program_check(path, error);
}
