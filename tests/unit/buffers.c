/* A worker's values and the buffers service, wired to each other. The worker computes both shares
 * of each step. The model has two buffers, `b` and `idle`, and a metric. */
#include "services/buffers/core.h"
#include "services/worker/values.h"
#include "tests/support/settings.h"
#include "tests/trainers/probe/probe.h"

TestSuite(buffers, .timeout = 60);

enum { WEIGHT, B, IDLE, LOSS, TENSORS, SHARES = 2, LEASE_MS = 1000, HOST = 7 };

reknit *job; /* as probe.h declares it */

static struct rig {
    reknit job;
    Tensor tensors[TENSORS], *pointers[TENSORS];
    double numbers[TENSORS];
    void *data[TENSORS];
    struct buffers *service;
    struct decoder decoders[VALUE_PARTS][SHARES];
    struct parcel parcels[VALUE_PARTS][SHARES];

    /* What has happened. */
    size_t messages[VALUE_PARTS], bytes[SHARES], answers[VALUE_PARTS], redos, plugin_calls;
    size_t plugin_failures_left;
    struct error failure;
} rig;

static double *b(void) {
    return rig.data[B];
}

/* ---- In place of the session, the reducer and the shell */

static void keep(struct parcel *parcel) {
    (void)parcel;
}

void session_send(reknit *sender, const Message *message, struct block *image) {
    (void)sender, (void)image;
    const ShareValues *given = message->share_values;
    uint8_t packed[1024];
    size_t bytes = message__pack(message, packed);
    rig.messages[given->part]++;
    for (size_t i = 0; i < given->n_values && given->part == VALUES_EARLY; i++)
        rig.bytes[given->share] +=
            given->values[i]->data.len +
            (given->values[i]->rule ? given->values[i]->rule->committed.len : 0);
    struct parcel *parcel = &rig.parcels[given->part][given->share];
    *parcel = (struct parcel){
        .message = wire_decode(&rig.decoders[given->part][given->share], packed, bytes),
        .release = keep};
    buffers_from_reducer(rig.service, HOST, parcel);
}

void session_redo(reknit *sender, const char *reason) {
    (void)sender, (void)reason;
    rig.redos++;
}

static void to_reducer(void *context, uint64_t route, const Message *message) {
    (void)context, (void)route;
    rig.answers[message->values->part]++;
    for (size_t i = 0; i < message->values->n_values; i++) {
        const Value *value = message->values->values[i];
        memcpy(arena_value(&job->arena, value->tensor), value->data.data, value->data.len);
        *arena_value_flag(&job->arena, value->tensor) = true;
    }
}

static void overhear(void *context, const Message *message) {
    (void)context;
    if (message->body_case == MESSAGE__BODY_HEARTBEAT && message->heartbeat->failure)
        SET_TEXT(rig.failure.text, message->heartbeat->failure);
}

static void redial(void *context) {
    (void)context;
}

/* It multiplies the shares' values of `b`. */
static const Values *call_plugin(void *context, const struct plugin_call *call,
                                 struct error *error) {
    (void)context;
    static double product;
    static Value value, *pointer = &value;
    static Values answer;
    rig.plugin_calls++;
    if (call->limit_ms > LEASE_MS / 2 || (rig.plugin_failures_left && rig.plugin_failures_left--)) {
        error_set(error, "it is tired");
        return NULL;
    }
    const Value *lead = poll_find(call->poll, 0, B);
    product = *(const double *)poll_ballot(call->poll, 0, lead) *
              *(const double *)poll_ballot(call->poll, 1, lead);
    value = *PART(Value, value, .tensor = B, .data = {sizeof product, (uint8_t *)&product});
    answer = *PART(Values, values, .values = &pointer, .n_values = 1);
    return &answer;
}

static void start(const char *rules) {
    static char *const names[] = {"weight", "b", "idle", "loss"};
    static const Kind kinds[] = {KIND__PARAM, KIND__BUFFER, KIND__BUFFER, KIND__METRIC};
    job = &rig.job;
    for (size_t i = 0; i < TENSORS; i++) {
        rig.tensors[i] =
            *PART(Tensor, tensor, .name = names[i], .kind = kinds[i], .dtype = DTYPE_F64);
        rig.pointers[i] = &rig.tensors[i];
        rig.data[i] = &rig.numbers[i];
    }
    job->model = *PART(Model, model, .tensors = rig.pointers, .n_tensors = TENSORS);
    job->data = rig.data;
    job->max_shares = job->assignment.shares = SHARES;
    job->assignment.settings = *resolved(sources_of(NULL, NULL, LIST(rules)));
    job->assignment.hand = (struct hand){SHARES, 1, {{0, SHARES}}};
    job->assignment.generation = job->task.generation = 1;
    job->layout = layout_new(&job->model, 0);
    arena_map_init(&job->map, &job->model, job->layout, SHARES);
    job->arena = (struct arena){&job->map, allocate(job->map.control_bytes, 1), NULL};
    struct error error;
    job->device = device_open_host(1);
    job->queue = job->device->ops->queue_new(job->device, &error);
    job->values = values_new(job, &error);
    cr_assert(job->values, "%s", error.text);

    const struct buffers_ports ports = {NULL, overhear, redial, to_reducer, overhear, call_plugin};
    rig.service = buffers_new(&ports, &(struct buffers_setup){1, LEASE_MS, "buffers", "", ""}, 0);
}

static void finish(void) {
    buffers_free(rig.service);
    values_free(job->values);
    job->queue->ops->free(job->queue);
    job->device->ops->close(job->device);
    free(job->arena.control);
    arena_map_release(&job->map);
    layout_free(job->layout);
    for (size_t i = 0; i < (size_t)VALUE_PARTS * SHARES; i++)
        decoder_release(&rig.decoders[i / SHARES][i % SHARES]);
    memset(&rig, 0, sizeof rig);
}

static void begin_step(void) {
    values_begin_step(job->values);
    Message *fetch =
        WIRE(FETCH, fetch, SIGNAL_PART, job->task.generation, job->task.stamp.step + 1);
    buffers_from_reducer(rig.service, HOST, &(struct parcel){.message = fetch, .release = keep});
}

static void forward(uint32_t share, double weight, double change) {
    job->task.index = share;
    arena_notes(&job->arena)->weights[job->share.slot] = weight;
    values_begin_share(job->values);
    *b() += change;
    values_log(job->values, LOSS, change);
    values_forward_done(job->values);
}

static void end_share(void) {
    struct error error;
    if (!values_end_share(job->values, job->task.index,
                          arena_notes(&job->arena)->weights[job->share.slot], &error))
        cr_assert_fail("%s", error.text);
}

static void compute(uint32_t share, double weight, double change) {
    forward(share, weight, change);
    end_share();
    values_send(job->values, share);
}

static double commit(void) {
    while (buffers_tick(rig.service, 0) == 0)
        ;
    job->task.stamp.step++;
    values_apply(job->values);
    return *b();
}

/* Share 0 adds 1 to `b`, and share 1 adds 2. */
static double take_step(void) {
    begin_step();
    compute(0, 1, 1);
    compute(1, 1, 2);
    return commit();
}

static void swap(void) {
    job->task.generation = ++job->assignment.generation;
    begin_step();
}

/* ---- What DistributedDataParallel gives two ranks */

Test(buffers, the_default_is_a_broadcast_from_share_0_even_to_a_reassigned_buffer, .fini = finish) {
    static double elsewhere[3];
    start("buffers=[]");
    for (int step = 0; step < 3; step++) {
        begin_step();
        compute(0, 1, 1);
        cr_expect_eq(*b(), step, "share 1 starts from the committed value");
        forward(1, 1, 2);
        elsewhere[step] = *b();
        rig.data[B] = &elsewhere[step];
        end_share();
        values_send(job->values, 1);
        cr_expect_eq(commit(), step + 1);
    }
}

Test(buffers, passes_without_sync_accumulate_in_the_share, .fini = finish) {
    start("buffers=[]");
    begin_step();
    compute(0, 1, 1 + 1 + 1);
    compute(1, 1, 2 + 2 + 2);
    cr_expect_eq(commit(), 3);
    cr_expect_eq(take_step(), 4);
}

Test(buffers, a_sum_hook_gives_the_same_before_and_after_forward) {
    const char *rules[] = {"buffers=[{match: b, policy: sum}]",
                           "buffers=[{match: b, policy: sum, when: before_forward}]"};
    for (size_t i = 0; i < COUNT_OF(rules); i++) {
        start(rules[i]);
        cr_expect_eq(take_step(), 3);
        cr_expect_eq(take_step(), 9);
        finish();
    }
}

/* Under join, PyTorch aborts when a rank that has run out of data skips a post-forward hook. */
Test(buffers, a_share_with_no_data_still_takes_part, .fini = finish) {
    start("buffers=[{match: b, policy: mean}]");
    cr_expect_eq(take_step(), 1.5);
    begin_step();
    job->task.index = 0;
    arena_notes(&job->arena)->weights[job->share.slot] = 0;
    values_begin_share(job->values);
    end_share();
    values_send(job->values, 0);
    compute(1, 1, 2);
    cr_expect_eq(commit(), 3.5);
    cr_expect(rig.answers[VALUES_EARLY] == 2 && rig.answers[VALUES_LATE] == 2);
}

/* ---- What is sent, and when */

Test(buffers, every_runs_the_policy_on_multiples_and_first_between, .fini = finish) {
    start("buffers=[{match: b, policy: delta, every: 3}]");
    const double expected[] = {1, 2, 5, 6, 7, 10};
    for (size_t i = 0; i < COUNT_OF(expected); i++)
        cr_expect_eq(take_step(), expected[i]);
    cr_expect_eq(rig.bytes[1], 2 * sizeof(double));
}

Test(buffers, only_what_the_policy_needs_is_sent) {
    const struct {
        const char *rules;
        double weight, change; /* of share 1 */
        size_t numbers[SHARES];
    } cases[] = {
        {"buffers=[]", 1, 2, {1, 0}},
        {"buffers=[{match: b, policy: max}]", 1, 2, {2, 1}},
        {"buffers=[{match: '*', policy: max}]", 1, 0, {3, 0}},
        {"buffers=[{match: b, policy: mean}]", 0, 2, {2, 0}},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        start(cases[i].rules);
        begin_step();
        compute(0, 1, 1);
        compute(1, cases[i].weight, cases[i].change);
        for (size_t share = 0; share < SHARES; share++)
            cr_expect_eq(rig.bytes[share], cases[i].numbers[share] * sizeof(double), "case %zu", i);
        finish();
    }
}

Test(buffers, the_early_part_is_merged_during_backward_and_sent_once, .fini = finish) {
    start("buffers=[{match: b, policy: delta}]");
    begin_step();
    compute(0, 1, 1);
    forward(1, 1, 2);
    cr_expect(rig.answers[VALUES_EARLY] == 1 && rig.answers[VALUES_LATE] == 0);
    end_share();
    values_send(job->values, 1);
    cr_expect(rig.messages[VALUES_EARLY] == SHARES && rig.answers[VALUES_LATE] == 1 && !rig.redos);
    cr_expect_eq(commit(), 3);
}

Test(buffers, a_change_in_backward_is_redone_once_and_then_awaited) {
    /* The second takes back the change that was sent, and the third is the first to make one. */
    const double changes[][2] = {{2, 10}, {2, -2}, {0, 10}};
    for (size_t i = 0; i < COUNT_OF(changes); i++) {
        start("buffers=[{match: b, policy: delta}]");
        for (int step = 1; step <= 2; step++) {
            begin_step();
            compute(0, 1, 1);
            forward(1, 1, changes[i][0]);
            *b() += changes[i][1];
            end_share();
            cr_expect_eq(rig.redos, 1);
            if (step == 1) {
                swap();
                values_send(job->values, 0);
            }
            values_send(job->values, 1);
            cr_expect_eq(commit(), step * (1 + changes[i][0] + changes[i][1]));
        }
        finish();
    }
}

Test(buffers, an_abandoned_share_leaves_no_trace, .fini = finish) {
    start("buffers=[{match: b, policy: delta}]");
    begin_step();
    forward(0, 1, 100);
    values_abandon_share(job->values);
    cr_expect(*b() == 0 && !rig.redos);
    compute(0, 1, 1);
    forward(1, 1, 100);
    values_abandon_share(job->values);
    cr_expect(*b() == 0 && rig.redos == 1);
    swap();
    values_send(job->values, 0);
    compute(1, 1, 2);
    cr_expect_eq(commit(), 3);
}

Test(buffers, steady_steps_allocate_nothing, .fini = finish) {
    start("buffers=[{match: b, policy: delta, every: 2}, {match: idle, policy: mean}]");
    for (int step = 0; step < 4; step++)
        take_step();
    uint64_t before = allocation_count();
    for (int step = 0; step < 20; step++)
        take_step();
    uint64_t after = allocation_count();
    cr_expect_eq(after, before);
}

/* ---- Plug-ins, and what cannot be merged */

Test(buffers, a_plugin_gets_two_attempts_and_is_then_reported_by_name, .fini = finish) {
    start("buffers=[{match: '*', policy: plugin, plugin: /lib/product.so}]");
    for (size_t step = 1; step <= 2; step++) {
        rig.plugin_failures_left = 1;
        cr_expect_eq(take_step(), step == 1 ? 1 * 2 : 3 * 4);
        cr_expect(rig.plugin_calls == 2 * step && !rig.failure.text[0]);
    }
    rig.plugin_failures_left = 3;
    cr_expect_eq(take_step(), 12);
    cr_expect(rig.plugin_calls == 6 && rig.answers[VALUES_EARLY] == 2);
    cr_expect_str_eq(rig.failure.text, "the buffers of step 3 could not be merged: plug-in "
                                       "/lib/product.so: it is tired");
}

Test(buffers, a_plugin_is_not_called_if_nothing_changed, .fini = finish) {
    start("buffers=[{match: idle, policy: plugin, plugin: /lib/product.so}]");
    cr_expect_eq(take_step(), 1);
    cr_expect(!rig.plugin_calls && rig.answers[VALUES_EARLY] == 1);
}

Test(buffers, a_value_of_the_wrong_size_is_reported_and_never_merged, .fini = finish) {
    start("buffers=[{match: b, policy: sum}]");
    begin_step();
    compute(0, 1, 1);
    Value *value = PART(Value, value, .tensor = B, .data = {4, (uint8_t *)"1234"});
    ShareValues *given = PART(ShareValues, share_values, .share = 1, .shares = SHARES,
                              .values = &value, .n_values = 1);
    session_send(job, WIRE(SHARE_VALUES, share_values, given, 1, 1), NULL);
    cr_expect(strstr(rig.failure.text, "share 1 sent a bad value for tensor 1"));
    cr_expect_eq(rig.answers[VALUES_EARLY], 0);
}
