/* The files through which a supervisor makes its run known to the other commands. */
#ifndef REKNIT_COMMAND_RUN_DIRECTORY_H
#define REKNIT_COMMAND_RUN_DIRECTORY_H

#include <jansson.h>
#include <limits.h>

#include "common/base/error.h"

#define RECORD_FILE "run.json"          /* how the run was started */
#define PROCESSES_FILE "processes.json" /* [{role, name, pid}] */
#define OUTCOME_FILE "outcome.json"     /* {status, reason} of the last run that exited */
#define RELOADS_FILE "reloads.json"     /* the overrides of the reloads that succeeded */

enum { RECORD_FORMAT = 1 };

/* A directory that this process has locked. */
struct run_directory {
    char path[PATH_MAX];        /* absolute */
    char secret_file[PATH_MAX]; /* absolute */
    int lock;
    int secret; /* a copy in memory, for services to inherit */
    json_t *record;
};

/* A new, empty one under runs/, named after the job and the time. */
bool run_directory_make_fresh(const char *job_name, char path[PATH_MAX], struct error *error);

/* Makes and locks it. With an empty `secret_file` it gets a secret of its own. Close it whether or
 * not this succeeds. */
bool run_directory_open(struct run_directory *directory, const char *path, const char *secret_file,
                        struct error *error);
void run_directory_close(struct run_directory *directory);
/* Takes the record and writes it. */
bool run_directory_record(struct run_directory *directory, json_t *record, struct error *error);
/* If the directory has been deleted, makes it again with its lock, secret and record. */
bool run_directory_restore(struct run_directory *directory, struct error *error);
/* Opens logs/NAME.log to append to and to read. -1 on failure. */
int run_directory_log(const struct run_directory *directory, const char *name, struct error *error);
/* True while a process holds a request from run_request_stop. */
bool run_directory_has_stop_request(const struct run_directory *directory);
/* Records the run's exit status for run_outcome_load. */
void run_directory_store_outcome(const struct run_directory *directory, enum exit_status status,
                                 const struct error *reason);

/* Asks the run in `path` to stop, for as long as the returned descriptor is open. Returns -1 if no
 * run is live there. The request is a lock, so it needs no free space and no process ID, reaches a
 * run in another container or on another machine, and cannot outlive the caller. */
int run_request_stop(const char *path, struct error *error);

/* These take no lock. */

/* Returns the exit status of the last run in `path`, and sets `reason`. */
enum exit_status run_outcome_load(const char *path, struct error *reason);
/* True if a supervisor lives there. */
bool run_is_live(const char *path);
/* NULL if there is none, or it is of another format. */
json_t *run_record_load(const char *path, struct error *error);
/* NULL if the file is missing or no JSON. */
json_t *run_file_load(const char *path, const char *name);
/* A reader sees the old value or the new. Nothing is synced: it means nothing after a crash. */
bool run_file_store(const char *path, const char *name, const json_t *value, struct error *error);

/* Relative to the working directory. Links stay as they are, as they may be pointed elsewhere. */
bool path_make_absolute(const char *path, char absolute[PATH_MAX], struct error *error);

#endif
