#include "services/worker/values.h"

#include <stdlib.h>
#include <string.h>

#include "common/io/shared_memory.h"
#include "common/model/policies.h"
#include "common/model/strides.h"

struct item {
    uint32_t tensor;
    size_t offset, bytes; /* in `committed` and `latest` */
    bool is_buffer, logged;

    /* By the plan's settings. */
    struct merging merging;
    size_t record_offset;
};

/* What a finished share has to say, kept so that it can be said again after a swap. */
struct record {
    double weight;
    bool *has; /* by item */
    char *bytes;
    size_t capacity;
    struct numbers *numbers; /* once it has logged any */
};

struct values {
    reknit *job;
    struct item *items, *items_end;
    bool has_buffers, has_committed_copy;

    /* By the plan's settings. */
    uint64_t planned_generation;
    unsigned parts;
    size_t record_bytes, first_record_bytes; /* share 0's also holds what is merged by `first` */

    bool sent_early;          /* by the hand's last share, in this step and generation */
    bool changes_in_backward; /* so that nothing is sent early any more */

    /* Host memory that the device can reach: the committed buffers, then the latest share's. */
    struct block *copies;
    char *committed, *latest;

    struct record *records; /* by place in the hand */
    struct said {
        Value value;
        ValueRule rule;
    } * said; /* by item */
    Value **said_pointers;
};

static size_t list_items(struct values *values) {
    const Model *model = &values->job->model;
    size_t bytes = 0;
    values->items = values->items_end = allocate(model->n_tensors, sizeof *values->items);
    for (uint32_t i = 0; i < model->n_tensors; i++) {
        const Tensor *tensor = model->tensors[i];
        if (!tensor_is_value(tensor) || !tensor_bytes(tensor))
            continue;
        *values->items_end++ = (struct item){.tensor = i,
                                             .offset = bytes,
                                             .bytes = tensor_bytes(tensor),
                                             .is_buffer = tensor->kind == KIND__BUFFER};
        values->has_buffers |= tensor->kind == KIND__BUFFER;
        bytes += round_up(tensor_bytes(tensor), TENSOR_ALIGNMENT);
    }
    return bytes;
}

struct values *values_new(reknit *job, struct error *error) {
    struct values *values = allocate(1, sizeof *values);
    values->job = job;
    size_t bytes = list_items(values), count = values->items_end - values->items;
    values->records = allocate(job->max_shares, sizeof *values->records);
    for (uint32_t i = 0; i < job->max_shares; i++)
        values->records[i].has = allocate(count, sizeof(bool));
    values->said = allocate(count, sizeof *values->said);
    values->said_pointers = allocate(count, sizeof(Value *));

    struct block *copies = shared_memory_reserve("reknit-buffers", MAX(2 * bytes, 1), error);
    if (!copies || !job->device->ops->pin(job->device, copies->data, copies->bytes, error)) {
        block_drop(copies);
        values_free(values);
        return NULL;
    }
    values->copies = copies;
    values->committed = copies->data;
    values->latest = copies->data + bytes;
    return values;
}

void values_free(struct values *values) {
    if (!values)
        return;
    struct device *device = values->job->device;
    if (values->copies)
        device->ops->unpin(device, values->copies->data);
    block_drop(values->copies);
    for (uint32_t i = 0; i < values->job->max_shares; i++) {
        free(values->records[i].has);
        free(values->records[i].bytes);
        free(values->records[i].numbers);
    }
    free(values->records);
    free(values->items);
    free(values->said);
    free(values->said_pointers);
    free(values);
}

static size_t place_in_records(struct values *values, bool merged_by_first, size_t offset) {
    for (struct item *item = values->items; item < values->items_end; item++)
        if ((item->merging.policy == POLICY_FIRST) == merged_by_first) {
            item->record_offset = offset;
            offset += item->bytes;
        }
    return offset;
}

static void follow_plan(struct values *values) {
    const reknit *job = values->job;
    values->planned_generation = job->assignment.generation;
    values->parts = model_value_parts(&job->model, &job->assignment.settings);
    for (struct item *item = values->items; item < values->items_end; item++)
        item->merging = model_merging(&job->model, &job->assignment.settings, item->tensor);
    values->record_bytes = place_in_records(values, false, 0);
    values->first_record_bytes = place_in_records(values, true, values->record_bytes);
}

void values_begin_step(struct values *values) {
    const reknit *job = values->job;
    if (values->planned_generation != job->assignment.generation)
        follow_plan(values);
    values->has_committed_copy = values->sent_early = false;
    for (struct item *item = values->items; item < values->items_end; item++)
        *arena_value_flag(&job->arena, item->tensor) = false;
    if (arena_numbers(&job->arena))
        arena_numbers(&job->arena)->count = 0;
}

static enum policy policy_now(const struct values *values, const struct item *item) {
    uint64_t step = values->job->task.stamp.step + 1;
    return step % item->merging.every ? POLICY_FIRST : item->merging.policy;
}

static uint32_t share_at(const struct values *values, uint32_t index) {
    return hand_share(&values->job->assignment.hand, index);
}

/* Whether the policy looks at what this share makes of the item. */
static bool is_needed(const struct values *values, const struct item *item, uint32_t share) {
    return share == 0 || policy_now(values, item) != POLICY_FIRST;
}

/* ---- The trainer's memory */

/* Those up to TAKE_ALL read the trainer's buffers, and the others write them. */
enum copy { SAVE_COMMITTED, TAKE_EARLY, TAKE_ALL, RESTORE_COMMITTED, APPLY_MERGED };

/* NULL if the copy leaves this buffer out. */
static void *host_side(const struct values *values, const struct item *item, enum copy copy) {
    const reknit *job = values->job;
    if (copy == SAVE_COMMITTED || copy == RESTORE_COMMITTED)
        return values->committed + item->offset;
    if (copy == APPLY_MERGED)
        return *arena_value_flag(&job->arena, item->tensor) ? arena_value(&job->arena, item->tensor)
                                                            : NULL;
    bool is_taken = is_needed(values, item, share_at(values, job->task.index)) &&
                    (copy == TAKE_ALL || item->merging.part == VALUES_EARLY);
    return is_taken ? values->latest + item->offset : NULL;
}

/* Every read and write of a trainer's buffer is here. A buffer may have moved since the last. */
static void copy_buffers(const struct values *values, enum copy copy) {
    struct queue *queue = values->job->queue;
    for (struct item *item = values->items; item < values->items_end; item++) {
        const Tensor *tensor = values->job->model.tensors[item->tensor];
        void *host = item->is_buffer ? host_side(values, item, copy) : NULL;
        void *live = values->job->data[item->tensor];
        if (host && copy <= TAKE_ALL)
            pack_tensor(queue, tensor, host, live, 0, item->bytes);
        else if (host)
            unpack_tensor(queue, tensor, live, host, 0, item->bytes);
    }
    queue->ops->flush(queue);
}

void values_apply(struct values *values) {
    copy_buffers(values, APPLY_MERGED);
}

/* ---- Telling the buffers service */

/* The service holds neither the model nor the settings, so share 0 says what it needs of them. */
static ValueRule rule_of(const struct values *values, const struct item *item) {
    const Tensor *tensor = values->job->model.tensors[item->tensor];
    const struct merging *merging = &item->merging;
    bool is_plugin = merging->policy == POLICY_PLUGIN;
    return *PART(ValueRule, value_rule, .dtype = tensor->dtype, .policy = merging->policy,
                 .committed = {item->is_buffer ? item->bytes : 0,
                               (uint8_t *)values->committed + item->offset},
                 .running_mean = merging->running_mean, .momentum = merging->momentum,
                 .plugin = merging->plugin, .name = is_plugin ? tensor->name : NULL,
                 .n_shape = is_plugin ? tensor->n_shape : 0, .shape = tensor->shape);
}

static void list_values(struct values *values, const struct record *record, ShareValues *message) {
    for (struct item *item = values->items; item < values->items_end; item++) {
        bool has_data = record->has[item - values->items];
        bool has_rule = message->share == 0 && policy_now(values, item) != POLICY_FIRST;
        if (item->merging.part != message->part || (!has_data && !has_rule))
            continue;
        struct said *said = &values->said[item - values->items];
        said->value = *PART(Value, value, .tensor = item->tensor);
        if (has_data)
            said->value.data =
                (ProtobufCBinaryData){item->bytes, (uint8_t *)record->bytes + item->record_offset};
        if (has_rule) {
            said->rule = rule_of(values, item);
            said->value.rule = &said->rule;
        }
        message->values[message->n_values++] = &said->value;
    }
}

static void send_part(struct values *values, uint32_t index, enum value_part part) {
    reknit *job = values->job;
    if (!(values->parts & 1U << part))
        return;
    Plugin plugins[MAX_PLUGINS];
    Plugin *plugin_pointers[MAX_PLUGINS];
    struct number_list list;
    ShareValues *message =
        PART(ShareValues, share_values, .share = share_at(values, index),
             .shares = job->assignment.shares, .weight = values->records[index].weight,
             .part = part, .values = values->said_pointers, .plugins = plugin_pointers);
    list_values(values, &values->records[index], message);
    struct numbers *numbers = values->records[index].numbers;
    if (numbers && part == VALUES_LATE) {
        message->numbers = numbers_list(numbers, &list);
        message->n_numbers = numbers->count;
    }
    for (size_t i = 0; message->share == 0 && i < job->assignment.settings.plugin_count; i++) {
        struct plugin_setting *setting = &job->assignment.settings.plugins[i];
        plugins[i] = *PART(Plugin, plugin, .path = setting->path, .argument = setting->argument);
        message->plugins[message->n_plugins++] = &plugins[i];
    }
    session_send(
        job,
        WIRE(SHARE_VALUES, share_values, message, job->task.generation, job->task.stamp.step + 1),
        NULL);
}

static bool is_last(const struct values *values, uint32_t index) {
    return index + 1 == values->job->assignment.hand.shares;
}

void values_send(struct values *values, uint32_t index) {
    if (!values->sent_early || !is_last(values, index))
        send_part(values, index, VALUES_EARLY);
    send_part(values, index, VALUES_LATE);
}

/* ---- A share */

void values_begin_share(struct values *values) {
    if (!values->has_committed_copy)
        copy_buffers(values, SAVE_COMMITTED);
    values->has_committed_copy = true;
    for (struct item *item = values->items; item < values->items_end; item++)
        item->logged = false;
    struct numbers *numbers = values->records[values->job->task.index].numbers;
    if (numbers)
        numbers->count = 0;
}

bool values_log_named(struct values *values, const char *name, double value) {
    struct record *record = &values->records[values->job->task.index];
    if (!record->numbers)
        record->numbers = allocate(1, sizeof *record->numbers);
    struct named_number *number = numbers_find(record->numbers, name);
    if (number)
        number->value = value;
    return number;
}

static int compare_tensors(const void *key, const void *item) {
    return *(const int *)key - (int)((const struct item *)item)->tensor;
}

void values_log(struct values *values, int tensor, double value) {
    struct item *item = bsearch(&tensor, values->items, values->items_end - values->items,
                                sizeof *item, compare_tensors);
    item->logged = true;
    memcpy(values->latest + item->offset, &value, sizeof value);
}

static bool has_news(const struct values *values, const struct item *item, uint32_t index) {
    if (!is_needed(values, item, share_at(values, index)) ||
        (policy_is_weighted(policy_now(values, item)) && values->records[index].weight == 0))
        return false;
    return item->is_buffer ? memcmp(values->latest + item->offset, values->committed + item->offset,
                                    item->bytes) != 0
                           : item->logged;
}

static void record_part(struct values *values, uint32_t index, enum value_part part) {
    struct record *record = &values->records[index];
    record->bytes =
        reserve(record->bytes, &record->capacity,
                share_at(values, index) ? values->record_bytes : values->first_record_bytes, 1);
    for (struct item *item = values->items; item < values->items_end; item++) {
        if (item->merging.part != part)
            continue;
        record->has[item - values->items] = has_news(values, item, index);
        if (record->has[item - values->items])
            memcpy(record->bytes + item->record_offset, values->latest + item->offset, item->bytes);
    }
}

/* Only the last share has nothing but its own backward left to overlap with. On a GPU the wait for
 * the copy would stall that backward. */
void values_forward_done(struct values *values) {
    const reknit *job = values->job;
    uint32_t index = job->task.index;
    if (!(values->parts & 1U << VALUES_EARLY) || !is_last(values, index) || job->gpu ||
        values->sent_early || values->changes_in_backward)
        return;
    copy_buffers(values, TAKE_EARLY);
    struct error unused; /* the end of the share waits again, and reports it */
    if (!job->queue->ops->wait(job->queue, &unused))
        return;
    values->records[index].weight = arena_notes(&job->arena)->weights[job->share.slot];
    record_part(values, index, VALUES_EARLY);
    send_part(values, index, VALUES_EARLY);
    values->sent_early = true;
}

/* The first buffer that is no longer as it was sent, or NULL. */
static const struct item *find_outdated(const struct values *values, uint32_t index) {
    const struct record *record = &values->records[index];
    for (struct item *item = values->items; item < values->items_end; item++) {
        if (item->merging.part != VALUES_EARLY)
            continue;
        if (record->has[item - values->items]
                ? memcmp(record->bytes + item->record_offset, values->latest + item->offset,
                         item->bytes) != 0
                : has_news(values, item, index))
            return item;
    }
    return NULL;
}

static void take_back(struct values *values, const struct item *outdated) {
    struct error reason;
    error_set(&reason, "%s changed during backward, so its buffers are sent later from now on",
              values->job->model.tensors[outdated->tensor]->name);
    values->changes_in_backward = true;
    values->sent_early = false;
    session_redo(values->job, reason.text);
}

bool values_end_share(struct values *values, uint32_t index, double weight, struct error *error) {
    const reknit *job = values->job;
    if (values->has_buffers) {
        copy_buffers(values, TAKE_ALL);
        copy_buffers(values, RESTORE_COMMITTED);
        if (!job->queue->ops->wait(job->queue, error))
            return false;
    }
    const struct item *outdated = values->sent_early ? find_outdated(values, index) : NULL;
    if (outdated)
        take_back(values, outdated);
    values->records[index].weight = weight;
    if (!values->sent_early)
        record_part(values, index, VALUES_EARLY);
    record_part(values, index, VALUES_LATE);
    return true;
}

void values_retract_early_part(struct values *values, const char *reason) {
    if (values->sent_early)
        session_redo(values->job, reason);
    values->sent_early = false;
}

void values_abandon_share(struct values *values) {
    copy_buffers(values, RESTORE_COMMITTED);
    values_retract_early_part(values, "a share was abandoned after its buffers had been sent");
}
