/* What a test can see of its own process: its log, its descriptors and its threads. */
#ifndef REKNIT_TESTS_PROCESS_PROBES_H
#define REKNIT_TESTS_PROCESS_PROBES_H

#include <dirent.h>
#include <glob.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

/* From now on standard error goes to memory, where captured_log reads it. */
static inline void capture_log(void) {
    int memory = memfd_create("log", MFD_CLOEXEC);
    dup2(memory, STDERR_FILENO);
    close(memory);
}

static inline const char *captured_log(void) {
    static char text[1 << 16];
    ssize_t bytes = pread(STDERR_FILENO, text, sizeof text - 1, 0);
    text[bytes > 0 ? bytes : 0] = '\0';
    return text;
}

static inline int times_logged(const char *words) {
    int count = 0;
    for (const char *rest = captured_log(); (rest = strstr(rest, words)); rest++)
        count++;
    return count;
}

static inline int open_descriptors(void) {
    DIR *folder = opendir("/proc/self/fd");
    int count = 0;
    while (readdir(folder))
        count++;
    closedir(folder);
    return count;
}

/* Counts the threads that are not sleeping, including the caller. */
static inline int count_running_threads(void) {
    glob_t paths = {0};
    glob("/proc/self/task/*/stat", 0, NULL, &paths);
    int count = 0;
    for (size_t i = 0; i < paths.gl_pathc; i++) {
        FILE *file = fopen(paths.gl_pathv[i], "re");
        if (!file)
            continue;
        char state = 'S';
        count += fscanf(file, "%*[^)]) %c", &state) == 1 && state != 'S';
        fclose(file);
    }
    globfree(&paths);
    return count;
}

#endif
