#include "services/reducer/meter.h"

#include "services/reducer/round.h"

/* Enough to average out the clock's whole milliseconds, and few enough to follow a change. */
enum { SMOOTHED_STEPS = 16 };

void meter_add_step(struct meter *meter, uint64_t took_ms) {
    meter->steps = MIN(meter->steps + 1, SMOOTHED_STEPS);
    meter->mean_ms += ((double)took_ms - meter->mean_ms) / meter->steps;
}

/* A worker that hangs must show before it has finished the step. */
static double step_ms(const struct round *round, const struct seat *seat) {
    bool is_awaited = !round->now.rest && seat->offered < round->layout->bucket_count;
    uint64_t so_far_ms = is_awaited ? round->reducer->now_ms - round->began_ms : 0;
    return MAX(seat->meter.mean_ms, (double)so_far_ms);
}

Load *meter_report(const struct reducer *r, struct load_storage *storage) {
    Load *load = &storage->load;
    *load = *PART(Load, load, .sent_bytes = r->sent_bytes, .received_bytes = r->received_bytes,
                  .timings = storage->listed);
    load->n_timings = r->round ? MIN(r->round->seat_count, MAX_WORKERS_PER_HOST) : 0;
    for (size_t i = 0; i < load->n_timings; i++) {
        const struct seat *seat = &r->round->seats[i];
        storage->timings[i] =
            *PART(Timing, timing, .worker = seat->worker->card->id, .shares = seat->hand->shares,
                  .step_ms = step_ms(r->round, seat));
        storage->listed[i] = &storage->timings[i];
    }
    return load;
}
