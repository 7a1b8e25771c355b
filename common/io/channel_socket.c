/* How the two ends of a channel find each other. */
#include "common/io/channel.h"

#include <errno.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

enum { SOCKET_FLAGS = SOCK_NONBLOCK | SOCK_CLOEXEC };

/* An abstract name has no permissions, so this check is all that keeps other users out. */
static bool is_own_user(int descriptor, pid_t *peer) {
    struct ucred credentials;
    socklen_t bytes = sizeof credentials;
    if (getsockopt(descriptor, SOL_SOCKET, SO_PEERCRED, &credentials, &bytes) != 0)
        return false;
    if (peer)
        *peer = credentials.pid;
    return credentials.uid == geteuid();
}

/* Closes the descriptor and leaves errno as it is. */
static int abandon(int descriptor) {
    int cause = errno;
    close(descriptor);
    errno = cause;
    return -1;
}

static int open_named(const char *name, bool listening) {
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    size_t length = strlen(name);
    if (length >= sizeof address.sun_path) {
        errno = ENAMETOOLONG;
        return -1;
    }
    memcpy(address.sun_path + 1, name, length);
    const struct sockaddr *generic = (const struct sockaddr *)&address;
    socklen_t bytes = offsetof(struct sockaddr_un, sun_path) + 1 + length;

    int descriptor = socket(AF_UNIX, SOCK_STREAM | SOCKET_FLAGS, 0);
    if (descriptor < 0)
        return -1;
    bool opened = listening
                      ? bind(descriptor, generic, bytes) == 0 && listen(descriptor, SOMAXCONN) == 0
                      : connect(descriptor, generic, bytes) == 0;
    return opened ? descriptor : abandon(descriptor);
}

int channel_listen(const char *name, struct error *error) {
    int descriptor = open_named(name, true);
    if (descriptor < 0)
        error_set_errno(error, "cannot listen on channel %s", name);
    return descriptor;
}

int channel_accept(int listener, pid_t *peer) {
    int descriptor;
    while ((descriptor = accept4(listener, NULL, NULL, SOCKET_FLAGS)) >= 0 &&
           !is_own_user(descriptor, peer))
        close(descriptor);
    return descriptor;
}

int channel_connect(const char *name, struct error *error) {
    int descriptor = open_named(name, false);
    if (descriptor < 0) {
        error_set_errno(error, "cannot connect to channel %s", name);
        return -1;
    }
    if (!is_own_user(descriptor, NULL)) {
        error_set(error, "channel %s belongs to another user", name);
        return abandon(descriptor);
    }
    return descriptor;
}
