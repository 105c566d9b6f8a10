#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>
#include <stdlib.h>

#include "daemon/base/log.h"
#include "daemon/settings/table.h"

static struct settings settings;
static struct error err;

static enum status parse_bytes(const char *text, size_t size)
{
    settings_init(&settings);
    return settings_parse(&settings, "f", bytes_of(text, size), &err);
}

static enum status parse(const char *text)
{
    return parse_bytes(text, strlen(text));
}

/* The caller frees the result. */
static char *printed(void)
{
    char *text;
    size_t size;
    FILE *out = open_memstream(&text, &size);

    settings_print(&settings, out);
    fclose(out);
    return text;
}

static char *canonical(const char *text)
{
    if (parse(text) != STATUS_OK)
        fail_msg("%s\nwas refused: %s", text, err.text);
    return printed();
}

static void assert_same_meaning(const char *a, const char *b)
{
    char *first = canonical(a);
    char *second = canonical(b);

    if (strcmp(first, second) != 0)
        fail_msg("%s\ndoes not mean\n%s", a, b);
    free(first);
    free(second);
}

static void every_default_is_valid(void **state)
{
    char text[SETTING_TEXT_SIZE];

    (void)state;
    settings_init(&settings);
    for (const struct setting *row = setting_table; row < setting_table + SETTING_COUNT; row++) {
        assert_int_equal(setting_assign(&settings, row, row->initial, 0, &err), STATUS_OK);
        assert_string_equal(setting_format(&settings, row, text), row->initial);
    }
    assert_int_equal(settings.memory, 1 << 30);
    assert_int_equal(settings.workers, SETTING_AUTO);
    assert_int_equal(settings.socket_mode, 0600);
}

static void choices_match_their_enums(void **state)
{
    (void)state;
    assert_int_equal(parse("when_full = evict; log.level = debug; storage.sync = shutdown;"
                           "rdma = { enable = false; requests = uc; }"),
                     STATUS_OK);
    assert_int_equal(settings.when_full, WHEN_FULL_EVICT);
    assert_int_equal(settings.log_level, LOG_LEVEL_DEBUG);
    assert_int_equal(settings.storage_sync, STORAGE_SYNC_SHUTDOWN);
    assert_int_equal(settings.rdma_enable, RDMA_ENABLE_FALSE);
    assert_int_equal(settings.rdma_requests, RDMA_REQUESTS_UC);
}

static void files_as_people_save_them_mean_the_same(void **state)
{
    static const char *const texts[] = {
        "\xef\xbb\xbfmemory = \"4G\";\nwhen_full = \"evict\";\n",
        "# note\r\nmemory = \"4G\";\r\nwhen_full = \"evict\";\r\n",
        "# note\rmemory = \"4G\";\rwhen_full = \"evict\";\r",
        "memory = \"4G\";\nwhen_full = \"evict\"; # no last newline",
        "memory = 4G\nwhen_full = evict",
        "memory = 4 GiB # note\nwhen_full = EVICT // note\n",
        "memory = \" 4 gib \"; when_full: 'Evict'",
        "memory = 4294967296; when_full = evict;",
        "memory = 4294967296L, when_full = evict,",
        "memory = 0x100000000L when_full = evict",
        "memory\u00a0=\u00a04G\u00a0\nwhen_full /* a \"note\" */ =\n\tevict#note",
        "/* in /etc/kvd/*\n @include \"x\" */ memory = 4096M; rdma = {}; when_full = evict",
    };

    (void)state;
    for (size_t i = 0; i < COUNT_OF(texts); i++) {
        assert_same_meaning(texts[i], "memory = \"4G\";\nwhen_full = \"evict\";\n");
        assert_int_equal(settings.memory, UINT64_C(4) << 30);
    }
}

static void other_spellings_mean_the_same(void **state)
{
    static const char *const pairs[][2] = {
        {"listen = a:1, b:2", "listen = [\"a:1\", \"b:2\"]"},
        {"listen = (a, \"[::1]:2\",\n)", "listen = \"a:7611,[::1]:2\""},
        {"listen = []", ""},
        {"cpus = 0-3,8", "cpus = [0, 1, 2, 3, 8]"},
        {"cluster.members = [b, a]", "cluster { members = \"a, b\" }"},
        {"socket_mode = 660", "socket_mode = \"0660\""},
        {"socket = /a//b#c ", "socket = \"/a//b#c\""},
        {"socket = 'a\\b\"c'", "socket = \"a\\\\b\\\"c\""},
        {"rdma: { pkey = 0x8001; enable = Yes }", "rdma.pkey = 32769; rdma.enable = true"},
        {"auth.allow_anonymous = TRUE", "auth.allow_anonymous = \"on\""},
        {"sessions.max = 2k; workers = AUTO", "sessions.max = 2048"},
    };

    (void)state;
    for (size_t i = 0; i < COUNT_OF(pairs); i++)
        assert_same_meaning(pairs[i][0], pairs[i][1]);
}

static void only_a_close_name_is_suggested(void **state)
{
    static const char *const guesses[][2] = {
        {"worker", "workers"},
        {"cpu", "cpus"},
        {"storage_dir", "storage.dir"},
        {"socket-mode", "socket_mode"},
        {"session.max", "sessions.max"},
        {"secretfile", "auth.secret_file"},
        {"memcache.allow_anonymus", "memcached.allow_anonymous"},
        {"announce", NULL},
        {"x", NULL},
        {"", NULL},
        {"threads", NULL},
        {"timeout", NULL},
        {"cluster.colour", NULL},
        {"cluster.home", NULL},
        {"storage.compression", NULL},
    };

    (void)state;
    for (size_t i = 0; i < COUNT_OF(guesses); i++) {
        const struct setting *meant = setting_suggest(guesses[i][0]);

        assert_string_equal(meant ? meant->name : "none", guesses[i][1] ? guesses[i][1] : "none");
    }
}

static void faults_name_their_line_and_cause(void **state)
{
    static const char *const faults[][2] = {
        {"\nmemroy = 1G", "f:2: unknown setting \"memroy\"; did you mean \"memory\"?"},
        {"Memory = 1G", "f:1: unknown setting \"Memory\"; did you mean \"memory\"?"},
        {"colour = red", "f:1: unknown setting \"colour\"; kvd --help lists them all"},
        {"sync = always", "f:1: unknown setting \"sync\"; did you mean \"storage.sync\"?"},
        {"rdma = true", "f:1: unknown setting \"rdma\"; did you mean \"rdma.enable\"?"},
        {"storge = {\ndir = a }",
         "f:1: unknown setting \"storge.dir\"; did you mean \"storage.dir"},
        {"rdma = {\n\nprot = 1 }", "f:3: unknown setting \"rdma.prot\"; did you mean \"rdma.port"},
        {"/*\n*/\nmemory =\n4X", "f:3: memory: \"4X\" is not a size"},
        {"memory = 1,5G", "f:1: memory: \"1,5G\" is not a size"},
        {"memory = 1024", "f:1: memory: 1024 is out of range; it must be from 4M to 64T"},
        {"workers = 4294967298", "f:1: workers: \"4294967298\" is not a whole number from 1 to"},
        {"workers = -1", "f:1: workers: \"-1\" is not a whole number from 1 to 256, or \"auto\""},
        {"when_full = lru", "f:1: when_full: \"lru\" is not one of: reject, evict"},
        {"socket_mode = 0060", "f:1: socket_mode: \"0060\" is not an octal mode"},
        {"socket = \"a\\n\"", "f:1: socket: \"a\\n\" holds a control character"},
        {"socket = \"a\\x00b\"", "f:1: a value cannot hold \\x00"},
        {"storage.dir = ~/data", "f:1: storage.dir: kvd does not expand the ~"},
        {"listen = 7611", "f:1: listen: \"7611\" has no host; write it like 127.0.0.1:7611"},
        {"listen = \"a,,b\"", "f:1: listen: the list has an empty item"},
        {"listen = a,b,c,d,e,f,g,h,i", "f:1: listen: the list has more than 8"},
        {"listen = [\"a\"\n\"b\"]", "f:2: the list needs a comma"},
        {"listen = [[::1]:1]", "f:1: a list holds only plain values"},
        {"listen = [::1]:1", "f:1: expected a setting"},
        {"cluster.node = \"a b\"", "f:1: cluster.node: \"a b\" is not a name"},
        {"memory = [1G]", "f:1: memory takes one value, not a list"},
        {"memory = { a = 1 }", "f:1: memory takes a value, not a group"},
        {"memory = 1G\nmemory = 2G", "f:2: duplicate setting name in 'memory=\"2G\";'"},
        {"log.level = info\nlog = { level = info }", "f:2: log.level is already set on line 1"},
        {"\n/* note\nmemory = 4G", "f:2: this comment is not closed"},
        {"/* note\nmemory = 4G\n/* note */", "f:1: this comment is not closed"},
        {"workers = 1;\n\"\nmemory = 4G", "f:2: stray quote"},
        {"memory = \"4G;\nwhen_full = \"evict\";", "f:1: the string \"4G; is not closed"},
        {"memory = 4G\";", "f:1: 4G\"; has a stray quote"},
        {"memory = \xe2\x80\x9c"
         "4G\xe2\x80\x9d",
         "typographic quotes"},
        {"memory =\nworkers = 2", "f:1: a value is missing"},
        {"memory 4G", "f:1: expected = and a value after memory"},
        {"[storage]", "f:1: expected a setting"},
        {"\nrdma = {\nport = 1", "f:2: this group is not closed"},
        {"a{a{a{a{a{a{a{a{a{", "f:1: groups nest too deeply"},
        {"};", "f:1: this } closes no group"},
        {"@include \"/\"", "f:1: @include is not supported"},
    };

    (void)state;
    for (size_t i = 0; i < COUNT_OF(faults); i++) {
        if (parse(faults[i][0]) == STATUS_OK)
            fail_msg("%s\nwas accepted", faults[i][0]);
        if (!strstr(err.text, faults[i][1]))
            fail_msg("%s\ngave: %s", faults[i][0], err.text);
    }
    assert_int_equal(parse_bytes("\xff\xfem\0e\0", 6), STATUS_INVALID);
    assert_non_null(strstr(err.text, "UTF-16"));
}

static void options_override_the_file(void **state)
{
    (void)state;
    assert_int_equal(parse("memory = 2G; listen = [a, b]"), STATUS_OK);
    assert_int_equal(settings_override(&settings, "memory=\"64 M\"", &err), STATUS_OK);
    assert_int_equal(settings_override(&settings, "listen=", &err), STATUS_OK);
    assert_int_equal(settings_override(&settings, "storage.dir=a=b,c", &err), STATUS_OK);
    assert_int_equal(settings.memory, 64 << 20);
    assert_int_equal(settings.listen.count, 0);
    assert_string_equal(settings.storage_dir, "a=b,c");

    assert_int_equal(settings_override(&settings, "memory", &err), STATUS_INVALID);
    assert_non_null(strstr(err.text, "NAME=VALUE"));
    assert_int_equal(settings_override(&settings, "workers=0", &err), STATUS_INVALID);
    assert_non_null(strstr(err.text, "-o workers: \"0\""));
}

/* A damaged file is refused at a line, or is accepted and then survives printing. */
static void damaged_files_are_refused_or_print_back(void **state)
{
    static const char sample[] =
        "memory = \"4G\"; # a\nworkers = 2\ncpus = 0-3,8\n/* b */ socket = \"/a\\\\b\";\n"
        "listen = [\"a:1\", b];\nrdma = { pkey = 0x8001; };\ncluster.members = ('a', \"b\")\n";
    static const char marks[] = "\"'\\{}[](),;=:#/*.@ \r\n\0\xc2\xef"
                                "0aL";
    const char *given = getenv("KVD_SEED");
    unsigned seed = given ? (unsigned)strtoul(given, NULL, 0) : 1;
    int accepted = 0;

    (void)state;
    print_message("KVD_SEED=%u\n", seed);
    for (int round = 0; round < 5000; round++) {
        char text[sizeof sample];
        memcpy(text, sample, sizeof text);
        for (int edits = rand_r(&seed) % 3; edits >= 0; edits--)
            text[(size_t)rand_r(&seed) % sizeof text] = marks[(size_t)rand_r(&seed) % sizeof marks];
        size_t size = round % 2 ? sizeof text - 1 : (size_t)rand_r(&seed) % sizeof text;
        if (parse_bytes(text, size) != STATUS_OK) {
            assert_memory_equal(err.text, "f:", 2);
            continue;
        }
        char *first = printed();
        char *second = canonical(first);
        assert_string_equal(first, second);
        free(first);
        free(second);
        accepted++;
    }
    assert_true(accepted > 100);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_default_is_valid),
        cmocka_unit_test(choices_match_their_enums),
        cmocka_unit_test(files_as_people_save_them_mean_the_same),
        cmocka_unit_test(other_spellings_mean_the_same),
        cmocka_unit_test(only_a_close_name_is_suggested),
        cmocka_unit_test(faults_name_their_line_and_cause),
        cmocka_unit_test(options_override_the_file),
        cmocka_unit_test(damaged_files_are_refused_or_print_back),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
