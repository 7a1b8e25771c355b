#include "tests/support/crew.h"

#include <signal.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "tests/support/gpu.h"

enum { LIFETIME_SECONDS = 120, MEETING_POLL_US = 20 };

static pid_t start_member(struct member member, void (*script)(struct member *)) {
    fflush(stdout);
    pid_t pid = fork();
    REQUIRE(pid >= 0);
    if (pid)
        return pid;
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    alarm(LIFETIME_SECONDS);
    /* NCCL refuses two ranks on one GPU, unless it takes them for different hosts. */
    char host[32];
    snprintf(host, sizeof host, "member-%u", member.index);
    setenv("NCCL_HOSTID", host, 1);
    setenv("NCCL_SOCKET_IFNAME", "lo", 1);
    setenv("NCCL_NET", "Socket", 1);
    member.device = gpu_or_skip();
    struct error error;
    if (!member.device->ops->collectives(member.device, &error))
        skip(&error);
    script(&member);
    member.device->ops->close(member.device);
    exit(EXIT_SUCCESS);
}

/* Until each has ended or stopped, or one has failed. */
static int await_members(pid_t *pids, uint32_t size, uint32_t running) {
    for (; running; running--) {
        int status;
        pid_t pid = waitpid(-1, &status, WUNTRACED);
        REQUIRE(pid > 0);
        for (uint32_t i = 0; i < size; i++)
            if (pids[i] == pid && !WIFSTOPPED(status))
                pids[i] = 0;
        if (WIFEXITED(status) && WEXITSTATUS(status))
            return WEXITSTATUS(status);
        if (WIFSIGNALED(status) && WTERMSIG(status) != SIGKILL) {
            fprintf(stderr, "FAILED: a member ended by: %s\n", strsignal(WTERMSIG(status)));
            return EXIT_FAILURE;
        }
    }
    return EXIT_SUCCESS;
}

static uint32_t signal_members(const pid_t *pids, uint32_t size, int signal) {
    uint32_t count = 0;
    for (uint32_t i = 0; i < size; i++)
        count += pids[i] && kill(pids[i], signal) == 0;
    return count;
}

int crew_run(uint32_t size, void (*script)(struct member *)) {
    struct crew *crew =
        mmap(NULL, sizeof *crew, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    REQUIRE(crew != MAP_FAILED && size <= CREW_MOST_MEMBERS);
    crew->size = size;
    pid_t pids[CREW_MOST_MEMBERS];
    for (uint32_t i = 0; i < size; i++)
        pids[i] = start_member((struct member){.crew = crew, .index = i}, script);
    int status = await_members(pids, size, size);
    if (status == EXIT_SUCCESS)
        status = await_members(pids, size, signal_members(pids, size, SIGCONT));
    for (uint32_t left = signal_members(pids, size, SIGKILL); left; left--)
        wait(NULL);
    munmap(crew, sizeof *crew);
    return status;
}

void crew_meet(const struct member *member) {
    struct crew *crew = member->crew;
    uint64_t meeting = ++crew->meetings[member->index];
    for (uint32_t i = member->first; i < crew->size; i++)
        while (crew->meetings[i] < meeting)
            usleep(MEETING_POLL_US);
}

void crew_share_id(const struct member *member, uint8_t id[LANE_ID_BYTES]) {
    if (member->index == member->first)
        memcpy(member->crew->id, id, LANE_ID_BYTES);
    crew_meet(member);
    memcpy(id, member->crew->id, LANE_ID_BYTES);
    crew_meet(member);
}

struct lane_event crew_begin(const struct member *member, struct rig *rig, uint64_t group) {
    struct lane_event made = {0};
    rig_begin(rig, group, member->index - member->first, member->crew->size - member->first);
    if (member->index == member->first)
        made = rig_expect(rig, LANE_ID_MADE);
    crew_share_id(member, made.id);
    return made;
}
