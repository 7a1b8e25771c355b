/* Checkpoint files. Every one that is put in place is checked against the oracle. */
#include <string.h>

#include "tests/sim/sim.h"

struct file {
    struct block *image;
    struct image_label label;
    bool temporary;
};

static struct file files[64];
static size_t file_count;

static void remove_file(size_t index) {
    block_drop(files[index].image);
    files[index] = files[--file_count];
}

static struct file *find(struct stamp stamp, bool temporary) {
    for (struct file *file = files; file < files + file_count; file++)
        if (file->temporary == temporary && stamp_equal(file->label.stamp, stamp))
            return file;
    return NULL;
}

void disk_remove(struct stamp stamp, bool temporary) {
    const struct file *file = find(stamp, temporary);
    if (file)
        remove_file((size_t)(file - files));
}

void disk_remove_all(bool only_temporary) {
    for (size_t i = file_count; i-- > 0;)
        if (files[i].temporary || !only_temporary)
            remove_file(i);
}

static struct block *copy_of(const struct block *image) {
    struct block *copy = block_new(image->bytes);
    memcpy(copy->data, image->data, image->bytes);
    return copy;
}

void disk_save(struct block *image, struct stamp stamp) {
    disk_remove(stamp, true);
    if (file_count == COUNT_OF(files))
        violation("temporary checkpoint files are piling up");
    files[file_count++] = (struct file){copy_of(image), {.stamp = stamp}, true};
}

struct block *disk_open(uint64_t step) {
    for (const struct file *file = files; file < files + file_count; file++)
        if (!file->temporary && file->label.stamp.step == step)
            return copy_of(file->image);
    return NULL;
}

static struct file *extreme(bool best) {
    struct file *found = NULL;
    for (struct file *file = files; file < files + file_count; file++)
        if (!file->temporary &&
            (!found || stamp_before(found->label.stamp, file->label.stamp) == best))
            found = file;
    return found;
}

const struct image_label *disk_best(void) {
    const struct file *best = extreme(true);
    return best ? &best->label : NULL;
}

bool disk_adopt(const struct image_label *label, uint64_t keep) {
    if (!find(label->stamp, true))
        return false;
    size_t kept = 0;
    for (size_t i = file_count; i-- > 0;)
        if (!files[i].temporary && files[i].label.stamp.step == label->stamp.step)
            remove_file(i);
        else
            kept += !files[i].temporary;
    struct file *file = find(label->stamp, true);
    if (world.turns_non_finite &&
        memmem(file->image->data, file->image->bytes, &(uint32_t){TOY_NAN_BITS}, sizeof(uint32_t)))
        violation("a checkpoint with a NaN in a parameter was adopted");
    oracle_check_image(file->image, label);
    *file = (struct file){file->image, *label, false};
    if (kept >= keep)
        remove_file((size_t)(extreme(false) - files));
    return true;
}

void disk_damage_best(void) {
    const struct file *best = extreme(true);
    world.has_lost_files |= best != NULL;
    if (best)
        best->image->data[best->image->bytes - 1] ^= 0x40;
}
