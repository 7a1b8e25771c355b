#include "common/io/fault_point.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

#include "common/io/channel.h"
#include "common/io/files.h"

struct board *drill_board;
static char own_name[NAME_BYTES];

struct board *board_map(const char *folder, bool create, struct error *error) {
    char *path = file_path(folder, BOARD_FILE);
    int file = open(path, O_RDWR | O_CLOEXEC | (create ? O_CREAT | O_TRUNC : 0), PRIVATE_FILE_MODE);
    void *board = MAP_FAILED;
    if (file >= 0 && (!create || file_write_at(file, &(struct board){0}, sizeof(struct board), 0)))
        board = mmap(NULL, sizeof(struct board), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    if (board == MAP_FAILED)
        error_set_errno(error, "cannot map %s", path);
    close_if_open(file);
    free(path);
    return board == MAP_FAILED ? NULL : board;
}

bool fault_points_open(const char *process_name, struct error *error) {
    const char *folder = getenv(ENV_DRILL);
    if (!folder || drill_board)
        return true;
    SET_TEXT(own_name, process_name);
    drill_board = board_map(folder, false, error);
    fault_point(POINT_START, 0, 0);
    return drill_board;
}

/* Each call has a connection of its own, so threads need no lock. */
static uint32_t call_drill(const struct point_call *call) {
    struct error ignored;
    int line = channel_connect(drill_board->channel, &ignored);
    if (line < 0)
        return 0;
    uint32_t answer = 0;
    bool answered = send(line, call, sizeof *call, MSG_NOSIGNAL) == sizeof *call &&
                    TEMP_FAILURE_RETRY(poll(&(struct pollfd){line, POLLIN, 0}, 1, -1)) == 1 &&
                    recv(line, &answer, sizeof answer, 0) == sizeof answer;
    close(line);
    return answered ? answer : 0;
}

uint32_t fault_point_reach(enum point point, uint64_t step, uint32_t detail) {
    if (point == POINT_COMMIT) {
        drill_board->step = step;
        drill_board->commits++;
    }
    struct point_call call = {
        .step = step ? step : drill_board->step + 1, .point = point, .detail = detail};
    if (call.step < drill_board->armed_from_step[point])
        return 0;
    SET_TEXT(call.name, own_name);
    return call_drill(&call);
}
