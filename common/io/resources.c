#include "common/io/resources.h"

#include <limits.h>
#include <sched.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/base/basics.h"

#define UNLIMITED UINT64_MAX

static FILE *open_in(const char *folder, const char *name) {
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/%s", folder, name);
    return fopen(path, "re");
}

/* A file's `skip`th word after the word `key`, or after its start if `key` is NULL. Whatever is
 * missing or is no count ("max", "-1") gives `otherwise`. */
static uint64_t read_count(const char *folder, const char *name, const char *key, int skip,
                           uint64_t otherwise) {
    FILE *file = open_in(folder, name);
    if (!file)
        return otherwise;
    char word[64];
    uint64_t count = otherwise;
    while (key && fscanf(file, "%63s", word) == 1 && strcmp(word, key) != 0)
        continue;
    for (; skip >= 0 && fscanf(file, "%63s", word) == 1; skip--)
        if (!skip && *word >= '0' && *word <= '9')
            count = strtoull(word, NULL, 10);
    fclose(file);
    return count;
}

/* What one group allows. The two versions name their files differently. */
typedef uint64_t group_limit(const char *folder, bool unified);

static uint64_t group_processors(const char *folder, bool unified) {
    uint64_t quota = read_count(folder, unified ? "cpu.max" : "cpu.cfs_quota_us", NULL, 0, 0);
    uint64_t period =
        read_count(folder, unified ? "cpu.max" : "cpu.cfs_period_us", NULL, unified, 0);
    return quota && period ? divide_up(quota, period) : UNLIMITED;
}

static uint64_t group_free_bytes(const char *folder, bool unified) {
    uint64_t limit =
        read_count(folder, unified ? "memory.max" : "memory.limit_in_bytes", NULL, 0, UNLIMITED);
    if (limit == UNLIMITED)
        return UNLIMITED;
    uint64_t used =
        read_count(folder, unified ? "memory.current" : "memory.usage_in_bytes", NULL, 0, 0);
    /* Unlike "file" and "cache", these two leave out shared memory, which cannot be reclaimed. */
    uint64_t cache =
        read_count(folder, "memory.stat", unified ? "active_file" : "total_active_file", 0, 0) +
        read_count(folder, "memory.stat", unified ? "inactive_file" : "total_inactive_file", 0, 0);
    used -= MIN(cache, used);
    return limit - MIN(used, limit);
}

/* In a container the group may be mounted as its hierarchy's top, which the climb reaches too. */
static uint64_t least_from(char *group, const char *mount, group_limit *limit, bool unified) {
    uint64_t least = UNLIMITED;
    for (;;) {
        char folder[PATH_MAX];
        snprintf(folder, sizeof folder, "%s%s", mount, group);
        uint64_t allowed = limit(folder, unified);
        least = MIN(least, allowed);
        char *last_slash = strrchr(group, '/');
        if (!last_slash)
            return least;
        *last_slash = '\0';
    }
}

static bool lists(char *controllers, const char *wanted) {
    while (controllers)
        if (strcmp(strsep(&controllers, ","), wanted) == 0)
            return true;
    return false;
}

/* Each line of /proc/self/cgroup is ID:CONTROLLERS:GROUP. Version 2 names no controller. */
static uint64_t least_of_groups(const char *root, const char *controller, group_limit *limit) {
    FILE *file = open_in(root, "proc/self/cgroup");
    if (!file)
        return UNLIMITED;
    uint64_t least = UNLIMITED;
    char line[PATH_MAX];
    while (fgets(line, sizeof line, file)) {
        line[strcspn(line, "\n")] = '\0';
        char *group = line;
        strsep(&group, ":");
        char *controllers = strsep(&group, ":");
        if (!group)
            continue;
        bool unified = !*controllers;
        if (!unified && !lists(controllers, controller))
            continue;
        char mount[PATH_MAX];
        snprintf(mount, sizeof mount, "%s/sys/fs/cgroup/%s", root, unified ? "" : controller);
        uint64_t allowed = least_from(group, mount, limit, unified);
        least = MIN(least, allowed);
    }
    fclose(file);
    return least;
}

size_t resources_processors(const char *root) {
    cpu_set_t mask;
    /* The call fails on a machine with more processors than a mask holds. */
    size_t usable = sched_getaffinity(0, sizeof mask, &mask) == 0 ? CPU_COUNT(&mask) : CPU_SETSIZE;
    uint64_t quota = least_of_groups(root, "cpu", group_processors);
    return MIN(usable, quota);
}

uint64_t resources_free_bytes(const char *root) {
    uint64_t machine = read_count(root, "proc/meminfo", "MemAvailable:", 0, UNLIMITED / KIB) * KIB;
    uint64_t group = least_of_groups(root, "memory", group_free_bytes);
    return MIN(machine, group);
}
