/* The simulated clock: a heap of what is to happen, in order of time and then of scheduling. */
#include <stdlib.h>

#include "tests/sim/sim.h"

struct event {
    uint64_t time_us, order;
    struct process *process;
    action *act;
    void *subject;
};

static struct event *heap, *held;
static size_t heap_count, heap_capacity, held_count, held_capacity;
static uint64_t scheduled;

static bool precedes(const struct event *a, const struct event *b) {
    return a->time_us != b->time_us ? a->time_us < b->time_us : a->order < b->order;
}

void schedule(uint64_t delay_us, struct process *process, action *act, void *subject) {
    const struct event event = {world.now_us + delay_us, scheduled++, process, act, subject};
    heap = reserve(heap, &heap_capacity, heap_count + 1, sizeof event);
    size_t place = heap_count++;
    for (; place && precedes(&event, &heap[(place - 1) / 2]); place = (place - 1) / 2)
        heap[place] = heap[(place - 1) / 2];
    heap[place] = event;
}

static struct event pop(void) {
    struct event first = heap[0];
    struct event last = heap[--heap_count];
    size_t place = 0;
    for (size_t child = 1; child < heap_count; place = child, child = 2 * child + 1) {
        child += child + 1 < heap_count && precedes(&heap[child + 1], &heap[child]);
        if (!precedes(&heap[child], &last))
            break;
        heap[place] = heap[child];
    }
    heap[place] = last;
    return first;
}

bool run_next_event(void) {
    if (!heap_count)
        return false;
    struct event event = pop();
    world.now_us = event.time_us;
    if (event.process && !event.process->alive)
        return true;
    if (event.process && (event.process->frozen || event.process->is_blocked)) {
        held = reserve(held, &held_capacity, held_count + 1, sizeof event);
        held[held_count++] = event;
        return true;
    }
    world.events++;
    world.running = event.process;
    event.act(event.subject);
    if (event.process)
        attend(event.process);
    return true;
}

/* In any order, as a process that wakes may look at its clock before its sockets. */
void release_held_events(struct process *process) {
    size_t kept = 0;
    for (size_t i = 0; i < held_count; i++)
        if (held[i].process == process)
            schedule(draw(50), process, held[i].act, held[i].subject);
        else
            held[kept++] = held[i];
    held_count = kept;
}

void clear_events(void) {
    heap_count = held_count = scheduled = 0;
}
