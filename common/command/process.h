/* A child process and all that it starts, as one process group that cannot outlive this process. */
#ifndef REKNIT_COMMAND_PROCESS_H
#define REKNIT_COMMAND_PROCESS_H

#include <limits.h>
#include <sys/types.h>

#include "common/base/error.h"

struct process {
    pid_t pid;  /* also names the group */
    int tether; /* the kernel kills the group when this is closed */
};

struct process_recipe {
    const char *const *arguments; /* NULL-terminated; the first is looked up in PATH */
    const char *const *variables; /* NAME, VALUE, ..., NULL: on top of this process's; or NULL */
    const int *inherited;         /* descriptors that it keeps, under the same numbers */
    size_t inherited_count;
    int output;           /* its standard error */
    int standard_output;  /* 0 if that is `output` too */
    bool receives_sighup; /* otherwise it starts with SIGHUP ignored */
};

/* A shell can leave children to the program that it executes, as in `reknit run > >(tee log)`, and
 * they are not ours to end. If there are any, this returns in a new process, for which the old one
 * waits, passing on its signals and its exit status. Call it before anything else. */
bool processes_leave_strangers(struct error *error);
/* Makes this process the parent of its orphaned descendants, with room for many children. */
void processes_prepare(void);
/* A program that cannot be executed says so in its output and exits with EXIT_BAD_INPUT. */
bool process_start(struct process *process, const struct process_recipe *recipe,
                   struct error *error);
/* For a group that another process has forked, and that holds this end of a pipe: the other end
 * becomes its tether. */
bool process_arm_tether(int read_end, pid_t group);
/* Kills the whole group, without waiting. */
void process_kill(const struct process *process);
/* Kills what is left of a group whose leader has been reaped. */
void process_release(struct process *process);
/* True once every process of the group has been reaped. */
bool process_is_gone(const struct process *process);
/* True if it has begun to exit or has been sent SIGKILL, though it cannot be reaped yet. */
bool process_is_exiting(const struct process *process);
/* True if it, or anything that it started, has been stopped by a signal. */
bool process_is_stopped(const struct process *process);
/* Kills and reaps all descendants, those that left their group too. */
void processes_end_all(void);

/* "was killed by SIGSEGV" or "exited with status 3". */
void wait_status_describe(int wait_status, char *text, size_t text_bytes);
/* The signal that ended a process, also where a shell reports it as 128 + N; or 0. */
int wait_status_signal(int wait_status);

/* Fails, saying why, if process_start could not execute this program. */
bool program_check(const char *name, struct error *error);
/* The same, and says which file that would be. */
bool program_find(const char *name, char path[PATH_MAX], struct error *error);
/* The path of one of reknit's programs, which lie beside this one. */
bool program_beside(const char *name, char path[PATH_MAX], struct error *error);

#endif
