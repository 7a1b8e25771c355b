/* The buffers core, with two reducers. */
#include "services/buffers/core.h"
#include "tests/fuzz/script.h"

enum door { MEMBERSHIP, FIRST_HOST, SECOND_HOST, DOOR_COUNT };

/* With an argument it answers with the first of its values as share 0 gave it, which may not fit.
 */
static const Values *call_plugin(void *context, const struct plugin_call *call,
                                 struct error *error) {
    (void)context;
    if (!*call->poll->shares[0]->plugins[call->plugin]->argument) {
        error_set(error, "it needs an argument");
        return NULL;
    }
    static Values answer;
    answer = *PART(Values, values, .values = call->poll->shares[0]->values, .n_values = 1);
    while (!lead_has_plugin(*answer.values, call->plugin))
        answer.values++;
    return &answer;
}

static void take(void *core, unsigned door, struct parcel *parcel, uint64_t now_ms) {
    if (door % DOOR_COUNT == MEMBERSHIP) {
        buffers_from_membership(core, parcel->message, now_ms);
        parcel->release(parcel);
    } else {
        buffers_from_reducer(core, door % DOOR_COUNT, parcel);
    }
    buffers_tick(core, now_ms);
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t byte_count) {
    const struct buffers_ports ports = {.to_membership = overhear_port,
                                        .redial_membership = ignore_port,
                                        .to_reducer = overhear_route,
                                        .tell_supervisor = overhear_port,
                                        .call_plugin = call_plugin};
    const struct buffers_setup setup = {
        .id = 1, .lease_ms = 1000, .name = "b", .address = ":1", .token = ""};
    struct buffers *core = buffers_new(&ports, &setup, SCRIPT_START_MS);
    script_play(bytes, byte_count, take, core);
    buffers_free(core);
    return 0;
}

static const ProtobufCBinaryData EIGHT_BYTES = {8, (uint8_t *)"12345678"};

#define VALUE(tensor_, dtype_, policy_, ...)                                                       \
    PART(Value, value, .tensor = (tensor_), .data = EIGHT_BYTES,                                   \
         .rule = PART(ValueRule, value_rule, .dtype = DTYPE_##dtype_, .policy = POLICY_##policy_,  \
                      __VA_ARGS__))

static void seed_step(uint64_t step, uint32_t shares) {
    Value *values[] = {
        VALUE(0, BF16, MEAN, .committed = EIGHT_BYTES),
        VALUE(1, F16, BATCH_NORM, .committed = EIGHT_BYTES, .running_mean = 0, .momentum = 0.1),
        VALUE(2, I32, DELTA, .committed = EIGHT_BYTES),
        VALUE(3, F32, MAX, .committed = EIGHT_BYTES),
        VALUE(4, U8, PLUGIN, .committed = EIGHT_BYTES, .name = "counts"),
        VALUE(5, F64, MEAN, .committed = {0}),
        PART(Value, value, .tensor = 6, .data = EIGHT_BYTES),
    };
    Number *number = PART(Number, number, .name = "named", .value = 1);
    Plugin *plugin = PART(Plugin, plugin, .path = "plugin.so", .argument = "x");
    seed_turn(FIRST_HOST, WIRE(FETCH, fetch, SIGNAL_PART, GENERATION(1), step), 0);
    for (uint32_t share = 0; share < shares; share++) {
        ShareValues *given =
            PART(ShareValues, share_values, .share = share, .shares = shares, .weight = 1,
                 .values = values, .n_values = COUNT_OF(values) - 2 * share, .plugins = &plugin,
                 .n_plugins = !share, .numbers = &number, .n_numbers = 1);
        seed_turn(FIRST_HOST + share % 2,
                  WIRE(SHARE_VALUES, share_values, given, GENERATION(1), step), 0);
    }
    seed_expect(MESSAGE__BODY_VALUES);
}

void make_seeds(void) {
    const Message *ping = WIRE(PING, ping, PART(Ping, ping, .lease_ms = 500), 0, 0);
    seed_turn(MEMBERSHIP, ping, 0);
    seed_turn(SECOND_HOST, ping, 0);
    seed_step(1, 3);
    seed_step(2, 1);
    seed_finish();
}
