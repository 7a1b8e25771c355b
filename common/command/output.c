#include "common/command/output.h"

#include <ctype.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <sys/sendfile.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/base/basics.h"
#include "common/base/text.h"
#include "common/command/traceback.h"
#include "common/io/files.h"

enum { LOOK_BACK_BYTES = 65536, BLOCK_BYTES = 4096 };

static off_t log_bytes(int log) {
    struct stat status;
    return fstat(log, &status) == 0 ? status.st_size : 0;
}

struct output output_open(int log) {
    off_t end = log_bytes(log);
    return (struct output){.log = log, .start = end, .shown = end};
}

static void close_older(struct output *output) {
    if (output->older_bytes)
        close(output->older);
    output->older_bytes = 0;
}

void output_close(struct output *output) {
    close_older(output);
    close_if_open(output->log);
    output->log = -1;
}

off_t output_first(const struct output *output) {
    return MAX(output->start, output->log_start - output->older_bytes);
}

off_t output_end(const struct output *output) {
    return output->log_start + log_bytes(output->log);
}

size_t output_read(const struct output *output, off_t offset, char *text, size_t bytes) {
    off_t in_log = offset - output->log_start;
    size_t older_bytes = in_log < 0 ? MIN((size_t)-in_log, bytes) : 0;
    if (older_bytes &&
        !file_read_at(output->older, text, older_bytes, output->older_bytes + in_log))
        return 0;
    ssize_t count = pread(output->log, text + older_bytes, bytes - older_bytes, MAX(in_log, 0));
    return older_bytes + MAX(count, 0);
}

static size_t read_tail(const struct output *output, char tail[LOOK_BACK_BYTES]) {
    off_t from = MAX(output_first(output), output_end(output) - LOOK_BACK_BYTES);
    return output_read(output, from, tail, LOOK_BACK_BYTES);
}

bool output_ends_in_exception(const struct output *output) {
    char tail[LOOK_BACK_BYTES];
    struct traceback last;
    return traceback_find_last(tail, read_tail(output, tail), &last) && last.closed;
}

void output_last_line(const struct output *output, char line[LAST_LINE_BYTES]) {
    char tail[LOOK_BACK_BYTES];
    size_t end = read_tail(output, tail);
    /* Python draws its progress bars once more on its way out. */
    struct traceback last;
    if (traceback_find_last(tail, end, &last) &&
        (last.closed || (last.end < end && tail[last.end] == '\r')))
        end = last.end;
    while (end > 0 && isspace((unsigned char)tail[end - 1]))
        end--;
    size_t begin = end;
    while (begin > 0 && tail[begin - 1] != '\n' && tail[begin - 1] != '\r')
        begin--;
    size_t bytes = MIN(end - begin, LAST_LINE_BYTES - 1);
    memcpy(line, tail + begin, bytes);
    line[text_make_printable(line, bytes)] = '\0';
}

/* Moves the offset as far as it has come. */
static void copy_up_to(int to, int log, off_t *offset, off_t end) {
    while (*offset < end && sendfile(to, log, offset, end - *offset) > 0)
        continue;
}

/* Takes the front off the log, after copying it from `copied` on, and returns how much that was.
 * ext4 and XFS can cut whole blocks out of a file that is being written. Elsewhere it must be
 * emptied, and loses what is written between the last copy and that. */
static off_t cut_front(int log, int older, off_t *copied, off_t front_bytes, off_t max_bytes) {
    copy_up_to(older, log, copied, front_bytes);
    if (fallocate(log, FALLOC_FL_COLLAPSE_RANGE, 0, front_bytes) == 0)
        return front_bytes;
    copy_up_to(older, log, copied, front_bytes + max_bytes);
    off_t bytes = log_bytes(log);
    return ftruncate(log, 0) == 0 ? bytes : 0;
}

/* The process writes to the file itself, so that it never waits for the supervisor. The file must
 * therefore stay the same one. It is cut even if the disk has no room for the copy. */
void output_rotate(struct output *output, const char *directory, const char *name,
                   off_t max_bytes) {
    off_t bytes = log_bytes(output->log);
    if (bytes <= max_bytes)
        return;
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/logs/%s.log.1", directory, name);
    close_older(output);
    unlink(path);
    int older = open(path, O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, PRIVATE_FILE_MODE);
    off_t front_bytes = (bytes - 1) / BLOCK_BYTES * BLOCK_BYTES;
    off_t first = MAX(front_bytes - 2 * max_bytes, 0), copied = first;
    off_t cut_bytes = cut_front(output->log, older, &copied, front_bytes, max_bytes);
    output->log_start += cut_bytes;
    if (copied > first && copied == cut_bytes) {
        output->older = older;
        output->older_bytes = copied - first;
    } else if (older >= 0) {
        close(older);
    }
}
