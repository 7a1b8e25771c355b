/* The membership core, with two hosts, the buffers service and a command line. */
#include "services/membership/core.h"
#include "tests/fuzz/script.h"

/* The first few are routes. The others ignore the message's body; LOSE takes its step as a route.
 */
enum door { STOP, FIRST_HOST, SECOND_HOST, BUFFERS, COMMAND_LINE, LOSE, DOOR_COUNT };

/* The run directory. Zeroed, it has no checkpoint. */
static struct image_label checkpoint;
static struct stamp last_commit;

static bool claim_generation(void *context, uint64_t number, struct error *error) {
    (void)context, (void)number, (void)error;
    return true;
}

static void record_commit(void *context, struct stamp stamp, const Prepared *prepared) {
    (void)context;
    for (size_t i = 0; i < prepared->n_metrics; i++)
        wire_free(wire_copy(prepared->metrics[i]));
    last_commit = stamp;
}

static void record_resume(void *context, struct stamp stamp, uint64_t steps_lost) {
    (void)context, (void)stamp, (void)steps_lost;
}

static void record(void *context, const char *event, json_t *fields) {
    (void)context;
    assert_one_line(event);
    json_decref(fields);
}

static bool has_commit(void *context, struct stamp stamp) {
    (void)context;
    return stamp_equal(stamp, last_commit);
}

static bool summarize(void *context, const struct summary *summary, struct error *error) {
    (void)context, (void)error;
    for (size_t i = 0; i < summary->number_count; i++)
        wire_free(wire_copy(summary->numbers[i]));
    return true;
}

static const struct image_label *best_checkpoint(void *context) {
    (void)context;
    return checkpoint.stamp.step ? &checkpoint : NULL;
}

static bool checkpoints_agree(void *context, const struct image_label *ours, struct error *error) {
    return !best_checkpoint(context) || image_label_agrees(ours, &checkpoint, error);
}

static bool adopt_checkpoint(void *context, const struct image_label *label, uint64_t keep,
                             struct error *error) {
    (void)context, (void)keep, (void)error;
    checkpoint = *label;
    return true;
}

static void abandon_checkpoint(void *context, struct stamp stamp) {
    (void)context, (void)stamp;
}

static void discard_checkpoint(void *context, struct stamp stamp, const char *cause) {
    (void)context, (void)stamp, (void)cause;
    checkpoint = (struct image_label){0};
}

static json_t *load_document(void *context, const char *file_name) {
    (void)context, (void)file_name;
    return NULL;
}

static void store_document(void *context, const char *file_name, const json_t *document) {
    (void)context, (void)file_name, (void)document;
}

static void take(void *core, unsigned door, struct parcel *parcel, uint64_t now_ms) {
    if (door % DOOR_COUNT == STOP)
        membership_stop(core, now_ms);
    else if (door % DOOR_COUNT == LOSE)
        membership_route_lost(core, parcel->message->step, now_ms);
    else
        membership_receive(core, door % DOOR_COUNT, parcel->message, now_ms);
    parcel->release(parcel);
    membership_tick(core, now_ms);
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t byte_count) {
    const struct membership_ports ports = {NULL,
                                           overhear_route,
                                           overhear_port,
                                           claim_generation,
                                           record_commit,
                                           record_resume,
                                           record,
                                           has_commit,
                                           summarize,
                                           best_checkpoint,
                                           checkpoints_agree,
                                           adopt_checkpoint,
                                           abandon_checkpoint,
                                           discard_checkpoint,
                                           load_document,
                                           store_document};
    const struct membership_setup setup = {.settings = toy_settings(), .tag = SCRIPT_TAG};
    checkpoint = (struct image_label){0};
    last_commit = (struct stamp){0};
    struct membership *core = membership_new(&ports, &setup, SCRIPT_START_MS);
    script_play(bytes, byte_count, take, core);
    membership_free(core);
    return 0;
}

/* ---- Seeds. A service's id is its door, and so is that of a host's one worker. */

static void seed_heartbeat(enum door door, enum door unheard) {
    Heartbeat *card = PART(Heartbeat, heartbeat, .id = door, .name = "peer",
                           .is_buffers = door == BUFFERS, .keeps_checkpoints = door == FIRST_HOST,
                           .unheard = &(uint64_t){unheard}, .n_unheard = 1);
    seed_turn(door, WIRE(HEARTBEAT, heartbeat, card, 0, 0), 0);
}

static void seed_report(enum door host, uint64_t generation, struct stamp stamp, char *gpu) {
    Model *model = toy_model();
    Occasion *prologue = PART(Occasion, occasion, .step = 0);
    Sitting *sitting = PART(Sitting, sitting, .first = prologue, .last = prologue, .held_in = 1);
    Report *worker = PART(
        Report, report, .prologue_sittings = &sitting, .n_prologue_sittings = 1,
        .step_sittings = &sitting, .n_step_sittings = 1, .id = host, .name = "worker", .gpu = gpu,
        .has_nccl = true, .stamp = STAMP_PART(stamp), .prepared = STAMP_PART(stamp),
        .model_digest = model_digest(model), .bad_image = PART(Stamp, stamp, .step = 0));
    Crash *crash = PART(Crash, crash, .step = 0);
    HostReport *report =
        PART(HostReport, host_report, .workers = &worker, .n_workers = 1, .models = &model,
             .n_models = 1, .crashes = &crash, .n_crashes = 1, .settings = TOY_SETTINGS);
    seed_turn(host, WIRE(HOST_REPORT, host_report, report, generation, 0), 0);
}

static void seed_plan(uint64_t generation, struct stamp stamp, char *gpu) {
    seed_report(FIRST_HOST, generation, stamp, gpu);
    seed_report(SECOND_HOST, generation, stamp, gpu);
    seed_expect(MESSAGE__BODY_PLAN);
}

static void seed_commit(uint64_t generation, uint64_t step) {
    Number *loss = PART(Number, number, .name = "loss", .value = 1);
    Prepared *prepared = PART(Prepared, prepared, .metrics = &loss, .n_metrics = 1);
    for (enum door host = FIRST_HOST; host <= SECOND_HOST; host++)
        seed_turn(host, WIRE(PREPARED, prepared, prepared, generation, step), 0);
    seed_expect(MESSAGE__BODY_COMMIT);
}

static void seed_checkpoint(struct stamp stamp) {
    Number *accuracy = PART(Number, number, .name = "accuracy", .value = 1);
    for (enum door host = FIRST_HOST; host <= SECOND_HOST; host++) {
        Audit *audit = PART(Audit, audit, .worker = host, .hashes = (uint64_t[]){1, 2, 3},
                            .n_hashes = 3, .summary = &accuracy, .n_summary = 1);
        seed_turn(host, WIRE(AUDIT, audit, audit, stamp.generation, stamp.step + 1), 0);
    }
    Saved *saved = PART(Saved, saved, .stamp = STAMP_PART(stamp));
    seed_turn(FIRST_HOST, WIRE(SAVED, saved, saved, stamp.generation, stamp.step), 0);
}

/* Returns the stamp of the first commit. */
static struct stamp seed_start(char *gpu) {
    for (enum door door = BUFFERS; door >= FIRST_HOST; door--)
        seed_heartbeat(door, STOP);
    seed_report(SECOND_HOST, GENERATION(1), (struct stamp){0}, gpu);
    seed_plan(GENERATION(2), (struct stamp){0}, gpu);
    seed_commit(GENERATION(2), 1);
    return (struct stamp){GENERATION(2), 1};
}

static void seed_motion(enum door host, struct stamp stamp, uint64_t number, Stance stance) {
    Number *accuracy = PART(Number, number, .name = "accuracy", .value = 1);
    Occasion *at =
        PART(Occasion, occasion, .step = stamp.step, .stage = STAGE__UPDATING, .number = number);
    Motion *motion = PART(Motion, motion, .occasion = at, .worker = host, .stance = stance,
                          .summary = &accuracy, .n_summary = 1);
    seed_turn(host, WIRE(MOTION, motion, motion, stamp.generation, 0), 0);
}

static void seed_meetings(void) {
    struct stamp first = seed_start("");
    seed_motion(FIRST_HOST, first, 0, STANCE__ATTENDS);
    seed_expect(MESSAGE__BODY_CALL);
    seed_motion(SECOND_HOST, first, 0, STANCE__ATTENDS);
    seed_expect(MESSAGE__BODY_MINUTES);

    seed_motion(FIRST_HOST, first, 0, STANCE__ATTENDS);
    Minutes *kept =
        PART(Minutes, minutes,
             .occasion = PART(Occasion, occasion, .step = first.step, .stage = STAGE__UPDATING));
    seed_turn(SECOND_HOST, WIRE(MINUTES, minutes, kept, first.generation, 0), 0);
    seed_expect(MESSAGE__BODY_MINUTES);

    for (enum door host = FIRST_HOST; host <= SECOND_HOST; host++)
        seed_motion(host, first, 1, STANCE__FINISHES);
    seed_expect(MESSAGE__BODY_SWAP);
    seed_plan(GENERATION(3), first, "");
    seed_finish();
}

void make_seeds(void) {
    seed_meetings();

    struct stamp first = seed_start("");
    seed_checkpoint(first);
    seed_commit(first.generation, 2);
    seed_checkpoint((struct stamp){first.generation, 2});
    seed_expect(MESSAGE__BODY_END);
    seed_finish();

    seed_start("GPU-1");
    Reload *reload = PART(Reload, reload, .settings = TOY_SETTINGS);
    seed_turn(COMMAND_LINE, WIRE(RELOAD, reload, reload, 0, 0), 0);
    seed_turn(FIRST_HOST, WIRE(READY_ORDER, ready_order, TOY_READY_ORDER, first.generation, 2), 0);
    GroupId *group = PART(GroupId, group_id, .id = {2, (uint8_t *)"id"});
    seed_turn(FIRST_HOST, WIRE(GROUP_ID, group_id, group, first.generation, 2), 0);
    Saved *failed = PART(Saved, saved, .stamp = STAMP_PART(first), .failure = "no memory");
    seed_turn(FIRST_HOST, WIRE(NO_IMAGE, no_image, failed, first.generation, 2), 0);
    seed_plan(GENERATION(3), first, "GPU-1");
    seed_heartbeat(SECOND_HOST, FIRST_HOST);
    seed_plan(GENERATION(4), first, "GPU-1");
    seed_turn(LOSE, WIRE(FETCH, fetch, SIGNAL_PART, 0, FIRST_HOST), 0);
    seed_report(SECOND_HOST, GENERATION(5), first, "GPU-1");
    seed_finish();
}
