#include <criterion/criterion.h>
#include <limits.h>
#include <sched.h>

#include "common/base/basics.h"
#include "common/io/resources.h"
#include "tests/support/scratch.h"

TestSuite(resources, .init = scratch_enter, .fini = scratch_leave, .timeout = 30);

#define GROUPS "sys/fs/cgroup/"

static void put(const char *path, const char *text) {
    for (const char *slash = path; (slash = strchr(slash, '/')); slash++) {
        char folder[PATH_MAX];
        snprintf(folder, sizeof folder, "%.*s", (int)(slash - path), path);
        mkdir(folder, 0700);
    }
    unlink(path);
    append_text(path, text);
}

static size_t affinity(void) {
    cpu_set_t mask;
    cr_assert_eq(sched_getaffinity(0, sizeof mask, &mask), 0);
    return CPU_COUNT(&mask);
}

Test(resources, what_cannot_be_read_is_no_limit) {
    cr_assert_eq(resources_processors("."), affinity());
    cr_assert_gt(resources_free_bytes("."), (uint64_t)1 << 60);
    put("proc/self/cgroup", "nonsense\n\n0::/missing\n");
    put("proc/meminfo", "MemTotal: 900 kB\nMemFree: 5 kB\nMemAvailable:     100 kB\n");
    cr_assert_eq(resources_processors("."), affinity());
    cr_assert_eq(resources_free_bytes("."), 100 * KIB);
}

Test(resources, the_real_machine_has_some) {
    cr_assert_geq(resources_processors(""), 1);
    cr_assert_gt(resources_free_bytes(""), MIB);
    cr_assert_lt(resources_free_bytes(""), (uint64_t)1 << 50);
}

Test(resources, the_tightest_group_above_us_limits_memory) {
    put("proc/self/cgroup", "0::/pod/container\n");
    put("proc/meminfo", "MemAvailable: 100 kB\n");
    put(GROUPS "pod/container/memory.max", "max\n");
    cr_assert_eq(resources_free_bytes("."), 100 * KIB);
    put(GROUPS "pod/memory.max", "9000\n");
    put(GROUPS "pod/memory.current", "8000\n");
    put(GROUPS "pod/memory.stat", "file 5000\nshmem 4700\ninactive_file 200\nactive_file 100\n");
    cr_assert_eq(resources_free_bytes("."), 1300);
    put(GROUPS "pod/memory.current", "9999\n");
    cr_assert_eq(resources_free_bytes("."), 0);
}

Test(resources, a_quota_is_rounded_up) {
    put("proc/self/cgroup", "0::/\n");
    put(GROUPS "cpu.max", "max 100000\n");
    cr_assert_eq(resources_processors("."), affinity());
    put(GROUPS "cpu.max", "20000 100000\n");
    cr_assert_eq(resources_processors("."), 1);
    put(GROUPS "cpu.max", "150000 100000\n");
    cr_assert_eq(resources_processors("."), MIN(2, affinity()));
}

Test(resources, reads_version_1_with_our_group_mounted_as_the_top) {
    put("proc/self/cgroup", "4:memory:/docker/f00\n3:cpuset:/\n2:cpuacct,cpu:/docker/f00\n0::/\n");
    put(GROUPS "memory/memory.limit_in_bytes", "9000\n");
    put(GROUPS "memory/memory.usage_in_bytes", "8000\n");
    put(GROUPS "memory/memory.stat",
        "active_file 1\ntotal_inactive_file 20\ntotal_active_file 30\n");
    cr_assert_eq(resources_free_bytes("."), 1050);
    put(GROUPS "cpu/cpu.cfs_period_us", "100000\n");
    put(GROUPS "cpu/cpu.cfs_quota_us", "-1\n");
    cr_assert_eq(resources_processors("."), affinity());
    put(GROUPS "cpu/cpu.cfs_quota_us", "100000\n");
    cr_assert_eq(resources_processors("."), 1);
}
