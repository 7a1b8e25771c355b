#include "services/trainer/dataset.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <sys/stat.h>
#include <unistd.h>

#define XXH_INLINE_ALL
#include <xxhash.h>

#include "services/trainer/formulas.h"
#include "services/trainer/idx.h"

enum {
    SYNTHETIC_TRAIN_COUNT = 8192,
    SYNTHETIC_TEST_COUNT = 2048,
    SYNTHETIC_FEATURES = 64,
    SYNTHETIC_CLASSES = 10,
    MAX_RELATIVE_PATH_BYTES = 64, /* of a file within trainer.data */
    PATTERN_LEVELS = 80,          /* of a byte's 256; noise has the rest */
};

struct data_file {
    char path[PATH_MAX];
    struct idx idx;
};

static bool is_directory(const char *path) {
    struct stat status;
    return stat(path, &status) == 0 && S_ISDIR(status.st_mode);
}

/* Mirrors of MNIST differ in the mark between `stem` and `format`, and in compression. Some archive
 * tools also extract each file into a directory of the same name. */
static bool find_file(char path[PATH_MAX], const char *directory, const char *stem,
                      const char *format, bool searches_subdirectories) {
    static const char *const spellings[][2] = {{"-", ""}, {"-", ".gz"}, {".", ""}, {".", ".gz"}};
    for (size_t i = 0; i < sizeof spellings / sizeof *spellings; i++) {
        char candidate[PATH_MAX];
        snprintf(candidate, sizeof candidate, "%s/%s%s%s%s", directory, stem, spellings[i][0],
                 format, spellings[i][1]);
        if (is_directory(candidate)) {
            if (searches_subdirectories && find_file(path, candidate, stem, format, false))
                return true;
        } else if (access(candidate, F_OK) == 0 || errno != ENOENT) {
            memcpy(path, candidate, sizeof candidate);
            return true;
        }
    }
    return false;
}

static bool read_file(struct data_file *file, const char *folder, const char *stem,
                      const char *format, struct problem *problem) {
    if (strlen(folder) > PATH_MAX - MAX_RELATIVE_PATH_BYTES)
        return reject(problem, "trainer.data is too long a path: %s", folder);
    if (!find_file(file->path, folder, stem, format, true))
        return reject(problem, "cannot find %s/%s-%s, plain or .gz (see trainer.data)", folder,
                      stem, format);
    int fd = open(file->path, O_RDONLY | O_CLOEXEC);
    if (fd < 0)
        return reject(problem, "cannot open %s: %s", file->path, strerror(errno));
    return idx_read(&file->idx, fd, file->path, problem);
}

/* `shape` is the shape that an image must have, or empty for any shape. */
static bool files_agree(const struct data_file *images, const struct data_file *labels,
                        const char *shape, struct problem *problem) {
    if (labels->idx.item_bytes != 1)
        return reject(problem, "%s has %zu bytes for each label, not 1", labels->path,
                      labels->idx.item_bytes);
    if (labels->idx.items != images->idx.items)
        return reject(problem, "%s has %zu labels for %zu images", labels->path, labels->idx.items,
                      images->idx.items);
    if (*shape && strcmp(images->idx.item_shape, shape) != 0)
        return reject(problem, "%s has images of %s pixels, but the training images have %s",
                      images->path, images->idx.item_shape, shape);
    return true;
}

/* Checks the images against `shape` as files_agree does, and then sets it to theirs. */
static bool load_examples(struct examples *examples, const char *folder, const char *images_stem,
                          const char *labels_stem, char shape[IDX_SHAPE_BYTES],
                          struct problem *problem) {
    struct data_file images = {0}, labels = {0};
    bool loaded = read_file(&images, folder, images_stem, "idx3-ubyte", problem) &&
                  read_file(&labels, folder, labels_stem, "idx1-ubyte", problem) &&
                  files_agree(&images, &labels, shape, problem);
    memcpy(shape, images.idx.item_shape, IDX_SHAPE_BYTES);
    *examples = (struct examples){images.idx.items, images.idx.item_bytes, images.idx.bytes,
                                  labels.idx.bytes};
    return loaded;
}

static size_t count_classes(const struct examples *examples) {
    size_t highest = 0;
    for (size_t i = 0; i < examples->count; i++)
        highest = MAX(highest, examples->labels[i]);
    return highest + 1;
}

bool dataset_load(struct dataset *dataset, const char *folder, struct problem *problem) {
    *dataset = (struct dataset){0};
    char shape[IDX_SHAPE_BYTES] = "";
    if (!load_examples(&dataset->train, folder, "train-images", "train-labels", shape, problem) ||
        !load_examples(&dataset->test, folder, "t10k-images", "t10k-labels", shape, problem))
        return false;
    dataset->classes = MAX(count_classes(&dataset->train), count_classes(&dataset->test));
    return true;
}

static bool synthesize_examples(struct examples *examples, size_t count, uint64_t pattern_key,
                                uint64_t noise_key, struct problem *problem) {
    *examples = (struct examples){count, SYNTHETIC_FEATURES, malloc(count * SYNTHETIC_FEATURES),
                                  malloc(count)};
    if (!examples->inputs || !examples->labels)
        return give_up(problem, "too little memory for the synthetic data");
    for (size_t i = 0; i < count; i++) {
        size_t label = examples->labels[i] = i % SYNTHETIC_CLASSES;
        for (size_t j = 0; j < SYNTHETIC_FEATURES; j++) {
            size_t at = i * SYNTHETIC_FEATURES + j;
            examples->inputs[at] =
                random_bits(pattern_key, label * SYNTHETIC_FEATURES + j) % PATTERN_LEVELS +
                random_bits(noise_key, at) % (256 - PATTERN_LEVELS);
        }
    }
    return true;
}

bool dataset_synthesize(struct dataset *dataset, uint64_t seed, struct problem *problem) {
    *dataset = (struct dataset){.classes = SYNTHETIC_CLASSES};
    uint64_t patterns = random_key(seed, RANDOM_PATTERNS, 0);
    return synthesize_examples(&dataset->train, SYNTHETIC_TRAIN_COUNT, patterns,
                               random_key(seed, RANDOM_NOISE, 0), problem) &&
           synthesize_examples(&dataset->test, SYNTHETIC_TEST_COUNT, patterns,
                               random_key(seed, RANDOM_NOISE, 1), problem);
}

void dataset_free(struct dataset *dataset) {
    free(dataset->train.inputs);
    free(dataset->train.labels);
    free(dataset->test.inputs);
    free(dataset->test.labels);
}

static uint64_t extend_checksum(uint64_t checksum, const struct examples *examples) {
    checksum =
        XXH3_64bits_withSeed(examples->inputs, examples->count * examples->features, checksum);
    return XXH3_64bits_withSeed(examples->labels, examples->count, checksum);
}

uint32_t dataset_checksum(const struct dataset *dataset) {
    return (uint32_t)extend_checksum(extend_checksum(0, &dataset->train), &dataset->test);
}
