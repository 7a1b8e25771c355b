/* A whole job in one thread: the real cores and the real library, folding real bytes, with a seed
 * choosing the job, every delay and every fault. Only sockets, files and the clock are stand-ins.
 */
#ifndef REKNIT_SIM_H
#define REKNIT_SIM_H

#include <jansson.h>

#include "common/base/block.h"
#include "common/model/image.h"
#include "services/worker/reknit.h"
#include "tests/support/random.h"

enum { LEASE_MS = 100, STALL_MS = 300, MAX_SIM_STEPS = 8, MAX_SIM_COMMITS = 1024 };
#define MS ((uint64_t)1000) /* the simulator counts microseconds */

enum role { MEMBERSHIP, BUFFERS, REDUCER, WORKER };

struct process {
    enum role role;
    uint32_t machine; /* 0 runs membership and buffers; each host has one of its own */
    uint32_t index;   /* among all processes, which is also its address */
    uint64_t id, started_us, tick_us;
    bool alive, frozen;
    bool is_blocked; /* on storage: like frozen, but it sends heartbeats */
    bool is_draining;
    bool has_lease; /* membership has received a heartbeat from it */
    int fuse; /* if positive, it dies after this many more effects, halfway through an event */
    bool blown, is_turned_away; /* the latter is not replaced */
    void *core;
    struct connection *uplink;  /* to membership, or from a worker to its reducer */
    struct connection **dialed; /* by the index of the process */
    size_t dialed_capacity;
    struct trainer *trainer;
    struct agenda *agenda;
    enum exit_kind { DIED, EXITED_SUCCESSFULLY, REQUESTED_RESTART } exit_kind;
    /* Only with fixed ranks. A replacement has the name of its predecessor. */
    uint32_t name_index;
    uint64_t attempt;
    int rank;
    uint64_t leaving_generation; /* in which a worker has last reported that it is leaving */
    bool has_called_finish;
    bool is_stopping; /* membership */
    const struct attempt *rank_assignment;

    struct stamp loading_stamp; /* of the checkpoint that a reducer last began to read */
    struct save {
        struct save *next;
        struct block *image;
        struct stamp stamp;
    } * saves; /* that a reducer has begun */
};

/* Ids are random but for their low half. */
static inline uint32_t index_of_id(uint64_t id) {
    return (uint32_t)id;
}

struct machine {
    struct process *reducer;
    uint32_t first_reducer_index; /* which names all its reducers; 0 until one has been started */
    bool keeps_checkpoints;
};

/* What trainers do besides their steps. All of it is 0 in a plain job. */
struct script {
    bool meets, is_per_worker, has_fixed_ranks;
    unsigned features;
    uint64_t finish_step; /* after which they end early */
    bool finishes_in_share;
    bool saves_faults; /* for the commit of the last step, or of the one after which they end */
    enum { SOUND, ADDS_A_MEETING, SKIPS_A_MEETING, HAS_OTHER_PURPOSE, FINISHES_ALONE } quirk;
    uint32_t quirky; /* the index of the process that has it */
};

struct world {
    uint64_t seed, random, now_us;
    bool verbose;
    struct settings settings;
    char *settings_text;
    bool has_values, unseeded; /* whether the model has buffers, and workers start alike */
    bool turns_non_finite;     /* some updates put a NaN in a parameter */
    bool has_echoes;           /* of earlier generations, on every connection */
    bool membership_is_busy;   /* it takes many events between two ticks, as a real one may */

    struct script script;
    /* In all but the first, faults are of one kind, for which a stronger invariant holds. */
    enum { ANY_FAULTS, SERVICE_FAULTS, LATE_SURVIVORS, STORAGE_FAULTS } fault_mode;

    struct process **processes;
    size_t process_count, process_capacity;
    struct process *membership, *running;
    struct machine machines[MAX_HOSTS + 1];
    uint32_t machine_count;
    struct queue *queue;

    bool may_lose_newcomer; /* one without a lease gets no heartbeat during a block, and redials */
    bool is_disk_full;      /* for the rest of the job */
    uint32_t failed_save_count;
    uint32_t slow_operation_count; /* that are still to come */
    uint32_t faults_left;
    uint64_t messages_until_fault, fault_spacing, quiet_since_us;
    bool finished, was_asked_to_stop, has_lost_files;
    bool has_begun, anyone_was_away; /* as in an agenda */

    struct {
        uint32_t drained_host_count;
        bool has_absent_host; /* for longer than workers.start_timeout */
        bool has_frozen_rank; /* for good */
        bool has_lost_rank, has_lost_reducer;
    } ranks;

    uint64_t events, messages, faults, swaps, pause_count;
};

extern struct world world;

/* A process is named by this number. A reducer has the name of the one that it replaces. */
static inline uint32_t get_name_index(const struct process *process) {
    if (process->name_index)
        return process->name_index;
    return process->role == REDUCER ? world.machines[process->machine].first_reducer_index
                                    : process->index;
}

static inline uint64_t draw(uint64_t bound) {
    return random_below(&world.random, bound);
}

static inline bool one_in(uint64_t odds) {
    return draw(odds) == 0;
}

static inline uint64_t now_ms(void) {
    return world.now_us / MS;
}

_Noreturn void violation(const char *format, ...) PRINTF_LIKE(1, 2);
void trace(const char *format, ...) PRINTF_LIKE(1, 2);

/* events.c */
typedef void action(void *subject);
/* With a process, the action is dropped if that dies, and waits while it is frozen. */
void schedule(uint64_t delay_us, struct process *process, action *act, void *subject);
bool run_next_event(void);
void release_held_events(struct process *process);
void clear_events(void);

/* processes.c: the supervisors. */
struct process *start_process(enum role role, uint32_t machine);
void start_host(uint32_t machine, uint64_t workers);
void kill_process(struct process *process);
/* What a process does after any event. It may be dead on return. */
void attend(struct process *process);
/* False once the process's fuse has blown: the effect does not happen. */
bool take_effect(struct process *process);
void tell_supervisor(void *process, const Message *message);
void clear_processes(void);

/* network.c */
struct connection *dial(struct process *from, struct process *to); /* NULL `to`: wait for one */
void connect_waiting(struct process *listener);
void hang_up(struct connection *connection, struct process *closer);
void send_on(struct connection *connection, struct process *from, const Message *message,
             const struct slice *payload, struct block *const *blocks, size_t block_count);
struct connection *connection_of_route(uint64_t route);
uint64_t route_of(const struct connection *connection);
void break_connections_of(struct process *process);
void reset_some_connection(void);
void block_path(uint32_t from_machine, uint32_t to_machine, uint64_t for_us);
void clear_network(void);

/* What the network tells a process. */
struct arrival {
    enum { CONNECTED, ACCEPTED, MESSAGE, LOST } kind;
    struct connection *connection;
    struct process *sender;
    struct parcel *parcel; /* the receiver's to release */
    struct block *blocks[2];
};

/* What differs between roles. */
struct behaviour {
    void (*start)(struct process *);
    void (*arrive)(struct process *, const struct arrival *);
    uint64_t (*tick)(struct process *); /* returns the next deadline in milliseconds */
    void (*stop)(struct process *);
};
extern const struct behaviour membership_behaviour, buffers_behaviour, reducer_behaviour,
    worker_behaviour;
const struct behaviour *behaviour_of(const struct process *process);

/* membership.c */
void request_reload(const struct settings *settings);
void request_stop(void);

/* disk.c: the run directory. */
void disk_save(struct block *image, struct stamp stamp);
struct block *disk_open(uint64_t step);
const struct image_label *disk_best(void);
bool disk_adopt(const struct image_label *label, uint64_t keep);
void disk_remove(struct stamp stamp, bool temporary);
void disk_remove_all(bool only_temporary);
void disk_damage_best(void);

/* slow_storage.c */
void start_slow_storage(void);
uint64_t draw_storage_latency_us(void); /* 0 unless storage is slow */
void block_on_storage(struct process *membership);

/* history.c: the history, and the invariants about it. */
void history_lose(void);
void history_clear(void);
struct stamp history_now(void);
uint64_t history_ceiling(void);
void history_claim(uint64_t number);
void history_note_swap(uint64_t generation);
void history_note_report(const struct process *host, const Message *report);
void history_note_departure(const char *name); /* a process is named by its index */
void history_add_commit(struct stamp stamp);
void history_add_resume(struct stamp stamp, uint64_t steps_lost);
/* A trainer has called reknit_finish with this state. */
void history_note_finish(struct stamp stamp);
bool history_has_finish(struct stamp stamp);
bool history_is_in_swap(const struct process *worker);
bool history_lists(struct stamp stamp);
bool history_ever_committed(struct stamp stamp);

/* worker.c: the library's agent thread, and the life of its process. */
void worker_ask_to_leave(struct process *worker);

/* trainer.c */
void trainer_start(struct process *worker);
void trainer_wake(struct process *worker, uint64_t delay_us);
void trainer_hang(struct process *worker, uint64_t for_us);
bool trainer_holds(const struct process *worker, struct stamp stamp);

/* agenda.c: a trainer's meetings, and the invariants about them. */
struct agenda *agenda_new(void);
/* The trainer has come to a place at which it may have meetings. */
void agenda_open(struct process *worker, struct stamp stamp, Stage stage);
enum progress { ALL_MET, WAITING, JOB_IS_OVER, MUST_QUIT, MUST_FINISH };
enum progress agenda_advance(struct process *worker);
/* Its trainer has been given another state, and is at the top of its loop again. */
void agenda_note_load(struct process *worker);
void agenda_note_finish(struct process *worker);
/* Whether something has been decided without this worker since it came. */
bool agenda_was_away(const struct process *worker);
/* Everything that membership sends passes here. */
void agendas_note_decision(const Message *message);
/* The workers of this generation must have had the same answers. */
void agendas_compare(void);
/* Whether any of them has called reknit_finish. */
bool agendas_have_finished(void);

/* model.c: the toy that is trained, and what a lone, faultless trainer would make of it. */
enum { WIDE_ELEMENTS = 36, HALF_ELEMENTS = 3, PARAMETER_COUNT = 4 };
enum { TOY_NAN_BITS = 0x7fc12345 };
struct toy {
    float wide[WIDE_ELEMENTS];
    uint16_t half[HALF_ELEMENTS], padding;
    double precise[1];
    float rare[2];
    float mean[2];
    int64_t count, seen;
    uint64_t momentum; /* an extra, from the second step on */
};
struct toy toy_initial(bool other_variant);
void toy_declare(reknit *job, struct toy *toy);
double toy_weight(uint64_t seed);
/* False if the share gives this parameter no gradient. */
bool toy_gradient(const struct toy *toy, uint64_t seed, int parameter, void *gradient);
double toy_forward(struct toy *toy, uint64_t seed); /* changes the buffers; returns the loss */
void toy_backward(struct toy *toy, uint64_t seed);  /* now and then changes one again */
void toy_update(struct toy *toy, int parameter, const void *gradient);
void toy_end_update(struct toy *toy, uint64_t step);
double toy_named_metric(uint64_t seed); /* NaN if the share logs none */
/* In per_worker mode, a share's data is its worker's own. */
uint64_t toy_own_seed(uint64_t worker, uint64_t step);
void oracle_prepare(void);
void oracle_note_plan(const Message *plan);
void oracle_note_commit(struct stamp from, struct stamp to);
void oracle_check(const struct toy *toy, struct stamp stamp, const char *who);
void oracle_check_named_metric(double value, struct stamp stamp);
void oracle_check_image(const struct block *image, const struct image_label *label);
enum { TOY_MEAN = PARAMETER_COUNT, TOY_COUNT, TOY_SEEN, TOY_LOSS };

/* documents.c: membership's JSON files, as its ports. They are lost with the history. */
json_t *documents_load(void *process, const char *file_name);
void documents_store(void *process, const char *file_name, const json_t *document);
void documents_clear(void);

/* reloads.c: the settings of repeated steps. */
void reloads_clear(void);
double reloads_get_next_version(void);
/* The supervisor starts the next membership with these settings. */
void reloads_tell_supervisor(const Reload *reload);
void reloads_record_plan(const Plan *plan);
void reloads_check_commit(uint64_t step);

/* survivors.c: workers that outlive a service, and the invariants about them. */
void survivors_send(uint32_t machine);
void survivors_inject_fault(void);
void survivors_check_plan(const Message *message);
void survivors_check_resume(uint64_t steps_lost);

/* faults.c */
void freeze_process(struct process *process, uint64_t duration_us);
void maybe_inject_fault(void);
void faults_note_commit(uint64_t step);

#endif
