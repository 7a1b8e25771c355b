/* Asks the fork server, reknit._fork_server, for a process.
 *
 * The server's socket is SOCK_SEQPACKET, and its one message is its pid, once it is ready. A
 * request is NUL-terminated strings: the argument count, the arguments, and NAME, VALUE pairs. It
 * carries a handshake socket, the read end of a tether, and the standard output and error. On the
 * handshake socket the new process sends its pid, and runs the script only after receiving the
 * supervisor's. Numbers are decimal. */
#ifndef REKNIT_CLI_FORK_REQUEST_H
#define REKNIT_CLI_FORK_REQUEST_H

#include "common/command/process.h"

/* Like process_start, for a caller that is a subreaper. If the server does not answer, this shuts
 * its socket down. */
bool fork_request_start(struct process *process, const struct process_recipe *recipe, int server);

/* Returns the pid in the socket's next message, or 0. It does not block. */
pid_t fork_request_receive_pid(int socket);

#endif
