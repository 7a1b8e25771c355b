/* What stage.c, cues.c and strikes.c share. */
#ifndef REKNIT_DRILL_BACKSTAGE_H
#define REKNIT_DRILL_BACKSTAGE_H

#include <sys/queue.h>

#include "common/io/fault_point.h"
#include "services/drill/cast.h"
#include "services/drill/relay.h"
#include "services/drill/stage.h"

/* A process that waits at a fault point. */
struct caller {
    LIST_ENTRY(caller) entry;
    struct stage *stage;
    int socket;
    pid_t pid;
    struct watch *watch; /* until the call has been read */
    struct point_call call;
    uint32_t answer;
    uint64_t answer_ms; /* when it may go on */
};

/* When a fault is next due. */
struct cue {
    uint64_t fired, first_fired_ms;
    uint64_t step, offset_ms;
};

struct stage {
    const struct production *production;
    const struct scenario *scenario;
    struct performance *performance;
    struct loop *loop;
    struct board *board;
    struct relay *relay; /* NULL unless a fault needs it */
    struct cast cast;
    LIST_HEAD(, caller) callers;
    int desk;
    struct watch *desk_watch;

    char reknit[PATH_MAX], job_file[PATH_MAX];
    struct output output;
    struct process run;       /* pid 0 once it has exited */
    uint64_t first_commit_ms; /* or 0 */
    struct cue cues[MAX_FAULTS];
    bool has_failed;
    struct error error;
};

/* stage.c. A failure in these ends the performance. */
void stage_start_run(struct stage *stage);
void stage_start_joiner(struct stage *stage, struct process *process);
void stage_start_reload(struct stage *stage, struct process *process, const char *assignment);
void stage_kill_everything(struct stage *stage);

/* cues.c: when faults fire. */
void cues_begin(struct stage *stage);
void cues_hear(struct stage *stage, struct caller *caller);
void cues_tick(struct stage *stage, uint64_t now_ms);

/* strikes.c: what faults do. `witness` is who reached the point; it and `caller` may be NULL. */

/* False if the fault has nothing to strike just now. `*victim` stays NULL if it takes no target. */
bool strike_aim(const struct stage *stage, const struct fault *fault, struct actor *witness,
                struct actor **victim);
void strike_deal(struct stage *stage, size_t fault_index, struct actor *victim,
                 struct caller *caller);
/* Lets the strikes that last do their part to a caller. */
void strikes_hear(struct stage *stage, struct caller *caller, struct actor *actor);
void strikes_tick(struct stage *stage, uint64_t now_ms);
void strikes_note_exit(struct stage *stage, pid_t pid, int wait_status);

#endif
