#include <criterion/criterion.h>
#include <dirent.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>
#include <zlib.h>

#include "services/trainer/dataset.h"
#include "services/trainer/idx.h"

#define IMAGES(count, height, width) 0, 0, 8, 3, 0, 0, 0, count, 0, 0, 0, height, 0, 0, 0, width
#define LABELS(count) 0, 0, 8, 1, 0, 0, 0, count
/* Two arguments: the bytes, and how many they are. */
#define BYTES(...) (const uint8_t[]){__VA_ARGS__}, sizeof((const uint8_t[]){__VA_ARGS__})

static const uint8_t THREE_IMAGES[] = {IMAGES(3, 1, 2), 10, 11, 20, 21, 30, 31};

static char folder[] = "/tmp/reknit-trainer-XXXXXX";
static struct problem problem;

static void make_folder(void) {
    cr_assert_not_null(mkdtemp(folder));
}

static void remove_folder(void) {
    DIR *listing = opendir(folder);
    if (!listing)
        return;
    for (struct dirent *entry; (entry = readdir(listing));)
        unlinkat(dirfd(listing), entry->d_name, entry->d_type == DT_DIR ? AT_REMOVEDIR : 0);
    closedir(listing);
    rmdir(folder);
}

TestSuite(trainer_data, .init = make_folder, .fini = remove_folder, .timeout = 60);

static const char *path_of(const char *name) {
    static char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/%s", folder, name);
    return path;
}

/* Compresses it if the name says so. */
static void write_file(const char *name, const uint8_t *bytes, size_t count) {
    gzFile file = gzopen(path_of(name), strstr(name, ".gz") ? "wb1" : "wbT");
    cr_assert_not_null(file);
    cr_assert_eq(gzwrite(file, bytes, count), (int)count);
    cr_assert_eq(gzclose(file), Z_OK);
}

static bool parse(struct idx *idx, const uint8_t *bytes, size_t count) {
    int fd = memfd_create("idx", 0);
    cr_assert_eq(pwrite(fd, bytes, count, 0), (ssize_t)count);
    return idx_read(idx, fd, "the-file", &problem);
}

static void assert_problem(const char *name, const char *cause) {
    cr_assert(problem.bad_input && strstr(problem.text, name) && strstr(problem.text, cause) &&
                  !strchr(problem.text, '\n'),
              "expected %s and '%s' in: %s", name, cause, problem.text);
}

static void assert_rejected(const uint8_t *bytes, size_t count, const char *cause) {
    struct idx idx;
    cr_assert_not(parse(&idx, bytes, count), "%zu bytes were accepted", count);
    cr_assert_null(idx.bytes);
    assert_problem("the-file", cause);
}

static size_t gzip_three_images(uint8_t *packed, size_t room) {
    write_file("images.gz", THREE_IMAGES, sizeof THREE_IMAGES);
    int fd = open(path_of("images.gz"), O_RDONLY);
    ssize_t count = read(fd, packed, room);
    close(fd);
    cr_assert(count > 0 && (size_t)count < room);
    return count;
}

Test(trainer_data, a_file_cut_anywhere_is_truncated) {
    for (size_t count = 0; count < sizeof THREE_IMAGES; count++)
        assert_rejected(THREE_IMAGES, count, "truncated");
    uint8_t packed[128];
    size_t whole = gzip_three_images(packed, sizeof packed);
    for (size_t count = 0; count < whole; count++)
        assert_rejected(packed, count, "truncated");
}

Test(trainer_data, no_flipped_bit_of_a_gzip_file_changes_the_data_unnoticed) {
    uint8_t packed[128];
    size_t count = gzip_three_images(packed, sizeof packed);
    for (size_t bit = 0; bit < 8 * count; bit++) {
        struct idx idx;
        packed[bit / 8] ^= 1 << bit % 8;
        if (parse(&idx, packed, count)) {
            cr_assert(idx.items == 3 && idx.item_bytes == 2);
            cr_assert_arr_eq(idx.bytes, THREE_IMAGES + 16, 6);
            free(idx.bytes);
        }
        packed[bit / 8] ^= 1 << bit % 8;
    }
    packed[count - 8] ^= 1; /* the checksum */
    assert_rejected(packed, count, "gzip data is damaged");
}

Test(trainer_data, bad_headers_are_explained) {
    assert_rejected(BYTES('<', 'h', 't', 'm', 'l', '>'), "not an IDX file");
    assert_rejected(BYTES(0, 0, 0x0d, 1, 0, 0, 0, 1, 0, 0, 0, 0), "of unsigned bytes");
    assert_rejected(BYTES(0, 0, 8, 0), "dimensions");
    assert_rejected(BYTES(0, 0, 8, 200), "dimensions");
    assert_rejected(BYTES(LABELS(0)), "no data");
    assert_rejected(BYTES(IMAGES(1, 0, 2)), "no data");
    assert_rejected(BYTES(LABELS(1), 4, 5), "more than its header declares");
}

Test(trainer_data, absurd_sizes_reserve_no_memory) {
#define MOST 255, 255, 255, 255
    assert_rejected(BYTES(0, 0, 8, 3, MOST, MOST, MOST), "over the limit");
    assert_rejected(BYTES(0, 0, 8, 2, MOST, 0, 0, 3, 16), "over the limit");
    assert_rejected(BYTES(0, 0, 8, 2, MOST, 0, 0, 0, 15, 1, 2, 3), "truncated");
}

Test(trainer_data, a_file_of_many_reads_arrives_whole) {
    enum { HEADER = 8, COUNT = 0x512345 };
    static uint8_t file[HEADER + COUNT] = {0, 0, 8, 1, 0, 0x51, 0x23, 0x45};
    for (size_t i = HEADER; i < sizeof file; i++)
        file[i] = i % 251;
    struct idx idx;
    cr_assert(parse(&idx, file, sizeof file), "%s", problem.text);
    cr_assert(idx.items == COUNT && idx.item_bytes == 1);
    cr_assert_eq(memcmp(idx.bytes, file + HEADER, COUNT), 0);
    free(idx.bytes);
}

/* One file in each spelling. */
static void write_dataset(void) {
    write_file("train-images-idx3-ubyte.gz", THREE_IMAGES, sizeof THREE_IMAGES);
    write_file("train-labels-idx1-ubyte", BYTES(LABELS(3), 0, 2, 1));
    write_file("t10k-images.idx3-ubyte", BYTES(IMAGES(1, 1, 2), 40, 41));
    write_file("t10k-labels.idx1-ubyte.gz", BYTES(LABELS(1), 4));
}

static void assert_load_fails(const char *name, const char *cause) {
    struct dataset dataset;
    cr_assert_not(dataset_load(&dataset, folder, &problem));
    dataset_free(&dataset);
    assert_problem(name, cause);
}

Test(trainer_data, a_folder_loads_in_any_spelling) {
    write_dataset();
    struct dataset dataset;
    cr_assert(dataset_load(&dataset, folder, &problem), "%s", problem.text);
    cr_assert(dataset.train.count == 3 && dataset.test.count == 1 && dataset.train.features == 2);
    cr_assert_eq(dataset.classes, 5);
    cr_assert_arr_eq(dataset.train.inputs, THREE_IMAGES + 16, 6);
    cr_assert(dataset.train.labels[1] == 2 && dataset.test.inputs[1] == 41);
    dataset_free(&dataset);
}

Test(trainer_data, a_missing_or_unreadable_file_is_named) {
    assert_load_fails("train-images-idx3-ubyte", "cannot find");
    write_dataset();
    cr_assert_eq(unlink(path_of("t10k-labels.idx1-ubyte.gz")), 0);
    assert_load_fails("t10k-labels-idx1-ubyte", "cannot find");
    cr_assert_eq(mkdir(path_of("t10k-labels-idx1-ubyte"), 0700), 0);
    assert_load_fails("t10k-labels-idx1-ubyte", "cannot find");
    cr_assert_eq(symlink("t10k-labels.idx1-ubyte", path_of("t10k-labels.idx1-ubyte")), 0);
    assert_load_fails("t10k-labels.idx1-ubyte", "Too many levels of symbolic links");
}

Test(trainer_data, file_in_directory_of_its_own_name_is_loaded) {
    static const char nested_name[] = "t10k-labels-idx1-ubyte/t10k-labels.idx1-ubyte";
    write_dataset();
    cr_assert_eq(unlink(path_of("t10k-labels.idx1-ubyte.gz")), 0);
    cr_assert_eq(mkdir(path_of("t10k-labels-idx1-ubyte"), 0700), 0);
    write_file(nested_name, BYTES(LABELS(1), 7));
    struct dataset dataset;
    bool is_loaded = dataset_load(&dataset, folder, &problem);
    unlink(path_of(nested_name));
    cr_assert(is_loaded, "%s", problem.text);
    cr_assert_eq(dataset.test.labels[0], 7);
    dataset_free(&dataset);
}

Test(trainer_data, test_images_of_equal_size_and_other_shape_are_rejected) {
    write_dataset();
    write_file("train-images-idx3-ubyte.gz", BYTES(IMAGES(1, 2, 3), 1, 2, 3, 4, 5, 6));
    write_file("train-labels-idx1-ubyte", BYTES(LABELS(1), 0));
    write_file("t10k-images.idx3-ubyte", BYTES(IMAGES(1, 3, 2), 1, 2, 3, 4, 5, 6));
    assert_load_fails("t10k-images.idx3-ubyte", "3x2 pixels, but the training images have 2x3");
}

Test(trainer_data, files_must_agree) {
    write_dataset();
    write_file("train-labels-idx1-ubyte", BYTES(LABELS(2), 0, 1));
    assert_load_fails("train-labels-idx1-ubyte", "2 labels for 3 images");
    write_file("train-labels-idx1-ubyte", THREE_IMAGES, sizeof THREE_IMAGES);
    assert_load_fails("train-labels-idx1-ubyte", "2 bytes for each label");
    write_dataset();
    write_file("t10k-images.idx3-ubyte", BYTES(IMAGES(1, 1, 3), 1, 2, 3));
    assert_load_fails("t10k-images.idx3-ubyte", "images of 3 pixels");
}

static uint32_t synthetic_checksum(uint64_t seed) {
    struct dataset dataset;
    cr_assert(dataset_synthesize(&dataset, seed, &problem));
    cr_assert_neq(memcmp(dataset.train.inputs, dataset.test.inputs, dataset.test.features), 0);
    uint32_t checksum = dataset_checksum(&dataset);
    dataset_free(&dataset);
    return checksum;
}

Test(trainer_data, synthetic_data_depends_on_the_seed_alone) {
    uint32_t checksum = synthetic_checksum(1);
    cr_assert_neq(synthetic_checksum(2), checksum);
    cr_assert_eq(synthetic_checksum(1), checksum);
}
