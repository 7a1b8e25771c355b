#include "common/model/occasion.h"

/* Alone in its file, so that the simulator can link a smaller one. */
const size_t meeting_part_bytes = (size_t)512 * 1024;
