#include "tests/behaviour/suite.h"

#include <getopt.h>
#include <inttypes.h>

#include "proto/base/units.h"

/* clang-format off */
#define GROUPS(X) \
    X(basics) X(conditions) X(expiry) X(listing) X(nodes) X(batches) X(async) X(model) X(carried) X(ordering) \
    X(sizes) X(buffers) X(torn) X(fork) X(gpu) X(huge) X(capacity) X(full) X(abandoned) \
    X(stalled) X(restarts) X(gpu_pool) X(gpu_stalled) X(bandwidth)
/* clang-format on */

#define AS_DECLARATION(name) extern const struct group name##_group;
GROUPS(AS_DECLARATION)

#define AS_ROW(name) &name##_group,
static const struct group *const groups[] = {GROUPS(AS_ROW)};

struct options options = {.max_size = 9 * MIB, .effort = 100};

static int usage(void)
{
    fputs("Usage: KVD_SERVER=ADDRESS behaviour [OPTION]...\n"
          "  --groups A,B     the groups to run; \"default\" is all those that need nothing\n"
          "  --only PATTERN   the tests to run, with * and ?\n"
          "  --max-size SIZE  the largest value, at least 128K (9M)\n"
          "  --effort PERCENT scales the number of rounds (100)\n"
          "  --seed N         replays a run\n"
          "  --list           lists the groups, and what each needs\n"
          "A group that controls the daemon prints \"@daemon pause\", resume, kill or start,\n"
          "and then waits for a line on standard input.\n",
          stderr);
    return 2;
}

static int list_groups(void)
{
    for (size_t i = 0; i < COUNT_OF(groups); i++)
        printf("%-12s %s\n", groups[i]->name, groups[i]->needs ? groups[i]->needs : "default");
    return 0;
}

static bool run_groups_named(const char *name)
{
    bool found = false;
    int failures = 0;

    for (size_t i = 0; i < COUNT_OF(groups); i++) {
        const struct group *group = groups[i];

        if (strcmp(name, group->name) == 0 || (!group->needs && strcmp(name, "default") == 0)) {
            failures +=
                _cmocka_run_group_tests(group->name, group->tests, group->count, NULL, NULL);
            found = true;
        }
    }
    if (!found)
        fprintf(stderr, "there is no group \"%s\"; see --list\n", name);
    return found && failures == 0;
}

static uint64_t number(const char *text)
{
    struct error err;
    uint64_t value;

    if (units_parse_size(text, &value, &err) == STATUS_OK)
        return value;
    fprintf(stderr, "%s\n", err.text);
    exit(2);
}

int main(int argc, char **argv)
{
    static const struct option known[] = {{"groups", required_argument, NULL, 'g'},
                                          {"only", required_argument, NULL, 'o'},
                                          {"max-size", required_argument, NULL, 'm'},
                                          {"effort", required_argument, NULL, 'e'},
                                          {"seed", required_argument, NULL, 's'},
                                          {"list", no_argument, NULL, 'l'},
                                          {0}};
    char *names = (char[]){"default"};
    bool passed = true;

    options.seed = clock_now_ns() % 1000000;
    for (int option; (option = getopt_long(argc, argv, "", known, NULL)) != -1;) {
        if (option == 'g')
            names = optarg;
        else if (option == 'o')
            cmocka_set_test_filter(optarg);
        else if (option == 'm')
            options.max_size = number(optarg);
        else if (option == 'e')
            options.effort = number(optarg);
        else if (option == 's')
            options.seed = number(optarg);
        else
            return option == 'l' ? list_groups() : usage();
    }
    /* Never the default address, where somebody's real kvd may be. */
    if (optind < argc || !getenv("KVD_SERVER") || options.max_size < 128 * KIB)
        return usage();

    setvbuf(stdout, NULL, _IOLBF, 0);
    printf("replay with --seed %" PRIu64 "\n", options.seed);
    for (const char *name; (name = strsep(&names, ","));)
        passed &= run_groups_named(name);
    return passed ? 0 : 1;
}
