#include "services/reducer/round.h"

#include <stdlib.h>
#include <string.h>

#include "common/model/policies.h"
#include "services/reducer/courier.h"
#include "services/reducer/exchange.h"

/* Fails if a member has died since its report, in which case a swap has been asked for. */
static bool seat_members(struct round *round) {
    struct reducer *r = round->reducer;
    const Host *host = round->plan->hosts[round->host];
    const struct hand *hands = round->deal->workers + round->deal->first_rank[round->host];
    round->seats = allocate(host->n_members, sizeof *round->seats);
    for (size_t i = 0; i < host->n_members; i++) {
        struct worker *worker = workers_find_id(r, host->members[i]->id);
        if (!worker || !worker->report || worker->model_digest != r->model_digest ||
            (!round->plan->order->rest && hands[i].shares > worker->card->max_shares))
            return false;
        round->seats[round->seat_count++] = (struct seat){
            .worker = worker,
            .hand = &hands[i],
            .arena = {&worker->map, worker->control->data, worker->host_tensors->data},
            .joiner = host->members[i]->joiner,
        };
    }
    return true;
}

static void send_to_seats(struct round *round, const Message *message) {
    for (size_t i = 0; i < round->seat_count; i++)
        workers_send(round->reducer, round->seats[i].worker, message);
}

static void begin_step(struct round *round, uint64_t step, const Order *order) {
    round->step = step;
    round->began_ms = round->reducer->now_ms;
    round->now = (struct round_step){.rest = order->rest, .checkpoint = order->checkpoint};
    for (size_t i = 0; i < round->seat_count; i++) {
        round->seats[i].offered = 0;
        round->seats[i].reduced = false;
    }
    exchange_begin_step(round->exchange);
}

/* The plan as workers get it. Tokens are keys, and have no place in a trainer's process. */
static Plan *copy_for_workers(const Plan *plan) {
    Plan without_model = *plan;
    without_model.model = NULL;
    Plan *copy = wire_copy(&without_model);
    for (size_t i = 0; i <= copy->n_hosts; i++) {
        Host *host = i < copy->n_hosts ? copy->hosts[i] : copy->buffers;
        if (host)
            explicit_bzero(host->token, strlen(host->token));
    }
    return copy;
}

struct round *round_new(struct reducer *r, const Message *message) {
    const Plan *plan = message->plan;
    uint32_t host = 0;
    while (host < plan->n_hosts && plan->hosts[host]->id != r->id)
        host++;
    if (host == plan->n_hosts || plan->hosts[host]->benched || !r->job_workers)
        return NULL;

    const struct bucketing bucketing = bucketing_of(&r->settings, plan->ready_order);
    struct round *round = allocate(1, sizeof *round);
    *round = (struct round){
        .reducer = r,
        .generation = message->generation,
        .plan = copy_for_workers(plan),
        .host = host,
        .layout = layout_arrange(r->model, &bucketing),
        .deal = deal_new(plan, r->schedule.is_per_worker ? ONE_SHARE_EACH : r->schedule.shares),
        .queue =
            plan->path == PATH__SHARED_GPU && plan->hosts[host]->n_members ? NULL : r->host_queue,
        .value_parts = plan->buffers ? model_value_parts(r->model, &r->settings) : 0,
        .metrics = allocate(r->model->n_tensors + MAX_NUMBERS, sizeof *round->metrics),
        .logged = allocate(r->model->n_tensors + MAX_NUMBERS, sizeof *round->logged),
    };
    if (!seat_members(round)) {
        round_free(round);
        return NULL;
    }
    round->exchange = exchange_new(round);
    round->courier = courier_new(round);
    begin_step(round, plan->start->step + 1, plan->order);

    for (size_t i = 0; i < round->seat_count; i++)
        round->seats[i].worker->member = true;
    send_to_seats(round, WIRE(PLAN, plan, round->plan, round->generation, round->step));
    courier_serve_checkpoint(round->courier);
    return round;
}

void round_free(struct round *round) {
    if (!round)
        return;
    /* A failure is sticky, so the next round finds it. */
    struct error ignored;
    if (round->queue)
        round->queue->ops->wait(round->queue, &ignored);
    courier_free(round->courier);
    exchange_free(round->exchange);
    deal_free(round->deal);
    layout_free(round->layout);
    wire_free(round->plan);
    free(round->seats);
    free(round->metrics);
    free(round->logged);
    free(round);
}

void round_send(const struct round *round, uint32_t host, const Message *message,
                const struct slice *payload) {
    const struct reducer_ports *ports = &round->reducer->ports;
    round->reducer->sent_bytes += payload ? payload->bytes : 0;
    ports->to_peer(ports->context, round->plan->hosts[host]->id, message, payload);
}

static void send_to_buffers(const struct round *round, const Message *message) {
    const struct reducer_ports *ports = &round->reducer->ports;
    ports->to_peer(ports->context, round->plan->buffers->id, message, NULL);
}

bool round_relies_on(const struct round *round, uint64_t peer) {
    for (size_t i = 0; i < round->plan->n_hosts; i++)
        if (round->plan->hosts[i]->id == peer)
            return !round->plan->hosts[i]->benched;
    return round->seat_count > 0;
}

bool round_from_membership(struct round *round, const Message *message) {
    bool is_prepared = round->now.prepared || !round->seat_count;
    if (message->step != round->step)
        return false;
    if (message->body_case == MESSAGE__BODY_COMMIT && is_prepared)
        begin_step(round, round->step + 1, message->commit);
    else if (message->body_case != MESSAGE__BODY_GROUP_ID)
        return false;
    send_to_seats(round, message);
    return true;
}

bool round_from_worker(struct round *round, const struct worker *worker, const Message *message,
                       struct block *image) {
    struct seat *seat = round->seats;
    while (seat->worker != worker)
        seat++;
    if (message->step != round->step)
        return false;
    switch (message->body_case) {
    case MESSAGE__BODY_OFFER:
        if (round->now.rest || message->offer->buckets > round->layout->bucket_count ||
            !arena_map_fits(&worker->map, round->layout))
            return false;
        if (message->offer->buckets == round->layout->bucket_count &&
            seat->offered < message->offer->buckets)
            meter_add_step(&seat->meter, round->reducer->now_ms - round->began_ms);
        round->now.requests_checkpoint |= message->offer->requests_checkpoint;
        seat->offered = MAX(seat->offered, message->offer->buckets);
        return true;
    case MESSAGE__BODY_REDUCED:
        seat->reduced = true;
        return true;
    case MESSAGE__BODY_SHARE_VALUES:
        if (round->plan->buffers)
            send_to_buffers(round, message);
        return round->plan->buffers;
    case MESSAGE__BODY_IMAGE:
        if (image)
            courier_send(round->courier, image, stamp_of(message->image), round->now.checkpoint);
        else
            courier_report_failure(round->courier, stamp_of(message->image),
                                   "its reducer could not map it");
        return true;
    case MESSAGE__BODY_AUDIT:
    case MESSAGE__BODY_READY_ORDER:
    case MESSAGE__BODY_GROUP_ID:
    case MESSAGE__BODY_NO_IMAGE:
    case MESSAGE__BODY_NON_FINITE:
        reducer_send_up(round->reducer, message);
        return true;
    default:
        return false;
    }
}

static bool values_fit(const Model *model, const Values *values) {
    for (size_t i = 0; i < values->n_values; i++) {
        const Value *value = values->values[i];
        if (value->tensor >= model->n_tensors || !tensor_is_value(model->tensors[value->tensor]) ||
            value->data.len != tensor_bytes(model->tensors[value->tensor]) || !value->data.len ||
            (model->tensors[value->tensor]->kind == KIND__METRIC && values->part != VALUES_LATE) ||
            (i && value->tensor <= values->values[i - 1]->tensor))
            return false;
    }
    return !values->n_numbers ||
           (model_uses(model, FEATURE_NAMED_METRICS) && values->part == VALUES_LATE);
}

static void note_metric(struct round *round, char *name, double value) {
    Number *metric = &round->metrics[round->now.logged_count];
    *metric = *PART(Number, number, .name = name, .value = value);
    round->logged[round->now.logged_count++] = metric;
}

static void take_numbers(struct round *round, const Values *values) {
    struct numbers *numbers = &round->numbers;
    numbers->count = 0;
    for (size_t i = 0; i < values->n_numbers; i++) {
        struct named_number *number = numbers_find(numbers, values->numbers[i]->name);
        if (number)
            number->value = values->numbers[i]->value;
    }
    for (size_t i = 0; i < numbers->count; i++)
        note_metric(round, numbers->items[i].name, numbers->items[i].value);
    for (struct seat *seat = round->seats; seat < round->seats + round->seat_count; seat++)
        memcpy(arena_numbers(&seat->arena), numbers,
               offsetof(struct numbers, items) + numbers->count * sizeof *numbers->items);
}

/* Each worker cleared its flags when it let go of the result. */
static bool take_values(struct round *round, const Values *values) {
    const Model *model = round->reducer->model;
    unsigned part = values->part < VALUE_PARTS ? 1U << values->part : 0;
    if (!round->now.fetched || !(part & round->value_parts & ~round->now.value_parts) ||
        !values_fit(model, values))
        return false;
    for (size_t i = 0; i < values->n_values; i++) {
        const Value *value = values->values[i];
        for (struct seat *seat = round->seats; seat < round->seats + round->seat_count; seat++) {
            memcpy(arena_value(&seat->arena, value->tensor), value->data.data, value->data.len);
            *arena_value_flag(&seat->arena, value->tensor) = true;
        }
        if (model->tensors[value->tensor]->kind == KIND__METRIC) {
            double number;
            memcpy(&number, value->data.data, sizeof number);
            note_metric(round, model->tensors[value->tensor]->name, number);
        }
    }
    if (values->n_numbers)
        take_numbers(round, values);
    round->now.value_parts |= part;
    return true;
}

bool round_from_peer(struct round *round, struct parcel *parcel) {
    const Message *message = parcel->message;
    round->reducer->received_bytes += parcel->payload_bytes;
    bool for_this_step = message->step == round->step && !round->now.rest;
    if (message->body_case == MESSAGE__BODY_CONTRIBUTION)
        return for_this_step && exchange_take_contribution(round->exchange, parcel);

    bool belongs = false;
    if (message->body_case == MESSAGE__BODY_SUM)
        belongs = for_this_step && exchange_take_sum(round->exchange, parcel);
    else if (message->body_case == MESSAGE__BODY_VALUES)
        belongs = for_this_step && take_values(round, message->values);
    else if (message->body_case == MESSAGE__BODY_IMAGE_PART)
        belongs = courier_take_part(round->courier, parcel);
    else if (message->body_case == MESSAGE__BODY_IMAGE_ACK)
        belongs = courier_take_ack(round->courier, message->image_ack);
    if (belongs)
        parcel->release(parcel);
    return belongs;
}

static bool map_gpu(struct round *round, struct error *error) {
    const struct reducer_ports *ports = &round->reducer->ports;
    struct queue *queue = ports->gpu_queue(ports->context, round->seats->worker->card->gpu, error);
    for (size_t i = 0; queue && i < round->seat_count; i++) {
        struct worker *worker = round->seats[i].worker;
        if (!worker->gpu_tensors)
            worker->gpu_tensors =
                ports->map_gpu(ports->context, worker->handle, worker->card->device_bytes, error);
        if (!worker->gpu_tensors)
            return false;
        round->seats[i].arena.tensors = worker->gpu_tensors->data;
    }
    round->queue = queue;
    return queue;
}

static uint32_t buckets_offered_by_all(const struct round *round) {
    uint32_t buckets = round->seat_count ? round->layout->bucket_count : 0;
    for (size_t i = 0; i < round->seat_count; i++)
        buckets = MIN(buckets, round->seats[i].offered);
    return buckets;
}

/* NCCL kernels spin while they wait for a peer, so none starts until every rank is ready. */
static bool direct_nccl(struct round *round, uint32_t settled) {
    if (settled > round->now.launched) {
        round->now.launched = settled;
        Launch *launch =
            PART(Launch, launch, .buckets = settled, .weight = exchange_weight(round->exchange));
        send_to_seats(round, WIRE(LAUNCH, launch, launch, round->generation, round->step));
    }
    bool all_reduced = true;
    for (size_t i = 0; i < round->seat_count; i++)
        all_reduced &= round->seats[i].reduced;
    return all_reduced;
}

/* The note lies in the worker's own memory, so that it knows even if this process dies now. */
static void prepare(struct round *round, struct error *error) {
    if (!round->queue->ops->wait(round->queue, error))
        return;
    for (size_t i = 0; i < round->seat_count; i++) {
        struct arena_notes *notes = arena_notes(&round->seats[i].arena);
        notes->prepared_step = round->step;
        notes->prepared_generation = round->generation;
    }
    round->now.prepared = true;
    Prepared *prepared =
        PART(Prepared, prepared, .metrics = round->logged, .n_metrics = round->now.logged_count,
             .has_requests_checkpoint = round->now.requests_checkpoint,
             .requests_checkpoint = round->now.requests_checkpoint);
    reducer_send_up(round->reducer,
                    WIRE(PREPARED, prepared, prepared, round->generation, round->step));
}

bool round_work(struct round *round, struct error *error) {
    if (round->now.rest || round->now.prepared || (!round->queue && !map_gpu(round, error)))
        return false;
    /* An offer says that its worker has let go of the last result. */
    uint32_t offered = buckets_offered_by_all(round);
    if (offered && round->plan->buffers && !round->now.fetched) {
        round->now.fetched = true;
        send_to_buffers(round, WIRE(FETCH, fetch, SIGNAL_PART, round->generation, round->step));
    }
    bool more = exchange_work(round->exchange, offered);

    uint32_t settled = exchange_settled_buckets(round->exchange);
    bool is_whole = settled == round->layout->bucket_count;
    if (round->plan->path == PATH__NCCL)
        is_whole &= direct_nccl(round, settled);
    if (is_whole && round->now.value_parts == round->value_parts)
        prepare(round, error);
    return more;
}
