#include "common/io/address.h"

#include <arpa/inet.h>
#include <errno.h>
#include <netdb.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/io/files.h"

#define DIGITS "0123456789"
#define NAME_CHARACTERS DIGITS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ.-_"

enum { MAX_PORT = 65535 };

struct socket_address {
    union {
        struct sockaddr any;
        struct sockaddr_in ipv4;
        struct sockaddr_in6 ipv6;
    };
    socklen_t bytes;
};

/* Returns getaddrinfo's code. A name with both kinds of address means its IPv4 one, which is also
 * the one that a dialer tries first. */
static int look_up(const char *host, int flags, struct socket_address *result) {
    const struct addrinfo hints = {.ai_flags = flags, .ai_socktype = SOCK_STREAM};
    struct addrinfo *all;
    int code = getaddrinfo(host, NULL, &hints, &all);
    if (code != 0)
        return code;
    const struct addrinfo *chosen = all;
    for (const struct addrinfo *other = all->ai_next; other; other = other->ai_next)
        if (chosen->ai_family != AF_INET && other->ai_family == AF_INET)
            chosen = other;
    *result = (struct socket_address){.bytes = chosen->ai_addrlen};
    memcpy(result, chosen->ai_addr, chosen->ai_addrlen);
    freeaddrinfo(all);
    return 0;
}

static in_port_t *port_of(struct socket_address *address) {
    return address->any.sa_family == AF_INET ? &address->ipv4.sin_port : &address->ipv6.sin6_port;
}

static bool resolve(const struct address *address, struct socket_address *result,
                    struct error *error) {
    if (address->port > MAX_PORT)
        return fail(error, "a port is at most %d", MAX_PORT);
    int code = look_up(address->host, 0, result);
    if (code != 0)
        return fail(error, "%s", gai_strerror(code));
    *port_of(result) = htons(address->port);
    return true;
}

bool host_is_numeric(const char *host) {
    struct socket_address address;
    return look_up(host, AI_NUMERICHOST, &address) == 0;
}

bool host_is_wildcard(const char *host) {
    struct socket_address address;
    if (look_up(host, AI_NUMERICHOST, &address) != 0)
        return false;
    return address.any.sa_family == AF_INET ? address.ipv4.sin_addr.s_addr == INADDR_ANY
                                            : IN6_IS_ADDR_UNSPECIFIED(&address.ipv6.sin6_addr);
}

bool host_is_loopback(const char *host) {
    struct socket_address address;
    if (look_up(host, AI_NUMERICHOST, &address) != 0)
        return false;
    return address.any.sa_family == AF_INET
               ? ntohl(address.ipv4.sin_addr.s_addr) >> IN_CLASSA_NSHIFT == IN_LOOPBACKNET
               : IN6_IS_ADDR_LOOPBACK(&address.ipv6.sin6_addr);
}

void address_make_dialable(struct address *address) {
    if (host_is_wildcard(address->host))
        SET_TEXT(address->host, strchr(address->host, ':') ? "::1" : "127.0.0.1");
}

static bool parse_port(struct address *address, const char *text, struct error *error) {
    unsigned long port = strtoul(text, NULL, 10);
    if (!*text || text[strspn(text, DIGITS)] || port > MAX_PORT)
        return fail(error, "the port must be a number from 0 to %d", MAX_PORT);
    address->port = (unsigned)port;
    return true;
}

static bool parse_host(struct address *address, const char *text, size_t length,
                       struct error *error) {
    bool bracketed = length >= 2 && text[0] == '[' && text[length - 1] == ']';
    if (bracketed)
        length -= 2;
    if (length >= sizeof address->host)
        return fail(error, "the host is longer than %zu characters", sizeof address->host - 1);
    set_text(address->host, length + 1, text + bracketed);

    bool has_colon = strchr(address->host, ':');
    if (bracketed)
        return (has_colon && host_is_numeric(address->host)) ||
               fail(error, "only an IPv6 address goes in brackets");
    if (has_colon)
        return fail(error, "write HOST:PORT, with an IPv6 host in brackets, as in [::1]:7000");
    return strspn(address->host, NAME_CHARACTERS) == length ||
           fail(error, "the host is neither a name nor a numeric address");
}

bool address_parse(struct address *address, const char *text, struct error *error) {
    const char *colon = strrchr(text, ':');
    if (!colon || strchr(colon, ']'))
        return fail(error, "address \"%.300s\" has no port: write HOST:PORT", text);
    return (parse_host(address, text, (size_t)(colon - text), error) &&
            parse_port(address, colon + 1, error)) ||
           fail_within(error, "address \"%.300s\"", text);
}

void address_format(const struct address *address, char text[ADDRESS_BYTES]) {
    snprintf(text, ADDRESS_BYTES, strchr(address->host, ':') ? "[%s]:%u" : "%s:%u", address->host,
             address->port);
}

/* Returns a socket on which `prepare` has succeeded, or -1. `local` is where it ended up. */
static int open_socket(const struct address *address, int type,
                       bool (*prepare)(int descriptor, const struct socket_address *),
                       struct socket_address *local, const char *action, struct error *error) {
    if (resolve(address, local, error)) {
        int descriptor = socket(local->any.sa_family, type | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
        if (descriptor >= 0 && prepare(descriptor, local) &&
            getsockname(descriptor, &local->any, &local->bytes) == 0)
            return descriptor;
        error_set(error, "%s", strerror(errno));
        close_if_open(descriptor);
    }
    char text[ADDRESS_BYTES];
    address_format(address, text);
    error_prefix(error, "cannot %s %s", action, text);
    return -1;
}

static bool connect_to(int descriptor, const struct socket_address *address) {
    return connect(descriptor, &address->any, address->bytes) == 0;
}

/* With SO_REUSEADDR on both, a reservation and one listener can share a port. */
static bool bind_to(int descriptor, const struct socket_address *address) {
    const int on = 1, off = 0;
    if (address->any.sa_family == AF_INET6)
        setsockopt(descriptor, IPPROTO_IPV6, IPV6_V6ONLY, &off, sizeof off);
    return setsockopt(descriptor, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on) == 0 &&
           bind(descriptor, &address->any, address->bytes) == 0;
}

static bool listen_on(int descriptor, const struct socket_address *address) {
    return bind_to(descriptor, address) && listen(descriptor, SOMAXCONN) == 0;
}

/* Connecting a datagram socket only asks the routing table. */
bool address_local_towards(const struct address *remote, struct address *local,
                           struct error *error) {
    struct socket_address source;
    int descriptor = open_socket(remote, SOCK_DGRAM, connect_to, &source, "reach", error);
    if (descriptor < 0)
        return false;
    close(descriptor);
    *local = (struct address){0};
    int code = getnameinfo(&source.any, source.bytes, local->host, sizeof local->host, NULL, 0,
                           NI_NUMERICHOST);
    return code == 0 || fail(error, "cannot name this machine's address: %s", gai_strerror(code));
}

static int take_port(struct address *address, bool (*prepare)(int, const struct socket_address *),
                     struct error *error) {
    struct socket_address bound;
    int descriptor = open_socket(address, SOCK_STREAM, prepare, &bound, "listen on", error);
    if (descriptor >= 0)
        address->port = ntohs(*port_of(&bound));
    return descriptor;
}

int address_reserve(struct address *address, struct error *error) {
    return take_port(address, bind_to, error);
}

int address_listen(struct address *address, struct error *error) {
    return take_port(address, listen_on, error);
}
