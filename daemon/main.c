#include <getopt.h>
#include <stdlib.h>

#include "daemon/base/process.h"
#include "daemon/cluster/membership.h"
#include "daemon/daemon.h"
#include "daemon/persist/check.h"
#include "proto/base/text.h"
#include "proto/base/version.h"

enum { EXIT_USAGE = 2, MAX_OPTIONS = 256 };

enum action { RUN, CHECK = 256, PRINT_CONFIG, SALVAGE, HELP = 'h', VERSION = 'V' };

struct command_line {
    enum action action;
    struct settings_source source;
    const char *options[MAX_OPTIONS];
};

static const char usage[] =
    "Usage: kvd [-c FILE] [-o NAME=VALUE]... [--check] [--print-config] [--salvage]\n"
    "Serves a key-value store over shared memory, RDMA and TCP, in the foreground.\n"
    "\n"
    "  -c, --config FILE        read settings from FILE; no file is read otherwise\n"
    "  -o, --option NAME=VALUE  override one setting; lists take commas\n"
    "      --check              check the settings, and exit with 0 or 2\n"
    "      --print-config       print the settings in force, as a file that kvd can read\n"
    "      --salvage            keep what verifies of a damaged storage.dir, and exit\n"
    "  -h, --help               print this text\n"
    "  -V, --version            print the version\n"
    "\n"
    "Examples:\n"
    "  kvd -o memory=8G -o when_full=evict\n"
    "  kvd -o listen=0.0.0.0 -o auth.secret_file=secret -o storage.dir=data\n"
    "  kvd -c /etc/kvd/kvd.conf --check\n"
    "\n"
    "SIGTERM and SIGINT stop it cleanly, and SIGHUP reloads the settings.\n"
    "\n"
    "Settings, with their defaults:\n";

static enum status choose(struct command_line *command, enum action action, struct error *err)
{
    /* Printing the settings checks them too. */
    if (command->action != RUN && (command->action == SALVAGE) != (action == SALVAGE))
        return FAIL(err, STATUS_INVALID, "--salvage goes with neither --check nor --print-config");
    if (command->action != PRINT_CONFIG)
        command->action = action;
    return STATUS_OK;
}

static enum status take_option(struct command_line *command, int option, const char *word,
                               struct error *err)
{
    switch (option) {
    case 'c':
        if (command->source.file)
            return FAIL(err, STATUS_INVALID, "only one -c FILE is read; use -o for the rest");
        command->source.file = optarg;
        return STATUS_OK;
    case 'o':
        if (command->source.option_count == MAX_OPTIONS)
            return FAIL(err, STATUS_INVALID, "more than %d of -o; use a file", MAX_OPTIONS);
        command->options[command->source.option_count++] = optarg;
        return STATUS_OK;
    case ':':
        return FAIL(err, STATUS_INVALID, "%s needs an argument", ESCAPED(word));
    case '?':
        return FAIL(err, STATUS_INVALID, "unknown option %s; a setting is given as -o NAME=VALUE",
                    ESCAPED(word));
    default:
        return choose(command, (enum action)option, err);
    }
}

static enum status parse_command(struct command_line *command, int argc, char **argv,
                                 struct error *err)
{
    static const struct option known[] = {
        {"config", required_argument, NULL, 'c'}, {"option", required_argument, NULL, 'o'},
        {"check", no_argument, NULL, CHECK},      {"print-config", no_argument, NULL, PRINT_CONFIG},
        {"salvage", no_argument, NULL, SALVAGE},  {"help", no_argument, NULL, HELP},
        {"version", no_argument, NULL, VERSION},  {0},
    };

    command->source.options = command->options;
    while (optind < argc) {
        const char *word = argv[optind];
        int option = getopt_long(argc, argv, "+:c:o:hV", known, NULL);
        if (option == -1 && optind < argc)
            return FAIL(err, STATUS_INVALID,
                        "unexpected \"%s\"; give a file with -c, and a setting with -o",
                        ESCAPED(argv[optind]));
        if (option == HELP || option == VERSION) {
            command->action = (enum action)option;
            break;
        }
        if (option != -1 && take_option(command, option, word, err))
            return err->status;
    }
    return STATUS_OK;
}

static int finish_output(void)
{
    if (fflush(stdout) == 0 && !ferror(stdout))
        return EXIT_SUCCESS;
    fprintf(stderr, "kvd: cannot write the output: %m\n");
    return EXIT_FAILURE;
}

/* Returns false if a start would fail. A directory that this user cannot see is only mentioned. */
static bool check_storage(const struct settings *settings)
{
    struct error err;
    enum status status = persist_check(settings, &err);

    if (status == STATUS_OK)
        status = membership_check(settings, &err);
    if (status != STATUS_OK)
        fprintf(stderr, "%s\n", err.text);
    return status == STATUS_OK || status == STATUS_DENIED;
}

int main(int argc, char **argv)
{
    static struct command_line command;
    static struct settings settings;
    struct error err;

    process_cope_as_init();
    if (parse_command(&command, argc, argv, &err)) {
        fprintf(stderr, "kvd: %s\nTry kvd --help.\n", err.text);
        return EXIT_USAGE;
    }
    if (command.action != HELP && command.action != VERSION &&
        settings_load(&settings, &command.source, &err)) {
        fprintf(stderr, "%s\n", err.text);
        return EXIT_USAGE;
    }

    switch (command.action) {
    case RUN:
        return daemon_run(&settings, &command.source);
    case SALVAGE:
        if (settings.storage_dir[0] == '\0') {
            fputs("kvd: --salvage needs storage.dir; give it with -c or -o\n", stderr);
            return EXIT_USAGE;
        }
        return daemon_salvage(&settings);
    case CHECK:
        if (!check_storage(&settings))
            return EXIT_USAGE;
        puts("The settings are valid.");
        break;
    case PRINT_CONFIG:
        settings_print(&settings, stdout);
        break;
    case HELP:
        fputs(usage, stdout);
        settings_describe(stdout);
        break;
    case VERSION:
        puts("kvd " KVD_VERSION);
        break;
    }
    return finish_output();
}
