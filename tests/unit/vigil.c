#include "common/io/vigil.h"

#include <criterion/criterion.h>
#include <signal.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "common/io/shared_memory.h"

static struct error error;
static struct block *memory;
static _Atomic uint32_t *sign;
static int ends[2];

static void set_up(void) {
    memory = shared_memory_reserve("test", sizeof *sign, &error);
    cr_assert_not_null(memory, "%s", error.text);
    sign = (_Atomic uint32_t *)memory->data;
    cr_assert_eq(socketpair(AF_UNIX, SOCK_STREAM, 0, ends), 0);
}

static void tear_down(void) {
    block_drop(memory);
}

TestSuite(vigil, .init = set_up, .fini = tear_down, .timeout = 60);

/* This process holds the other end open too, so only the vigil can make it read as closed. */
Test(vigil, a_death_closes_the_socket_after_the_last_words) {
    pid_t child = fork();
    if (!child) {
        vigil_give_sign(sign);
        send(ends[1], "!", 1, 0);
        raise(SIGKILL);
    }
    struct vigil *vigil = vigil_begin(sign, ends[0], &error);
    char words[2];
    cr_assert_eq(recv(ends[0], words, sizeof words, MSG_WAITALL), 1);
    cr_assert_eq(recv(ends[0], words, sizeof words, 0), 0);
    vigil_end(vigil);
    cr_assert_eq(waitpid(child, NULL, 0), child);
}

Test(vigil, one_that_ends_first_leaves_the_socket_open) {
    for (int round = 0; round < 200; round++)
        vigil_end(vigil_begin(sign, ends[0], &error));
    cr_assert_eq(send(ends[1], "!", 1, MSG_NOSIGNAL), 1);
}
