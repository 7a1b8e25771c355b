/* Orders of events that a real socket shows too rarely to be tested there. */
#include <criterion/criterion.h>

#include "common/io/link_routes.h"

static struct routes routes;

static void stop(void) {
    routes_release(&routes);
}

TestSuite(routes, .timeout = 30, .fini = stop);

static bool add(uint64_t number, int descriptor) {
    return routes_add(&routes, &(struct route){.number = number, .descriptor = descriptor});
}

Test(routes, peers_may_speak_in_another_order_than_they_were_admitted) {
    cr_assert(add(5, 10) && add(2, 11) && add(9, 12) && add(3, 13));
    cr_assert_eq(routes_find(&routes, 2)->descriptor, 11);
    cr_assert_eq(routes_find(&routes, 3)->descriptor, 13);
    cr_assert_eq(routes_find(&routes, 9)->descriptor, 12);
    cr_assert(!routes_find(&routes, 4) && !routes_find(&routes, 10) && !add(0, 14));
}

Test(routes, an_end_spares_the_next_peer_on_its_descriptor) {
    cr_assert(add(1, 7) && add(2, 8));
    routes_end(&routes, 7, 2);
    cr_assert(add(3, 7));
    cr_assert_eq(routes_take_ended(&routes), 1);
    cr_assert_eq(routes_take_ended(&routes), 0);
    cr_assert(!routes_find(&routes, 1) && routes_find(&routes, 2) && routes_find(&routes, 3));
}

Test(routes, a_peer_first_heard_after_its_end_is_lost_once) {
    routes_end(&routes, 7, 4);
    routes_end(&routes, 7, 1);
    cr_assert_eq(routes_take_ended(&routes), 0);
    cr_assert(add(4, 7));
    cr_assert_eq(routes_take_ended(&routes), 4);
    cr_assert_not(add(4, 7));
    cr_assert_eq(routes_take_ended(&routes), 0);
}
