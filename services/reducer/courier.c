#include "services/reducer/courier.h"

#include <stdlib.h>
#include <string.h>

/* How much of the outgoing image a host has been sent, and has confirmed. */
struct shipment {
    bool active;
    size_t sent, confirmed;
};

struct courier {
    struct round *round;
    bool awaits_checkpoint;

    struct block *outgoing;
    struct stamp stamp;
    bool checkpoint;
    struct shipment *shipments; /* by host */
    size_t active_count;

    struct block *incoming;
    size_t received, writable;
};

struct courier *courier_new(struct round *round) {
    struct courier *courier = allocate(1, sizeof *courier);
    courier->round = round;
    courier->shipments = allocate(round->plan->n_hosts, sizeof *courier->shipments);
    return courier;
}

void courier_free(struct courier *courier) {
    if (!courier)
        return;
    block_drop(courier->outgoing);
    block_drop(courier->incoming);
    free(courier->shipments);
    free(courier);
}

static bool has_joiners(const Host *host) {
    for (size_t i = 0; i < host->n_members; i++)
        if (host->members[i]->joiner)
            return true;
    return false;
}

static bool is_for_joiners(const struct round *round, struct stamp stamp) {
    return stamp_equal(stamp, stamp_of(round->plan->start));
}

static void deliver_here(struct courier *courier, struct block *image, struct stamp stamp,
                         bool checkpoint) {
    const struct round *round = courier->round;
    struct reducer *r = round->reducer;
    for (size_t i = 0; i < round->seat_count && is_for_joiners(round, stamp); i++)
        if (round->seats[i].joiner)
            r->ports.to_worker(
                r->ports.context, round->seats[i].worker->handle,
                WIRE(IMAGE, image, STAMP_PART(stamp), round->generation, round->step), image);
    if (checkpoint && round->plan->keeper == r->id) {
        r->saves++;
        r->ports.save_checkpoint(r->ports.context, image, stamp);
    }
}

/* The shipments share the host's budget, but each always has a part in flight. */
static void ship(struct courier *courier, uint32_t host) {
    const struct round *round = courier->round;
    const struct settings *settings = &round->reducer->settings;
    struct shipment *shipment = &courier->shipments[host];
    struct block *image = courier->outgoing;
    size_t allowance = MAX(settings->reducer.budget_bytes / courier->active_count, 1);
    while (shipment->sent < image->bytes && shipment->sent - shipment->confirmed < allowance) {
        ImagePart *part = PART(ImagePart, image_part, .host = round->host,
                               .stamp = STAMP_PART(courier->stamp), .offset = shipment->sent,
                               .total_bytes = image->bytes, .checkpoint = courier->checkpoint);
        const struct slice payload = {
            image, image->data + shipment->sent,
            MIN(settings->reducer.chunk_bytes, image->bytes - shipment->sent)};
        round_send(round, host, WIRE(IMAGE_PART, image_part, part, round->generation, 0), &payload);
        shipment->sent += payload.bytes;
    }
}

/* One at a time: a step waits for its joiners, and a checkpoint for the one before. What is left of
 * the last shipment can only be confirmations, which name their image. */
void courier_send(struct courier *courier, struct block *image, struct stamp stamp,
                  bool checkpoint) {
    const struct round *round = courier->round;
    deliver_here(courier, image, stamp, checkpoint);

    block_drop(courier->outgoing);
    courier->stamp = stamp;
    courier->checkpoint = checkpoint;
    courier->active_count = 0;
    for (uint32_t i = 0; i < round->plan->n_hosts; i++) {
        const Host *host = round->plan->hosts[i];
        bool wanted = (is_for_joiners(round, stamp) && has_joiners(host)) ||
                      (checkpoint && host->id == round->plan->keeper);
        courier->shipments[i] = (struct shipment){.active = wanted && i != round->host};
        courier->active_count += courier->shipments[i].active;
    }
    courier->outgoing = courier->active_count ? block_hold(image) : NULL;
    for (uint32_t i = 0; i < round->plan->n_hosts; i++)
        if (courier->shipments[i].active)
            ship(courier, i);
}

void courier_serve_checkpoint(struct courier *courier) {
    const Plan *plan = courier->round->plan;
    struct reducer *r = courier->round->reducer;
    bool any_joiners = false;
    for (size_t i = 0; i < plan->n_hosts; i++)
        any_joiners |= has_joiners(plan->hosts[i]);
    if (!any_joiners || plan->order->export || plan->keeper != r->id)
        return;

    courier->awaits_checkpoint = true;
    r->ports.load_checkpoint(r->ports.context, stamp_of(plan->start));
}

/* A read may take longer than a generation lasts. */
void reducer_loaded(struct reducer *r, struct stamp stamp, struct block *image,
                    const char *failure) {
    struct courier *courier = r->round ? r->round->courier : NULL;
    if (!courier || !courier->awaits_checkpoint || !is_for_joiners(r->round, stamp))
        return;
    courier->awaits_checkpoint = false;
    if (image) {
        courier_send(courier, image, stamp, false);
    } else {
        r->bad_checkpoint = stamp;
        SET_TEXT(r->bad_checkpoint_cause.text, failure);
        reducer_want_swap(r, URGENCY__AT_ONCE, "%s", failure);
    }
}

void courier_report_failure(struct courier *courier, struct stamp stamp, const char *cause) {
    const struct round *round = courier->round;
    Saved *failed = PART(Saved, saved, .stamp = STAMP_PART(stamp), .failure = (char *)cause);
    reducer_send_up(round->reducer,
                    WIRE(NO_IMAGE, no_image, failed, round->generation, round->step));
}

bool courier_take_ack(struct courier *courier, const ImageAck *ack) {
    if (ack->host >= courier->round->plan->n_hosts || ack->image_step != courier->stamp.step)
        return false;
    struct shipment *shipment = &courier->shipments[ack->host];
    if (!shipment->active || ack->bytes <= shipment->confirmed || ack->bytes > shipment->sent)
        return false;
    shipment->confirmed = ack->bytes;
    ship(courier, ack->host);
    if (shipment->confirmed == courier->outgoing->bytes) {
        shipment->active = false;
        if (--courier->active_count == 0) {
            block_drop(courier->outgoing);
            courier->outgoing = NULL;
        }
    }
    return true;
}

bool courier_take_part(struct courier *courier, const struct parcel *parcel) {
    const struct round *round = courier->round;
    const struct reducer_ports *ports = &round->reducer->ports;
    const ImagePart *part = parcel->message->image_part;
    if (part->host >= round->plan->n_hosts || part->host == round->host || !parcel->payload_bytes)
        return false;
    struct error error;
    if (!courier->incoming && part->offset == 0) {
        courier->incoming = ports->new_image(ports->context, part->total_bytes, &error);
        courier->received = courier->writable = 0;
        if (!courier->incoming)
            courier_report_failure(courier, stamp_of(part->stamp), error.text);
    }
    struct block *image = courier->incoming;
    if (!image || part->offset != courier->received ||
        parcel->payload_bytes > image->bytes - courier->received)
        return false;

    while (courier->writable < courier->received + parcel->payload_bytes)
        if (!ports->extend_image(image, &courier->writable, &error)) {
            courier_report_failure(courier, stamp_of(part->stamp), error.text);
            return false;
        }
    memcpy(image->data + courier->received, parcel->payload, parcel->payload_bytes);
    courier->received += parcel->payload_bytes;
    ImageAck *ack = PART(ImageAck, image_ack, .host = round->host, .bytes = courier->received,
                         .image_step = part->stamp->step);
    round_send(round, part->host, WIRE(IMAGE_ACK, image_ack, ack, round->generation, 0), NULL);
    if (courier->received == image->bytes) {
        deliver_here(courier, image, stamp_of(part->stamp), part->checkpoint);
        block_drop(image);
        courier->incoming = NULL;
    }
    return true;
}
