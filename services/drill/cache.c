#include "services/drill/cache.h"

#include <dirent.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/sendfile.h>
#include <sys/stat.h>
#include <unistd.h>
#include <xxhash.h>

#include "common/command/run_directory.h"
#include "common/io/fault_point.h"
#include "common/io/files.h"
#include "common/io/history_tail.h"
#include "services/drill/folders.h"

#define DRAFT_PREFIX "draft-"
#define MAX_CACHE_BYTES (512 * MIB)

enum { MAX_ENTRIES = 64, KEY_DIGITS = 16 };

static const char *const kept_files[] = {SUMMARY_FILE, HISTORY_FILE, LEDGER_FILE};

static uint64_t mix_text(uint64_t key, const char *text) {
    return XXH3_64bits_withSeed(text, strlen(text) + 1, key);
}

/* A word of a command, and the version of the file that it may name. */
static uint64_t mix_word(uint64_t key, const char *word) {
    struct stat status;
    if (stat(word, &status) == 0 && S_ISREG(status.st_mode)) {
        const int64_t version[] = {status.st_size, status.st_mtim.tv_sec, status.st_mtim.tv_nsec};
        key = XXH3_64bits_withSeed(version, sizeof version, key);
    }
    return mix_text(key, word);
}

/* It cannot cover all that a trainer reads, so a mismatch is never blamed on a cached reference. */
static uint64_t key_of(const struct production *production) {
    char *settings = settings_dump_as_given(&production->scenario->job), program[PATH_MAX];
    uint64_t key = mix_text(0, settings);
    free(settings);
    struct error ignored;
    if (program_beside(production->command ? "reknit" : "reknit-trainer", program, &ignored))
        key = mix_word(key, program);
    if (production->command && program_find(production->command[0], program, &ignored))
        key = mix_word(key, program);
    for (const char *const *word = production->command; word && *word; word++)
        key = mix_word(key, *word);
    return key;
}

static bool find_folder(char folder[PATH_MAX]) {
    const char *cache = getenv("XDG_CACHE_HOME"), *home = getenv("HOME");
    bool has_cache = cache && *cache == '/';
    if (!has_cache && !(home && *home == '/'))
        return false;
    snprintf(folder, PATH_MAX, "%s%s/reknit/references", has_cache ? cache : home,
             has_cache ? "" : "/.cache");
    return true;
}

static bool copy_file(const char *from_folder, const char *to_folder, const char *name) {
    char *from_path = file_path(from_folder, name), *to_path = file_path(to_folder, name);
    int from = open(from_path, O_RDONLY | O_CLOEXEC), to = -1;
    if (from >= 0)
        to = open(to_path, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, PRIVATE_FILE_MODE);
    ssize_t count = to >= 0 ? 1 : -1;
    while (count > 0)
        count = sendfile(to, from, NULL, GIB);
    close_if_open(from);
    close_if_open(to);
    free(from_path);
    free(to_path);
    return count == 0;
}

static bool copy_run(const char *from, const char *to) {
    for (size_t i = 0; i < COUNT_OF(kept_files); i++)
        if (!copy_file(from, to, kept_files[i]))
            return false;
    return true;
}

/* ---- Pruning */

struct entry {
    char *path;
    double used; /* Unix seconds */
    size_t bytes;
};

/* A draft counts too, since a drill that is killed leaves its own behind. */
static bool is_ours(const char *name) {
    return strncmp(name, DRAFT_PREFIX, strlen(DRAFT_PREFIX)) == 0 ||
           (strlen(name) == KEY_DIGITS && strspn(name, "0123456789abcdef") == KEY_DIGITS);
}

static struct entry describe_entry(const char *folder, const char *name) {
    struct entry entry = {.path = file_path(folder, name)};
    struct stat status;
    if (stat(entry.path, &status) == 0)
        entry.used = (double)status.st_mtim.tv_sec + (double)status.st_mtim.tv_nsec / 1e9;
    for (size_t i = 0; i < COUNT_OF(kept_files); i++) {
        char *path = file_path(entry.path, kept_files[i]);
        entry.bytes += stat(path, &status) == 0 ? status.st_size : 0;
        free(path);
    }
    return entry;
}

static int latest_first(const void *a, const void *b) {
    const struct entry *left = a, *right = b;
    return (left->used < right->used) - (left->used > right->used);
}

static void prune(const char *folder) {
    DIR *listing = opendir(folder);
    if (!listing)
        return;
    struct entry *entries = NULL;
    size_t count = 0, capacity = 0;
    for (const struct dirent *found; (found = readdir(listing));) {
        if (!is_ours(found->d_name))
            continue;
        entries = reserve(entries, &capacity, count + 1, sizeof *entries);
        entries[count++] = describe_entry(folder, found->d_name);
    }
    closedir(listing);
    if (count)
        qsort(entries, count, sizeof *entries, latest_first);

    for (size_t i = 0, kept = 0, kept_bytes = 0; i < count; free(entries[i++].path)) {
        struct error ignored;
        if (kept < MAX_ENTRIES && kept_bytes + entries[i].bytes <= MAX_CACHE_BYTES) {
            kept++;
            kept_bytes += entries[i].bytes;
        } else {
            tree_remove(entries[i].path, &ignored);
        }
    }
    free(entries);
}

/* ---- Entries */

static void name_entry(const struct production *production, const char *folder,
                       char entry[PATH_MAX]) {
    snprintf(entry, PATH_MAX, "%s/%016" PRIx64, folder, key_of(production));
}

bool cache_fetch(const struct production *production) {
    char folder[PATH_MAX], entry[PATH_MAX];
    struct error ignored;
    if (!find_folder(folder))
        return false;
    name_entry(production, folder, entry);
    utimensat(AT_FDCWD, entry, NULL, 0); /* what was used last is pruned last */
    return directory_make(production->directory, &ignored) &&
           copy_run(entry, production->directory);
}

/* An entry appears whole, so drills can share the cache. */
void cache_store(const struct production *production) {
    char folder[PATH_MAX], entry[PATH_MAX], draft[PATH_MAX];
    struct error ignored;
    if (!find_folder(folder) || !directory_make(folder, &ignored))
        return;
    name_entry(production, folder, entry);
    snprintf(draft, sizeof draft, "%s/" DRAFT_PREFIX "XXXXXX", folder);
    if (!mkdtemp(draft))
        return;
    if (!copy_run(production->directory, draft) || !tree_remove(entry, &ignored) ||
        rename(draft, entry) != 0)
        tree_remove(draft, &ignored);
    prune(folder);
}
