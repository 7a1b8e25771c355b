#include "common/io/vigil.h"

#include <limits.h>
#include <linux/futex.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "common/base/basics.h"
#include "common/base/thread.h"

struct vigil {
    _Atomic uint32_t *sign;
    int socket;
    pthread_t thread;
    atomic_bool is_over;
};

void vigil_give_sign(_Atomic uint32_t *sign) {
    /* The kernel reads these as the thread ends, long after this call. */
    static _Thread_local struct robust_list_head head;
    static _Thread_local struct robust_list entry;
    entry.next = &head.list;
    head = (struct robust_list_head){.list.next = &entry,
                                     .futex_offset = (long)((uintptr_t)sign - (uintptr_t)&entry)};
    syscall(SYS_set_robust_list, &head, sizeof head);
    atomic_fetch_or(sign, (uint32_t)gettid());
}

static void *keep_vigil(void *argument) {
    struct vigil *vigil = argument;
    for (;;) {
        uint32_t seen = atomic_fetch_or(vigil->sign, FUTEX_WAITERS) | FUTEX_WAITERS;
        if (seen & FUTEX_OWNER_DIED)
            shutdown(vigil->socket, SHUT_RD);
        if (seen & FUTEX_OWNER_DIED || vigil->is_over)
            return NULL;
        syscall(SYS_futex, vigil->sign, FUTEX_WAIT, seen, NULL);
    }
}

struct vigil *vigil_begin(_Atomic uint32_t *sign, int socket, struct error *error) {
    struct vigil *vigil = allocate(1, sizeof *vigil);
    vigil->sign = sign;
    vigil->socket = socket;
    if (thread_start(&vigil->thread, keep_vigil, vigil, error))
        return vigil;
    free(vigil);
    return NULL;
}

void vigil_end(struct vigil *vigil) {
    if (!vigil)
        return;
    vigil->is_over = true;
    /* A thread that is just about to wait then finds the sign changed, and looks again. */
    atomic_fetch_and(vigil->sign, ~(uint32_t)FUTEX_WAITERS);
    syscall(SYS_futex, vigil->sign, FUTEX_WAKE, INT_MAX);
    pthread_join(vigil->thread, NULL);
    free(vigil);
}
