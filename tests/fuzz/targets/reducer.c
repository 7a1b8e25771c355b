/* The reducer core, with two workers of its own and one other host. */
#include <string.h>

#include "common/model/layout.h"
#include "services/reducer/core.h"
#include "tests/fuzz/script.h"

/* From REPLACE_WORKER on, they ignore the message's body. */
enum door {
    MEMBERSHIP,
    FIRST_WORKER,
    SECOND_WORKER,
    DIALED_PEER,
    DIALING_PEER,
    REPLACE_WORKER,
    LOSE_LINK,
    DRAIN,
    DOOR_COUNT
};
enum { OWN_ID = 1, PEER_ID, BUFFERS_ID };
enum { CONTROL_BYTES = 4096, ARENA_BYTES = 3 * 4096, IMAGE_BYTES = 300, MEMORY_BYTES = 1 << 20 };

static char handles[DOOR_COUNT];
static struct queue *queue;
static size_t saves_begun;

static struct block *filled_block(size_t bytes) {
    struct block *block = block_new(bytes);
    memset(block->data, 1, bytes); /* every gradient is present */
    return block;
}

static void to_worker(void *context, void *handle, const Message *message, struct block *image) {
    (void)handle, (void)image;
    overhear_port(context, message);
}

static void dial(void *context, const Host *peer) {
    (void)context, (void)peer;
}

static void hang_up(void *context, uint64_t peer) {
    (void)context, (void)peer;
}

static void to_peer(void *context, uint64_t peer, const Message *message,
                    const struct slice *payload) {
    overhear_route(context, peer, message);
    if (!payload)
        return;
    size_t offset = (const char *)payload->data - payload->block->data;
    assert(offset <= payload->block->bytes && payload->bytes <= payload->block->bytes - offset);
}

static struct block *new_image(void *context, size_t bytes, struct error *error) {
    (void)context;
    error_set(error, "too little memory");
    return bytes <= MEMORY_BYTES ? filled_block(bytes) : NULL;
}

static bool extend_image(struct block *image, size_t *writable_bytes, struct error *error) {
    (void)error;
    *writable_bytes = image->bytes;
    return true;
}

static bool is_loading;
static struct stamp loading_stamp;

static void load_checkpoint(void *context, struct stamp stamp) {
    (void)context;
    is_loading = true;
    loading_stamp = stamp;
}

static void finish_loading(struct reducer *core) {
    struct error error = {""};
    struct block *image = new_image(NULL, loading_stamp.step % 2 ? IMAGE_BYTES : SIZE_MAX, &error);
    is_loading = false;
    reducer_loaded(core, loading_stamp, image, error.text);
    block_drop(image);
}

static void save_checkpoint(void *context, struct block *image, struct stamp stamp) {
    (void)context, (void)image, (void)stamp;
    saves_begun++;
}

static struct queue *gpu_queue(void *context, const char *uuid, struct error *error) {
    (void)context;
    if (!*uuid)
        error_set(error, "no such GPU");
    return *uuid ? queue : NULL;
}

static struct block *map_gpu(void *context, void *handle, size_t bytes, struct error *error) {
    (void)handle;
    struct block *block = new_image(context, bytes, error);
    if (block)
        *error->text = '\0';
    return block;
}

/* A payload stands for memory: the tensors of an Attach, or else an image. */
static void from_worker(struct reducer *core, void *handle, const struct parcel *parcel,
                        uint64_t now_ms) {
    struct block *blocks[2] = {0};
    bool attaches = parcel->message->body_case == MESSAGE__BODY_ATTACH;
    if (parcel->payload_bytes)
        blocks[attaches] = filled_block(parcel->payload_bytes);
    if (attaches)
        blocks[0] = filled_block(CONTROL_BYTES);
    reducer_from_worker(core, handle, parcel->message, blocks, now_ms);
    block_drop(blocks[0]);
    block_drop(blocks[1]);
}

static void act_on(struct reducer *core, enum door door, const struct parcel *parcel,
                   uint64_t now_ms) {
    if (door == MEMBERSHIP) {
        reducer_from_membership(core, parcel->message, now_ms);
    } else if (door == FIRST_WORKER || door == SECOND_WORKER) {
        from_worker(core, &handles[door], parcel, now_ms);
    } else if (door == REPLACE_WORKER) {
        reducer_worker_gone(core, &handles[FIRST_WORKER]);
        reducer_worker_connected(core, &handles[FIRST_WORKER], now_ms);
    } else if (door == LOSE_LINK) {
        reducer_link_lost(core, PEER_ID);
    } else {
        reducer_drain(core);
    }
}

static void take(void *core, unsigned door, struct parcel *parcel, uint64_t now_ms) {
    door %= DOOR_COUNT;
    if (door == DIALED_PEER || door == DIALING_PEER) {
        reducer_from_peer(core, door == DIALING_PEER, parcel, now_ms);
    } else {
        act_on(core, door, parcel, now_ms);
        parcel->release(parcel);
    }
    if (is_loading)
        finish_loading(core);
    while (reducer_work(core))
        ;
    for (; saves_begun; saves_begun--)
        reducer_saved(core, (struct stamp){0}, "");
    reducer_tick(core, now_ms);
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t byte_count) {
    const struct reducer_ports ports = {.to_membership = overhear_port,
                                        .redial_membership = ignore_port,
                                        .tell_supervisor = overhear_port,
                                        .to_worker = to_worker,
                                        .dial = dial,
                                        .hang_up = hang_up,
                                        .to_peer = to_peer,
                                        .answer = overhear_route,
                                        .new_image = new_image,
                                        .extend_image = extend_image,
                                        .load_checkpoint = load_checkpoint,
                                        .save_checkpoint = save_checkpoint,
                                        .gpu_queue = gpu_queue,
                                        .map_gpu = map_gpu};
    struct device *host = device_open_host(1);
    queue = host->ops->queue_new(host, &(struct error){""});
    const struct reducer_setup setup = {OWN_ID, "host", ":1",           "",
                                        true,   false,  toy_settings(), queue};
    struct reducer *core = reducer_new(&ports, &setup, SCRIPT_START_MS);
    reducer_worker_connected(core, &handles[FIRST_WORKER], SCRIPT_START_MS);
    reducer_worker_connected(core, &handles[SECOND_WORKER], SCRIPT_START_MS);
    script_play(bytes, byte_count, take, core);
    reducer_free(core);
    queue->ops->free(queue);
    host->ops->close(host);
    return 0;
}

/* ---- Seeds. A worker's id is its door. The plan starts after step 1. */

#define START ((struct stamp){GENERATION(1), 1})
#define IN_STEP(CASE, field, body) WIRE(CASE, field, body, GENERATION(2), START.step + 1)

static void seed_attaches(void) {
    for (enum door worker = FIRST_WORKER; worker <= SECOND_WORKER; worker++) {
        Attach *card = PART(Attach, attach, .id = worker, .name = "worker", .model = toy_model(),
                            .max_shares = 2, .gpu = "GPU-1", .device_bytes = ARENA_BYTES);
        seed_turn(worker, WIRE(ATTACH, attach, card, 0, 0), ARENA_BYTES);
    }
}

static void seed_reports(uint64_t generation) {
    seed_turn(MEMBERSHIP, WIRE(SWAP, swap, PART(Swap, swap, .model_digest = 0), generation, 0), 0);
    for (enum door worker = FIRST_WORKER; worker <= SECOND_WORKER; worker++) {
        Report *report = PART(Report, report, .id = worker, .stamp = STAMP_PART(START));
        seed_turn(worker, WIRE(REPORT, report, report, generation, 0), 0);
    }
    seed_expect(MESSAGE__BODY_HOST_REPORT);
}

/* With a `peer` of 0 there is no other host. */
static void seed_plan(uint64_t generation, Path path, uint64_t peer, bool joiners) {
    seed_reports(generation);
    Member *ours[] = {PART(Member, member, .id = FIRST_WORKER),
                      PART(Member, member, .id = SECOND_WORKER, .joiner = joiners)};
    Member *theirs = PART(Member, member, .id = DOOR_COUNT, .joiner = joiners);
    Host *hosts[] = {PART(Host, host, .id = OWN_ID, .members = ours, .n_members = COUNT_OF(ours)),
                     PART(Host, host, .id = peer, .members = &theirs, .n_members = 1)};
    Plan *plan = PART(Plan, plan, .start = STAMP_PART(START), .settings = TOY_SETTINGS,
                      .hosts = hosts, .n_hosts = peer ? 2 : 1, .ready_order = TOY_READY_ORDER,
                      .buffers = PART(Host, host, .id = BUFFERS_ID), .keeper = OWN_ID, .path = path,
                      .order = PART(Order, order, .export = true, .checkpoint = true),
                      .model = toy_model(), .model_digest = model_digest(toy_model()));
    seed_turn(MEMBERSHIP, WIRE(PLAN, plan, plan, generation, START.step + 1), 0);
}

static void seed_from_both_workers(const Message *message) {
    seed_turn(FIRST_WORKER, message, 0);
    seed_turn(SECOND_WORKER, message, 0);
}

static void seed_offers(void) {
    seed_from_both_workers(IN_STEP(OFFER, offer, PART(Offer, offer, .buckets = 2)));
    seed_expect(MESSAGE__BODY_FETCH);
}

/* Chunk 0 is the bias, and the others are the weight. We own the even ones. */
static void seed_exchange(void) {
    const ProtobufCBinaryData present = {1, (uint8_t[]){1}};
    const size_t chunk_bytes[] = {LAYOUT_GRAIN * 2, 128, 128};
    for (uint32_t chunk = 0; chunk < COUNT_OF(chunk_bytes); chunk++) {
        Contribution *node = PART(Contribution, contribution, .host = 1, .chunk = chunk, .share = 3,
                                  .weight = 1, .leaf = true, .present = present);
        Sum *sum = PART(Sum, sum, .chunk = chunk, .weight = 4, .present = present);
        seed_turn(DIALING_PEER,
                  chunk % 2 ? IN_STEP(SUM, sum, sum) : IN_STEP(CONTRIBUTION, contribution, node),
                  chunk_bytes[chunk]);
    }
}

static void seed_commit(void) {
    const ProtobufCBinaryData data = {8, (uint8_t *)"12345678"};
    Value *values[] = {PART(Value, value, .tensor = TOY_MEAN, .data = data),
                       PART(Value, value, .tensor = TOY_LOSS, .data = data)};
    ShareValues *own = PART(ShareValues, share_values, .values = values, .n_values = 2);
    seed_turn(FIRST_WORKER, IN_STEP(SHARE_VALUES, share_values, own), 0);
    for (uint32_t part = 0; part < COUNT_OF(values); part++) {
        Values *merged = PART(Values, values, .values = values + part, .n_values = 1, .part = part);
        seed_turn(DIALED_PEER, IN_STEP(VALUES, values, merged), 0);
    }
    seed_expect(MESSAGE__BODY_PREPARED);
    seed_turn(MEMBERSHIP, IN_STEP(COMMIT, commit, PART(Order, order, .rest = false)), 0);
    seed_turn(MEMBERSHIP, IN_STEP(END, end, PART(End, end, .reason = "done")), 0);
    seed_finish();
}

static void seed_images(void) {
    seed_attaches();
    seed_plan(GENERATION(1), PATH__HOST_MEMORY, PEER_ID, false);
    seed_plan(GENERATION(2), PATH__HOST_MEMORY, PEER_ID, true);
    seed_turn(FIRST_WORKER, IN_STEP(IMAGE, image, STAMP_PART(START)), IMAGE_BYTES);
    seed_expect(MESSAGE__BODY_IMAGE_PART);
    ImageAck *ack =
        PART(ImageAck, image_ack, .host = 1, .bytes = IMAGE_BYTES, .image_step = START.step);
    seed_turn(DIALING_PEER, IN_STEP(IMAGE_ACK, image_ack, ack), 0);
    for (size_t offset = 0; offset < IMAGE_BYTES; offset += IMAGE_BYTES / 2) {
        ImagePart *part = PART(ImagePart, image_part, .host = 1, .stamp = STAMP_PART(START),
                               .offset = offset, .total_bytes = IMAGE_BYTES, .checkpoint = true);
        seed_turn(DIALING_PEER, IN_STEP(IMAGE_PART, image_part, part), IMAGE_BYTES / 2);
    }
    seed_expect(MESSAGE__BODY_IMAGE);
    seed_turn(DIALED_PEER, IN_STEP(PING, ping, PART(Ping, ping, .id = PEER_ID)), 0);
    seed_turn(FIRST_WORKER, IN_STEP(PULSE, pulse, PART(Pulse, pulse, .trouble = "some")), 0);
    seed_finish();
}

/* A contact named twice must not be freed twice, nor a GPU's memory be looked for on the host. */
static void seed_bad_plans(void) {
    seed_attaches();
    seed_plan(GENERATION(1), PATH__HOST_MEMORY, PEER_ID, false);
    seed_plan(GENERATION(2), PATH__HOST_MEMORY, BUFFERS_ID, false);
    seed_finish();

    seed_attaches();
    seed_plan(GENERATION(2), PATH__SHARED_GPU, PEER_ID, false);
    seed_from_both_workers(IN_STEP(OFFER, offer, PART(Offer, offer, .buckets = 2)));
    seed_finish();
}

static void seed_guests(void) {
    for (enum door worker = FIRST_WORKER; worker <= SECOND_WORKER; worker++)
        seed_turn(worker, WIRE(ATTACH, attach, PART(Attach, attach, .id = worker), 0, 0), 0);
    seed_reports(GENERATION(1));
    Occasion *at = PART(Occasion, occasion, .step = 0);
    seed_turn(FIRST_WORKER,
              WIRE(MOTION, motion, PART(Motion, motion, .occasion = at), GENERATION(1), 0), 0);
    seed_expect(MESSAGE__BODY_MOTION);
    seed_turn(MEMBERSHIP, WIRE(CALL, call, at, GENERATION(1), 0), 0);
    seed_expect(MESSAGE__BODY_CALL);
    seed_turn(SECOND_WORKER,
              WIRE(MINUTES, minutes, PART(Minutes, minutes, .occasion = at), GENERATION(1), 0), 0);
    seed_expect(MESSAGE__BODY_MINUTES);
    seed_attaches();
    seed_plan(GENERATION(2), PATH__HOST_MEMORY, PEER_ID, false);
    seed_offers();
    seed_finish();
}

void make_seeds(void) {
    seed_guests();

    seed_attaches();
    seed_plan(GENERATION(2), PATH__HOST_MEMORY, PEER_ID, false);
    seed_offers();
    seed_exchange();
    seed_commit();

    seed_attaches();
    seed_plan(GENERATION(2), PATH__SHARED_GPU, 0, false);
    seed_offers();
    seed_commit();

    seed_attaches();
    seed_plan(GENERATION(2), PATH__NCCL, 0, false);
    seed_offers();
    seed_from_both_workers(IN_STEP(REDUCED, reduced, SIGNAL_PART));
    seed_commit();

    seed_images();
    seed_bad_plans();
}
