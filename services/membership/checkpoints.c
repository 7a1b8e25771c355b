#include "services/membership/checkpoints.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/io/checkpoint_files.h"
#include "common/io/chores.h"
#include "common/io/files.h"
#include "common/io/log.h"

struct checkpoints {
    char *folder; /* by its path, since it may be deleted and made again while the job runs */
    void (*damaged)(void *context, const char *file, const char *cause);
    void *context;
    struct chores *chores;
    /* Held to change the list or a checkpoint's name, and by chores to read the list. */
    pthread_mutex_t lock;
    struct image_label *labels; /* the best first */
    size_t count, capacity;
};

/* ---- The list */

static struct image_label *find_step(const struct checkpoints *checkpoints, uint64_t step) {
    for (size_t i = 0; i < checkpoints->count; i++)
        if (checkpoints->labels[i].stamp.step == step)
            return &checkpoints->labels[i];
    return NULL;
}

static void list_label(struct checkpoints *checkpoints, struct image_label label) {
    struct image_label *labels = checkpoints->labels =
        reserve(checkpoints->labels, &checkpoints->capacity, checkpoints->count + 1, sizeof label);
    size_t place = checkpoints->count++;
    for (; place > 0 && stamp_before(labels[place - 1].stamp, label.stamp); place--)
        labels[place] = labels[place - 1];
    labels[place] = label;
}

static void unlist_label(struct checkpoints *checkpoints, struct image_label *label) {
    const struct image_label *last = &checkpoints->labels[--checkpoints->count];
    memmove(label, label + 1, (last - label) * sizeof *label);
}

const struct image_label *checkpoints_best(const struct checkpoints *checkpoints) {
    return checkpoints->count ? &checkpoints->labels[0] : NULL;
}

bool checkpoints_agree(const struct checkpoints *checkpoints, const struct image_label *ours,
                       struct error *error) {
    for (size_t i = 0; i < checkpoints->count; i++) {
        if (image_label_agrees(ours, &checkpoints->labels[i], error))
            continue;
        char *path = checkpoint_path(checkpoints->folder, checkpoints->labels[i].stamp.step);
        error_prefix(error, "%s belongs to another job", path);
        free(path);
        return false;
    }
    return true;
}

/* ---- Removing files */

/* A large file takes long to free, which happens when its last name and descriptor are gone. With
 * this descriptor open, an unlink or a rename over it is quick and the close takes the time. */
static int delay_freeing(const char *path) {
    return open(path, O_PATH | O_NOFOLLOW | O_CLOEXEC);
}

static void remove_file(const char *path) {
    struct error error;
    if (unlink(path) == 0 || errno == ENOENT)
        return;
    error_set_errno(&error, "cannot remove %s", path);
    log_line("%s", error.text);
}

static void close_chore(void *descriptor) {
    close_if_open(*(int *)descriptor);
    free(descriptor);
}

static void close_later(struct checkpoints *checkpoints, int descriptor) {
    int *argument = allocate(1, sizeof *argument);
    *argument = descriptor;
    chores_add(checkpoints->chores, close_chore, argument);
}

void checkpoints_abandon(struct checkpoints *checkpoints, struct stamp stamp) {
    char *path = checkpoint_temporary_path(checkpoints->folder, stamp);
    int descriptor = delay_freeing(path);
    remove_file(path);
    close_later(checkpoints, descriptor);
    free(path);
}

/* Those of earlier generations than this one. */
static void remove_temporaries(const char *folder, uint64_t generation) {
    DIR *listing = opendir(folder);
    if (!listing)
        return;
    for (const struct dirent *entry; (entry = readdir(listing));) {
        struct stamp stamp;
        if (!checkpoint_temporary_name_stamp(entry->d_name, &stamp) ||
            stamp.generation >= generation)
            continue;
        char *path = file_path(folder, entry->d_name);
        remove_file(path);
        free(path);
    }
    closedir(listing);
}

static void remove_retired(struct checkpoints *checkpoints, uint64_t step) {
    char *path = checkpoint_path(checkpoints->folder, step);
    int descriptor = delay_freeing(path);
    pthread_mutex_lock(&checkpoints->lock);
    /* A job that fell back may have reached this step again since, and given the name anew. */
    if (!find_step(checkpoints, step))
        remove_file(path);
    pthread_mutex_unlock(&checkpoints->lock);
    close_if_open(descriptor);
    free(path);
}

/* ---- Damage */

static bool rename_aside(const char *path, struct error *error) {
    char aside[PATH_MAX];
    struct stat status;
    snprintf(aside, sizeof aside, "%s.damaged", path);
    for (unsigned copy = 2; lstat(aside, &status) == 0; copy++)
        snprintf(aside, sizeof aside, "%s.%u.damaged", path, copy);
    return rename(path, aside) == 0 || errno == ENOENT ||
           fail_errno(error, "cannot set %s aside", path);
}

static void set_aside(struct checkpoints *checkpoints, uint64_t step, const char *cause) {
    char *path = checkpoint_path(checkpoints->folder, step);
    struct error error;
    if (!rename_aside(path, &error))
        log_line("%s", error.text);
    checkpoints->damaged(checkpoints->context, basename(path), cause);
    free(path);
}

void checkpoints_discard(struct checkpoints *checkpoints, struct stamp stamp, const char *cause) {
    struct image_label *label = find_step(checkpoints, stamp.step);
    if (!label || !stamp_equal(label->stamp, stamp))
        return;
    pthread_mutex_lock(&checkpoints->lock);
    unlist_label(checkpoints, label);
    pthread_mutex_unlock(&checkpoints->lock);
    set_aside(checkpoints, stamp.step, cause);
}

/* ---- Reading a label */

/* NULL, with errno set, if it cannot be read. */
static char *read_header(int descriptor, size_t *file_bytes) {
    struct stat status;
    char prefix[IMAGE_PREFIX_BYTES];
    if (fstat(descriptor, &status) != 0)
        return NULL;
    *file_bytes = status.st_size;
    if (!file_read_at(descriptor, prefix, MIN(sizeof prefix, *file_bytes), 0))
        return NULL;
    size_t header_bytes = image_header_bytes(prefix, *file_bytes);
    char *header = allocate(header_bytes, 1);
    if (file_read_at(descriptor, header, header_bytes, 0))
        return header;
    free(header);
    return NULL;
}

/* A file that cannot be read may well be sound, so that does not count as damage. */
static enum image_verdict judge_file(const char *path, uint64_t step, struct image_label *label,
                                     struct error *error) {
    size_t file_bytes = 0;
    int descriptor = open(path, O_RDONLY | O_NONBLOCK | O_CLOEXEC);
    char *header = descriptor < 0 ? NULL : read_header(descriptor, &file_bytes);
    enum image_verdict verdict = IMAGE_UNKNOWN;
    if (header)
        verdict = image_read_label(header, file_bytes, label, error);
    else
        error_set_errno(error, "it cannot be read");
    free(header);
    close_if_open(descriptor);
    if (verdict != IMAGE_SOUND || label->stamp.step == step)
        return verdict;
    error_set(error, "its header is that of step %" PRIu64, label->stamp.step);
    return IMAGE_DAMAGED;
}

/* ---- Adopting */

/* What is left to do after a checkpoint has been renamed into place. */
struct adoption {
    struct checkpoints *checkpoints;
    uint64_t generation;
    size_t retired_count;
    uint64_t retired_steps[];
};

static void finish_adoption(void *argument) {
    struct adoption *adoption = argument;
    struct checkpoints *checkpoints = adoption->checkpoints;
    struct error error;
    /* Older checkpoints go only once the new name is sure to outlast a power cut. */
    if (directory_sync(checkpoints->folder, &error))
        for (size_t i = 0; i < adoption->retired_count; i++)
            remove_retired(checkpoints, adoption->retired_steps[i]);
    else
        log_line("older checkpoints are kept: %s", error.text);
    /* Each reducer that dies while it saves leaves one, as large as a checkpoint. */
    remove_temporaries(checkpoints->folder, adoption->generation);
    free(adoption);
}

static struct adoption *retire_surplus(struct checkpoints *checkpoints, uint64_t keep) {
    size_t kept = MIN(checkpoints->count, MAX(keep, 1));
    struct adoption *adoption =
        allocate(1, sizeof *adoption + (checkpoints->count - kept) * sizeof(uint64_t));
    adoption->checkpoints = checkpoints;
    adoption->generation = checkpoints->labels[0].stamp.generation;
    size_t best_finite_index = 0;
    while (best_finite_index < checkpoints->count && checkpoints->labels[best_finite_index].has_nan)
        best_finite_index++;
    for (size_t i = checkpoints->count; i-- > kept;) {
        if (i == best_finite_index)
            continue;
        adoption->retired_steps[adoption->retired_count++] = checkpoints->labels[i].stamp.step;
        unlist_label(checkpoints, &checkpoints->labels[i]);
    }
    return adoption;
}

static bool rename_into_place(struct checkpoints *checkpoints, struct stamp stamp,
                              struct error *error) {
    char *temporary = checkpoint_temporary_path(checkpoints->folder, stamp);
    char *path = checkpoint_path(checkpoints->folder, stamp.step);
    int replaced = delay_freeing(path);
    bool renamed =
        rename(temporary, path) == 0 || fail_errno(error, "cannot put %s in place", path);
    close_later(checkpoints, replaced);
    free(temporary);
    free(path);
    return renamed;
}

/* True if the checkpoint of the same step should stay: it is the better, or it is this very one,
 * saved twice under one temporary name. */
static bool yields_to(const struct checkpoints *checkpoints, struct stamp stamp,
                      struct stamp rival) {
    if (!stamp_equal(stamp, rival))
        return stamp_before(stamp, rival);
    char *temporary = checkpoint_temporary_path(checkpoints->folder, stamp);
    char *path = checkpoint_path(checkpoints->folder, stamp.step);
    bool adopted_already = access(temporary, F_OK) != 0 && access(path, F_OK) == 0;
    free(temporary);
    free(path);
    return adopted_already;
}

/* Only the worker that exported the state has seen its values. */
static bool read_has_nan(const struct checkpoints *checkpoints, struct stamp stamp) {
    char *path = checkpoint_temporary_path(checkpoints->folder, stamp);
    struct image_label label;
    struct error ignored;
    bool has_nan = judge_file(path, stamp.step, &label, &ignored) == IMAGE_SOUND && label.has_nan;
    free(path);
    return has_nan;
}

bool checkpoints_adopt(struct checkpoints *checkpoints, const struct image_label *label,
                       uint64_t keep, struct error *error) {
    struct image_label adopted = *label; /* which may lie in the list */
    struct image_label *rival = find_step(checkpoints, adopted.stamp.step);
    if (rival && yields_to(checkpoints, adopted.stamp, rival->stamp)) {
        checkpoints_abandon(checkpoints, adopted.stamp);
        return true;
    }
    adopted.has_nan = read_has_nan(checkpoints, adopted.stamp);
    pthread_mutex_lock(&checkpoints->lock);
    bool renamed = rename_into_place(checkpoints, adopted.stamp, error);
    if (renamed) {
        if (rival)
            unlist_label(checkpoints, rival);
        list_label(checkpoints, adopted);
        chores_add(checkpoints->chores, finish_adoption, retire_surplus(checkpoints, keep));
    }
    pthread_mutex_unlock(&checkpoints->lock);
    return renamed;
}

/* ---- Opening */

static bool take_file(struct checkpoints *checkpoints, uint64_t step, struct error *error) {
    char *path = checkpoint_path(checkpoints->folder, step);
    struct image_label label;
    enum image_verdict verdict = judge_file(path, step, &label, error);
    if (verdict == IMAGE_SOUND)
        list_label(checkpoints, label);
    else if (verdict == IMAGE_DAMAGED)
        set_aside(checkpoints, step, error->text);
    else
        error_prefix(error, "cannot resume from %s", path);
    free(path);
    return verdict != IMAGE_UNKNOWN;
}

static bool take_folder(struct checkpoints *checkpoints, struct error *error) {
    struct dirent **entries = NULL;
    int count = scandir(checkpoints->folder, &entries, NULL, versionsort);
    bool taken = count >= 0 || fail_errno(error, "cannot list %s", checkpoints->folder);
    /* The newest first, so that each goes at the end of the list. */
    for (int i = count; i-- > 0;) {
        uint64_t step = 0;
        if (taken && checkpoint_name_step(entries[i]->d_name, &step))
            taken = take_file(checkpoints, step, error);
        free(entries[i]);
    }
    free(entries);
    return taken;
}

struct checkpoints *checkpoints_open(const char *run_directory,
                                     void (*damaged)(void *context, const char *file,
                                                     const char *cause),
                                     void *context, struct error *error) {
    struct checkpoints *checkpoints = allocate(1, sizeof *checkpoints);
    *checkpoints = (struct checkpoints){.folder = file_path(run_directory, CHECKPOINT_FOLDER),
                                        .damaged = damaged,
                                        .context = context,
                                        .chores = chores_new(error),
                                        .lock = PTHREAD_MUTEX_INITIALIZER};
    if (!checkpoints->chores || !directory_make(checkpoints->folder, error) ||
        !take_folder(checkpoints, error)) {
        checkpoints_free(checkpoints);
        return NULL;
    }
    remove_temporaries(checkpoints->folder, UINT64_MAX);
    return checkpoints;
}

void checkpoints_free(struct checkpoints *checkpoints) {
    if (!checkpoints)
        return;
    chores_free(checkpoints->chores);
    free(checkpoints->labels);
    free(checkpoints->folder);
    free(checkpoints);
}
