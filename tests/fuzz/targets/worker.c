/* A worker's core, with a trainer that carries out every task at once. */
#include <stdlib.h>

#include "services/worker/core.h"
#include "tests/fuzz/script.h"

/* PREPARE is the reducer's note in the arena, and MEET takes a motion as the trainer's. */
enum door { REDUCER, PREPARE, DISCONNECT, LEAVE, MEET, DOOR_COUNT };
enum { OWN_ID = 11, SOUND_IMAGE_BYTES = 64 };

static struct arena_notes notes;

static void send_message(void *context, const Message *message, struct block *image) {
    (void)image;
    overhear_port(context, message);
}

static void halt(void *context, Report *report) {
    (void)context, (void)report;
}

static void planned(void *context, const Plan *plan, const struct assignment *assignment,
                    const struct hand *hands) {
    (void)context, (void)plan;
    uint64_t dealt = 0;
    for (uint32_t rank = 0; rank < assignment->workers; rank++)
        dealt += hands[rank].shares;
    assert(assignment->rank < assignment->workers && dealt == assignment->shares);
}

static bool is_quiet(void *context) {
    (void)context;
    return true;
}

static void carry_out(struct worker_core *core, const struct task *task) {
    if (task->kind == TASK_ADOPT) {
        assignment_release(task->assignment);
        free(task->assignment);
    } else if (task->kind == TASK_IMPORT) {
        worker_take_image(core, task, task->image->bytes == SOUND_IMAGE_BYTES ? NULL : "damaged");
        block_drop(task->image);
    } else if (task->kind == TASK_COMPUTE) {
        worker_computed(core);
    } else if (task->kind == TASK_OFFER) {
        worker_offer(core, task->generation, task->stamp.step + 1, 1);
    }
}

static void meet(struct attendance *attendance, const Message *message) {
    if (message->body_case != MESSAGE__BODY_MOTION || attendance_is_waiting(attendance))
        return;
    reknit_meeting last;
    attendance_outcome(attendance, &last, &(struct error){""});
    assert(last.rank < (int)last.count);
    attendance_bring(attendance, wire_copy(message->motion), message->step);
}

/* A worker makes room for all that minutes announce, and libFuzzer takes that for a fault. */
static void announce_less(const Minutes *minutes) {
    for (size_t i = 0; i < minutes->n_motions; i++)
        if (minutes->motions[i]->total_bytes < GIB)
            minutes->motions[i]->total_bytes %= 2 * MIB;
}

static void take(void *core, unsigned door, struct parcel *parcel, uint64_t now_ms) {
    const Message *message = parcel->message;
    struct block *image = parcel->payload_bytes ? block_new(parcel->payload_bytes) : NULL;
    if (message->body_case == MESSAGE__BODY_MINUTES)
        announce_less(message->minutes);
    if (door % DOOR_COUNT == REDUCER) {
        worker_receive(core, message, image);
    } else if (door % DOOR_COUNT == PREPARE) {
        notes.prepared_step = message->step;
        notes.prepared_generation = message->generation;
    } else if (door % DOOR_COUNT == DISCONNECT) {
        worker_disconnected(core);
    } else if (door % DOOR_COUNT == LEAVE) {
        worker_leave(core);
    } else {
        meet(worker_attendance(core), message);
    }
    block_drop(image);
    parcel->release(parcel);
    for (struct task task; (task = worker_next(core)).kind != TASK_WAIT && task.kind != TASK_END;)
        carry_out(core, &task);
    worker_pulse(core, now_ms);
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t byte_count) {
    const struct worker_ports ports = {.send = send_message,
                                       .halt = halt,
                                       .planned = planned,
                                       .direct = overhear_port,
                                       .is_quiet = is_quiet};
    const struct worker_setup setup = {.id = OWN_ID,
                                       .name = "worker",
                                       .compute = "",
                                       .gpu = "",
                                       .settings = toy_settings(),
                                       .notes = &notes};
    notes = (struct arena_notes){0};
    struct worker_core *core = worker_new(&ports, &setup);
    script_play(bytes, byte_count, take, core);
    worker_free(core);
    return 0;
}

static Order *busy_order(void) {
    static Order order;
    order =
        *PART(Order, order, .deputy = OWN_ID, .audit_bytes = 8, .export = true, .evaluate = true);
    return &order;
}

static void seed_swap(uint64_t generation, struct stamp start, bool joiner) {
    seed_turn(REDUCER, WIRE(SWAP, swap, PART(Swap, swap, .model_digest = 0), generation, 0), 0);
    seed_expect(MESSAGE__BODY_REPORT);
    Member *members[] = {PART(Member, member, .id = OWN_ID, .name = "worker", .joiner = joiner),
                         PART(Member, member, .id = OWN_ID + 1, .name = "other")};
    Host *host = PART(Host, host, .id = 1, .members = members, .n_members = COUNT_OF(members));
    Plan *plan =
        PART(Plan, plan, .start = STAMP_PART(start), .settings = TOY_SETTINGS, .hosts = &host,
             .n_hosts = 1, .order = busy_order(), .ready_order = TOY_READY_ORDER);
    seed_turn(REDUCER, WIRE(PLAN, plan, plan, generation, start.step + 1), 0);
}

static void seed_meetings(void) {
    seed_swap(GENERATION(1), (struct stamp){0}, false);
    Occasion *at = PART(Occasion, occasion, .stage = STAGE__COMMITTING);
    Motion *motions[] = {
        PART(Motion, motion, .occasion = at, .worker = OWN_ID, .data = {2, (uint8_t *)"ab"},
             .total_bytes = 2),
        PART(Motion, motion, .occasion = at, .worker = OWN_ID + 1, .total_bytes = 0)};
    seed_turn(MEET, WIRE(MOTION, motion, motions[0], 0, 0), 0);
    seed_expect(MESSAGE__BODY_MOTION);
    Minutes *minutes = PART(Minutes, minutes, .occasion = at, .held_in = GENERATION(1),
                            .motions = motions, .n_motions = COUNT_OF(motions));
    seed_turn(REDUCER, WIRE(MINUTES, minutes, minutes, GENERATION(1), 0), 0);
    seed_turn(REDUCER, WIRE(CALL, call, at, GENERATION(1), 0), 0);
    seed_expect(MESSAGE__BODY_MINUTES);

    motions[0]->stance = STANCE__FINISHES;
    seed_turn(REDUCER, WIRE(SWAP, swap, PART(Swap, swap, .model_digest = 0), GENERATION(2), 0), 0);
    seed_turn(MEET, WIRE(MOTION, motion, motions[0], 0, 0), 0);
    seed_turn(REDUCER, WIRE(ADJOURN, adjourn, PART(Stamp, stamp, .step = 0), GENERATION(2), 0), 0);
    seed_expect(MESSAGE__BODY_MOTION);
    seed_finish();
}

void make_seeds(void) {
    seed_meetings();

    seed_swap(GENERATION(1), (struct stamp){0}, false);
    seed_turn(REDUCER, WIRE(LAUNCH, launch, PART(Launch, launch, .buckets = 1), GENERATION(1), 1),
              0);
    const Message *commit = WIRE(COMMIT, commit, busy_order(), GENERATION(1), 1);
    seed_turn(PREPARE, commit, 0);
    seed_turn(REDUCER, commit, 0);
    seed_expect(MESSAGE__BODY_OFFER);

    const struct stamp start = {GENERATION(2), 5};
    seed_swap(GENERATION(3), start, true);
    seed_turn(REDUCER, WIRE(IMAGE, image, STAMP_PART(start), GENERATION(3), 6), SOUND_IMAGE_BYTES);
    seed_expect(MESSAGE__BODY_OFFER);
    seed_turn(REDUCER, WIRE(END, end, PART(End, end, .reason = "done"), GENERATION(3), 6), 0);
    seed_finish();
}
