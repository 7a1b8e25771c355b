#include "services/cli/fork_request.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "common/base/basics.h"

enum { REPLY_TIMEOUT_MS = 5000, DESCRIPTOR_COUNT = 4 };

/* The caller frees iov_base. */
static struct iovec encode_request(const struct process_recipe *recipe) {
    char *text = NULL;
    size_t bytes = 0, argument_count = 0;
    FILE *stream = open_memstream(&text, &bytes);
    if (!stream)
        return (struct iovec){0};
    while (recipe->arguments[argument_count])
        argument_count++;
    fprintf(stream, "%zu%c", argument_count, '\0');
    for (const char *const *argument = recipe->arguments; *argument; argument++)
        fwrite(*argument, 1, strlen(*argument) + 1, stream);
    for (const char *const *variable = recipe->variables; *variable; variable++)
        fwrite(*variable, 1, strlen(*variable) + 1, stream);
    fclose(stream);
    return (struct iovec){text, bytes};
}

static bool send_request(int server, const struct process_recipe *recipe, int handshake,
                         int tether) {
    const int descriptors[DESCRIPTOR_COUNT] = {
        handshake, tether, recipe->standard_output ? recipe->standard_output : recipe->output,
        recipe->output};
    _Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof descriptors)] = {0};
    struct iovec request = encode_request(recipe);
    struct msghdr message = {.msg_iov = &request,
                             .msg_iovlen = 1,
                             .msg_control = control,
                             .msg_controllen = sizeof control};
    struct cmsghdr *header = CMSG_FIRSTHDR(&message);
    *header = (struct cmsghdr){.cmsg_len = CMSG_LEN(sizeof descriptors),
                               .cmsg_level = SOL_SOCKET,
                               .cmsg_type = SCM_RIGHTS};
    memcpy(CMSG_DATA(header), descriptors, sizeof descriptors);
    bool is_sent = request.iov_len && sendmsg(server, &message, MSG_NOSIGNAL | MSG_DONTWAIT) > 0;
    free(request.iov_base);
    return is_sent;
}

pid_t fork_request_receive_pid(int socket) {
    char text[NAME_BYTES] = "";
    long pid = recv(socket, text, sizeof text - 1, MSG_DONTWAIT) > 0 ? strtol(text, NULL, 10) : 0;
    return pid > 1 && pid <= INT_MAX ? (pid_t)pid : 0;
}

/* Returns 0 on failure. The process then exits when the handshake socket is closed. */
static pid_t complete_handshake(int handshake, int tether) {
    struct pollfd reply = {.fd = handshake, .events = POLLIN};
    TEMP_FAILURE_RETRY(poll(&reply, 1, REPLY_TIMEOUT_MS));
    pid_t pid = fork_request_receive_pid(handshake);
    return pid && process_arm_tether(tether, pid) && dprintf(handshake, "%d", getpid()) > 0 ? pid
                                                                                            : 0;
}

bool fork_request_start(struct process *process, const struct process_recipe *recipe, int server) {
    int tether[2], handshake[2];
    if (pipe2(tether, O_CLOEXEC) != 0)
        return false;
    pid_t pid = 0;
    if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, handshake) == 0) {
        bool is_sent = send_request(server, recipe, handshake[1], tether[0]);
        close(handshake[1]);
        pid = is_sent ? complete_handshake(handshake[0], tether[0]) : 0;
        close(handshake[0]);
        if (is_sent && !pid)
            shutdown(server, SHUT_RDWR);
    }
    close(tether[0]);
    if (pid)
        *process = (struct process){.pid = pid, .tether = tether[1]};
    else
        close(tether[1]);
    return pid != 0;
}
