#include "common/model/numbers.h"

#include <criterion/criterion.h>
#include <stdio.h>
#include <string.h>

static struct numbers numbers;

TestSuite(numbers, .timeout = 60);

Test(numbers, are_listed_once_each_in_the_order_that_they_came) {
    numbers_find(&numbers, "loss")->value = 2;
    numbers_find(&numbers, "accuracy")->value = 3;
    numbers_find(&numbers, "loss")->value += 4;
    struct number_list list;
    Number **listed = numbers_list(&numbers, &list);
    cr_assert_eq(numbers.count, 2);
    cr_assert(strcmp(listed[0]->name, "loss") == 0 && listed[0]->value == 6);
    cr_assert(strcmp(listed[1]->name, "accuracy") == 0 && listed[1]->value == 3);

    numbers.count = 0;
    cr_assert_eq(numbers_find(&numbers, "loss")->value, 0);
}

Test(numbers, refuse_a_name_that_would_be_cut) {
    char name[NUMBER_NAME_BYTES + 1] = "";
    memset(name, 'a', NUMBER_NAME_BYTES - 1);
    cr_assert_str_eq(numbers_find(&numbers, name)->name, name);
    name[NUMBER_NAME_BYTES - 1] = 'a';
    cr_assert_null(numbers_find(&numbers, name));
    cr_assert_eq(numbers.count, 1);
}

Test(numbers, take_no_new_name_when_full) {
    for (int i = 0; i < MAX_NUMBERS; i++) {
        char name[16];
        snprintf(name, sizeof name, "n%d", i);
        cr_assert_not_null(numbers_find(&numbers, name));
    }
    cr_assert_null(numbers_find(&numbers, "one more"));
    cr_assert_eq(numbers_find(&numbers, "n7"), &numbers.items[7]);
}
