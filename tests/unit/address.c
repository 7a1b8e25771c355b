#include <criterion/criterion.h>
#include <string.h>
#include <unistd.h>

#include "common/io/address.h"

TestSuite(address, .timeout = 30);

static struct error error;

Test(address, parses_and_formats_back) {
    const struct {
        const char *text, *host;
        unsigned port;
    } cases[] = {{"127.0.0.1:7000", "127.0.0.1", 7000},
                 {"[::1]:65535", "::1", 65535},
                 {"node-1.job_a.local:1", "node-1.job_a.local", 1},
                 {":0", "", 0}};
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        struct address address;
        char text[ADDRESS_BYTES];
        cr_assert(address_parse(&address, cases[i].text, &error), "%s", error.text);
        cr_assert_str_eq(address.host, cases[i].host);
        cr_assert_eq(address.port, cases[i].port);
        address_format(&address, text);
        cr_assert_str_eq(text, cases[i].text);
    }
}

Test(address, knows_loopback) {
    cr_assert(host_is_loopback("127.0.1.1") && host_is_loopback("::1"));
    cr_assert_not(host_is_loopback("10.0.0.127") || host_is_loopback("::") || host_is_loopback(""));
}

Test(address, names_what_is_wrong) {
    char long_host[400] = {0};
    memset(long_host, 'a', sizeof long_host - 3);
    memcpy(long_host + sizeof long_host - 3, ":1", sizeof ":1");
    const char *cases[][2] = {
        {"", "no port"},
        {"host", "no port"},
        {"[::1]", "no port"},
        {"host:", "port must"},
        {"host:-1", "port must"},
        {"host:65536", "port must"},
        {"host:1x", "port must"},
        {"host: 1", "port must"},
        {"h:99999999999999999999", "port must"},
        {"::1:7000", "brackets"},
        {"[host]:1", "brackets"},
        {"[::1:1", "brackets"},
        {"[]:1", "brackets"},
        {"tcp://a:1", "HOST:PORT"},
        {"a b:1", "neither"},
        {long_host, "longer"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        cr_assert_not(address_parse(&(struct address){0}, cases[i][0], &error), "%s", cases[i][0]);
        cr_assert(strstr(error.text, cases[i][1]), "%s", error.text);
    }
}

Test(address, knows_wildcards_and_names) {
    cr_assert(host_is_wildcard("0.0.0.0") && host_is_wildcard("::") && host_is_wildcard("0::0"));
    cr_assert_not(host_is_wildcard("127.0.0.1") || host_is_wildcard("::1") ||
                  host_is_wildcard("") || host_is_wildcard("localhost"));
    cr_assert(host_is_numeric("127.0.0.1") && host_is_numeric("::1"));
    cr_assert_not(host_is_numeric("localhost"));
}

Test(address, loopback_is_reached_from_loopback) {
    struct address local;
    cr_assert(address_local_towards(&(struct address){"localhost", 7000}, &local, &error));
    cr_assert_str_eq(local.host, "127.0.0.1");
    cr_assert_eq(local.port, 0);
}

Test(address, a_reservation_admits_one_listener_and_yields_to_none) {
    struct address address = {.host = "127.0.0.1"};
    cr_assert_geq(address_reserve(&address, &error), 0, "%s", error.text);
    cr_assert_neq(address.port, 0);
    int listener = address_listen(&address, &error);
    cr_assert_geq(listener, 0, "%s", error.text);

    cr_assert_eq(address_listen(&address, &error), -1);
    cr_assert_eq(address_reserve(&address, &error), -1);
    cr_assert(strstr(error.text, "127.0.0.1:") && strstr(error.text, "in use"), "%s", error.text);
    close(listener);
    cr_assert_geq(address_listen(&address, &error), 0, "%s", error.text);
}

Test(address, a_port_out_of_range_does_not_wrap) {
    cr_assert_eq(address_reserve(&(struct address){"127.0.0.1", 65536}, &error), -1);
}
