#include "services/membership/monitor/visitors.h"

#include <netinet/in.h>
#include <stdio.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

#include <linux/inet_diag.h>
#include <linux/netlink.h>
#include <linux/sock_diag.h>

#include "common/io/address.h"

union socket_address {
    struct sockaddr_in6 ipv6;
    struct sockaddr_in ipv4;
    struct sockaddr any;
};

static bool get_end(int descriptor, bool of_peer, union socket_address *address) {
    socklen_t bytes = sizeof *address;
    *address = (union socket_address){0};
    return (of_peer ? getpeername(descriptor, &address->any, &bytes)
                    : getsockname(descriptor, &address->any, &bytes)) == 0;
}

bool socket_is_on_loopback(int descriptor) {
    union socket_address address;
    if (!get_end(descriptor, false, &address))
        return true;
    if (address.any.sa_family == AF_INET)
        return ntohl(address.ipv4.sin_addr.s_addr) >> IN_CLASSA_NSHIFT == IN_LOOPBACKNET;
    const struct in6_addr *ipv6 = &address.ipv6.sin6_addr;
    return IN6_IS_ADDR_LOOPBACK(ipv6) ||
           (IN6_IS_ADDR_V4MAPPED(ipv6) && ipv6->s6_addr[12] == IN_LOOPBACKNET);
}

static void describe_end(const union socket_address *address, void *host, __be16 *port) {
    if (address->any.sa_family == AF_INET)
        memcpy(host, &address->ipv4.sin_addr, sizeof address->ipv4.sin_addr);
    else
        memcpy(host, &address->ipv6.sin6_addr, sizeof address->ipv6.sin6_addr);
    *port = address->any.sa_family == AF_INET ? address->ipv4.sin_port : address->ipv6.sin6_port;
}

/* Asks the kernel for one socket, by its two ends. */
static bool look_up(const union socket_address *from, const union socket_address *to,
                    struct inet_diag_msg *found) {
    struct {
        struct nlmsghdr header;
        struct inet_diag_req_v2 body;
    } request = {
        .header = {.nlmsg_len = sizeof request,
                   .nlmsg_type = SOCK_DIAG_BY_FAMILY,
                   .nlmsg_flags = NLM_F_REQUEST},
        .body = {.sdiag_family = from->any.sa_family,
                 .sdiag_protocol = IPPROTO_TCP,
                 .idiag_states = UINT32_MAX,
                 .id.idiag_cookie = {INET_DIAG_NOCOOKIE, INET_DIAG_NOCOOKIE}},
    };
    describe_end(from, request.body.id.idiag_src, &request.body.id.idiag_sport);
    describe_end(to, request.body.id.idiag_dst, &request.body.id.idiag_dport);
    struct {
        struct nlmsghdr header;
        struct inet_diag_msg body;
    } answer = {0};
    int kernel = socket(AF_NETLINK, SOCK_DGRAM | SOCK_CLOEXEC | SOCK_NONBLOCK, NETLINK_SOCK_DIAG);
    if (kernel < 0)
        return false;
    bool answered = send(kernel, &request, sizeof request, 0) == sizeof request &&
                    recv(kernel, &answer, sizeof answer, 0) == sizeof answer &&
                    answer.header.nlmsg_type == SOCK_DIAG_BY_FAMILY;
    close(kernel);
    *found = answer.body;
    return answered;
}

bool visitor_is_owner(int connection) {
    union socket_address ours, theirs;
    struct inet_diag_msg found;
    /* A socket that has been closed has no inode, and would pass for root's. */
    return get_end(connection, false, &ours) && get_end(connection, true, &theirs) &&
           look_up(&theirs, &ours, &found) && found.idiag_inode &&
           (found.idiag_uid == geteuid() || found.idiag_uid == 0);
}

bool visitor_names_this_machine(const char *host_header, const char *own_name) {
    if (!host_header)
        return true;
    char with_port[ADDRESS_BYTES];
    snprintf(with_port, sizeof with_port, "%s:80", host_header);
    struct address address;
    struct error ignored;
    if (!address_parse(&address, host_header, &ignored) &&
        !address_parse(&address, with_port, &ignored))
        return false;
    return host_is_numeric(address.host) || strcasecmp(address.host, "localhost") == 0 ||
           strcasecmp(address.host, own_name) == 0;
}
